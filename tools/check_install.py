"""Runs the first two tutorials with the sparseloom that is installed for this Python.

Nothing but that environment's own programs is on PATH, so there is no compiler.
"""

import os
import sys
from importlib.metadata import requires
from pathlib import Path
from tempfile import TemporaryDirectory

import sparseloom as sl
from run_page import run_page

TUTORIALS = Path(__file__).resolve().parents[1] / "docs" / "tutorials"


def check_package() -> None:
    package = Path(sl.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    for name in ("py.typed", "share/sparseloom/configs/schema.json"):
        assert (package / name).exists(), name
    pinned = {line.split("==")[0] for line in requires("sparseloom") or () if "==" in line}
    assert pinned == {"torch", "pyarrow"}, pinned


if __name__ == "__main__":
    check_package()
    os.environ["PATH"] = str(Path(sys.executable).parent)
    for page in ("clicks.md", "recommender.md"):
        with TemporaryDirectory() as folder:
            print(run_page(TUTORIALS / page, Path(folder)))
