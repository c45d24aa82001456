"""Every block of code in the README and the docs runs, in a folder with the files that it names."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from log_support import ring_log
from run_page import BLOCK, FIGURE, check_figures, run_page
from support import ROOT, example_data
from trainer_support import EXECUTABLE, clicks, write_csv

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
# These take minutes, or build this very checkout, so each is run by the file beside it.
RUN_ELSEWHERE = {
    "pip install": "tools/test_installs.sh",
    ".venv/bin/cmake": "tests/python/test_docs.py",
}


def blocks(page, language):
    return [code for kind, code in BLOCK.findall(page.read_text()) if kind == language]


def pages_with(*languages):
    pages = [page for page in PAGES if any(blocks(page, language) for language in languages)]
    pages = [page for page in pages if page not in TUTORIALS]
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a shell command beside a click log, as in a checkout whose .venv is active."""
    monkeypatch.chdir(tmp_path)
    names = {"user": "user_id", "item": "movie_id", "price": "age"}
    rows = [{names.get(key, key): value for key, value in row.items()} for row in clicks(300, 0)]
    rows = [{key: row[key] for key in (*names.values(), "clicked")} for row in rows]
    for name in ("clicks.csv", "new.csv", "test.csv"):
        write_csv(name, rows)
    more = [
        {"liked": row["clicked"], "time": i, "views": i % 7, "likes": i % 3} | row
        for i, row in enumerate(rows)
    ]
    write_csv("ratings.csv", more)
    ring_log(40).to_csv("log.csv", index=False)
    write_csv("users.csv", [{"user": "u0"}])

    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    (programs / "sparseloom").symlink_to(EXECUTABLE)
    for name, arguments in {"python": "", "torchrun": "-m torch.distributed.run"}.items():
        (programs / name).write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n'
        )
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(command):
        result = subprocess.run(command, shell=True, capture_output=True, text=True, timeout=300)
        assert result.returncode == 0, f"{command}\n{result.stderr[-3000:]}"

    return run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_blocks_have_a_language_and_links_a_target(page):
    text = page.read_text()
    assert {kind for kind, _ in BLOCK.findall(text)} <= {
        "sh",
        "python",
        "json",
        "cpp",
        "cmake",
        "text",
    }
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)", BLOCK.sub("", text)):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors_of(linked), (target, anchor)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_index_leads_to_every_page():
    index = (ROOT / "docs" / "README.md").read_text()
    for page in {*(ROOT / "docs").glob("*.md"), *TUTORIALS} - {ROOT / "docs" / "README.md"}:
        assert f"({page.relative_to(ROOT / 'docs')})" in index


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_gives_the_figures_that_it_shows(page, tmp_path):
    (name,) = re.findall(r"sparseloom.datasets (\w+)", page.read_text())
    shutil.copytree(example_data(name), tmp_path / "reader" / "data" / name)
    assert any(FIGURE.search(shown) for shown in blocks(page, "text"))
    run_page(page, tmp_path / "reader")


def test_a_wrong_figure_in_a_tutorial_is_noticed():
    check_figures('{"auc":0.72}', "valid auc 0.7301")
    for printed in ("valid auc 0.5", "valid loss 0.72"):
        with pytest.raises(AssertionError, match=r"the page shows auc 0\.72"):
            check_figures('{"auc":0.72}', printed)


@pages_with("sh", "python")
def test_commands_then_python(page, run, tmp_path):
    for command in "".join(blocks(page, "sh")).splitlines():
        if found := re.search(r"\bmake .*", command):
            run(f"cd {shlex.quote(str(ROOT))} && {found[0].replace('make', 'make --dry-run', 1)}")
        elif elsewhere := [file for start, file in RUN_ELSEWHERE.items() if start in command]:
            assert (ROOT / elsewhere[0]).exists()
        else:
            run(command)
    code = "\n".join(blocks(page, "python"))
    if "init_process_group" in code:
        (tmp_path / "script.py").write_text(code)
        run("torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 script.py")
    else:
        exec(code, {})


@pytest.mark.slow
def test_the_cmake_commands_build_the_outside_project():
    page = ROOT / "docs" / "getting-started.md"
    (commands,) = (block for block in blocks(page, "sh") if ".venv/bin/cmake" in block)
    subprocess.run(["sh", "-ec", commands + "build/example/recommender"], cwd=ROOT, check=True)


def test_configs_train(run, tmp_path):
    (whole,), (features,) = (
        blocks(ROOT / "docs" / page, "json") for page in ("config.md", "features.md")
    )
    assert [page.name for page in PAGES if blocks(page, "json")] == ["config.md", "features.md"]
    config = json.loads(whole)
    other = config | json.loads("{" + features + "}")
    other |= {"data": config["data"] | {"time": "time"}, "tables": {"movies": {"dim": 4}}}
    other["model"] = [config["model"][0] | {"inputs": list(other["features"])}, config["model"][1]]
    for name, each in {"whole": config, "features": other}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(each))
        run(f"sparseloom train {name}.json")


@pages_with("cpp", "cmake")
def test_cpp_is_quoted_from_the_project_that_ctest_builds(page):
    for language, file in {"cpp": "main.cpp", "cmake": "CMakeLists.txt"}.items():
        source = (ROOT / "examples" / "cpp" / file).read_text()
        for code in blocks(page, language):
            assert " ".join(code.split()) in " ".join(source.split())
