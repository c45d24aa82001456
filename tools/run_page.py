"""Follows a tutorial as its reader would: `python tools/run_page.py PAGE FOLDER`.

Blocks run in order. A Python block is saved under the name in its first line, for a later command.
A text block shows what the block before it prints, and its figures must come out about right.
"""

import math
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
FIGURE = re.compile(r'([\w@]+)"?[: ](\d+\.\d+)')
TOLERANCE = 0.2  # Processors and numbers of threads round differently, and training follows suit.


def check_figures(shown: str, printed: str) -> None:
    found = FIGURE.findall(printed)
    for name, value in FIGURE.findall(shown):
        others = [float(other) for its_name, other in found if its_name == name]
        if not any(math.isclose(float(value), other, rel_tol=TOLERANCE) for other in others):
            raise AssertionError(f"the page shows {name} {value}, but the output is:\n{printed}")


def run_page(page: Path, folder: Path) -> str:
    """Returns all that the commands print."""
    outputs = []
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            (folder / code.split()[1]).write_text(code)
        elif language == "sh" and not code.startswith("pip install"):
            result = subprocess.run(
                ["/bin/sh", "-ec", f"exec 2>&1\n{code}"], cwd=folder, capture_output=True, text=True
            )
            if result.returncode != 0:
                raise AssertionError(f"{code}\n{result.stdout[-3000:]}")
            outputs.append(result.stdout)
        elif language == "text":
            check_figures(code, outputs[-1])
    return "".join(outputs)


if __name__ == "__main__":
    print(run_page(Path(sys.argv[1]), Path(sys.argv[2])))
