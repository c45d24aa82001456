"""The installed ``sparseloom`` command, which becomes the C++ executable.

It lies outside the package so that it need not import torch, which takes a second.
"""

import os
import runpy
import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def folder_of(package: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"sparseloom: {package} is not installed: run `pip install {package}`.")
    return Path(spec.origin).parent


def check_versions() -> None:
    ours = runpy.run_path(str(folder_of("sparseloom") / "_versions.py"))
    torch = runpy.run_path(str(folder_of("torch") / "version.py"))
    of_torch = ours["torch_mismatch"](torch["__version__"], torch["cuda"])
    if mismatch := of_torch or ours["pyarrow_mismatch"]():
        sys.exit(mismatch)


def main() -> None:
    check_versions()
    # Torch and pyarrow need not be installed beside us, as with --system-site-packages.
    folders = [folder_of("torch") / "lib", folder_of("pyarrow"), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(str(folder) for folder in folders if folder)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(folder_of("sparseloom") / "bin" / "sparseloom", sys.argv)
