"""Runs the benchmarks, and with --publish puts their tables and a chart into docs/benchmarks."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

from chart import Bar, bar_chart

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs" / "benchmarks"
TABLE = re.compile(r"^#+ (?P<title>.+)\n\n(?P<rows>(?:\|.*\n)+)", re.MULTILINE)
FBGEMM = "Steps and lookups against FBGEMM"

# What the chart calls a row, then its table's title and its first cell.
HEADLINES = [
    ("softmax, graph", "Softmax, forward + backward", "graph"),
    ("add, known patterns", "Add, maximum and mul", "add, same patterns again, graph"),
    ("add, new patterns", "Add, maximum and mul", "add, new patterns, graph"),
    ("matmul, 64 columns", "Matmul, 64 columns", "graph, forward + both gradients"),
    ("graph attention", "Attention, forward + backward", "graph, 4 heads of 16"),
    ("GATConv, Tolokers", "Layers on Tolokers", "GAT"),
    ("GCNConv, Tolokers", "Layers on Tolokers", "GCN"),
    ("embedding step, one-hot", FBGEMM, "one-hot step, row-wise Adagrad, 1 thread"),
    ("embedding step, multi-hot", FBGEMM, "multi-hot step, row-wise Adagrad, 1 thread"),
]


def run(script: Path) -> str:
    """Shows the script's output as it comes, and returns it."""
    lines, start = [], time.monotonic()
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            lines.append(line)
    if process.returncode != 0:
        sys.exit(f"{script.name} failed")
    print(f"\n{script.name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return "".join(lines)


def tables_in(markdown: str) -> dict[str, str]:
    return {match["title"]: match["rows"] for match in TABLE.finditer(markdown)}


def publish(output: str) -> None:
    """Replaces each table in the docs by the measured one that has the same heading."""
    measured = tables_in(output)
    published: dict[str, str] = {}
    for page in DOCS.glob("*.md"):
        text = TABLE.sub(
            lambda old: old[0].replace(old["rows"], measured.get(old["title"], old["rows"])),
            page.read_text(),
        )
        page.write_text(text)
        published |= tables_in(text)
    for title in measured.keys() - published.keys():
        print(f'No page has a table under the heading "{title}".', file=sys.stderr)


def draw_chart() -> None:
    published = tables_in("".join(page.read_text() for page in DOCS.glob("*.md")))
    bars = []
    for label, title, work in HEADLINES:
        rows = [line.strip("| ").split(" | ") for line in published[title].splitlines()]
        row = dict(zip(rows[0], next(row for row in rows if row[0] == work), strict=False))
        peer = row.get("fastest peer") or "PyG, " + row["PyG's best form"]
        bars.append(Bar(label, float(row["ratio"].removesuffix("x")), peer.replace("`", "")))
    (DOCS / "speed.svg").write_text(
        bar_chart("Speed-up over the fastest peer, on one CPU thread", bars)
    )


def main() -> None:
    scripts = {file.stem.removeprefix("bench_"): file for file in sorted(HERE.glob("bench_*.py"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(scripts), default=list(scripts))
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.only:
        output = run(scripts[name])
        if arguments.publish:
            publish(output)
    if arguments.publish:
        draw_chart()


if __name__ == "__main__":
    main()
