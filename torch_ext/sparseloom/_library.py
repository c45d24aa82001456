"""Loads libsparseloom, which registers ``torch.ops.sparseloom``."""

from pathlib import Path

import torch

LIBRARY_DIR = Path(__file__).parent / "lib"


def _load() -> None:
    library = LIBRARY_DIR / "libsparseloom.so"
    if not library.exists():
        raise ImportError("sparseloom is not built yet: run `make build` in its checkout.")
    built_for = (LIBRARY_DIR / "torch_version.txt").read_text().strip()
    if torch.__version__.split(".")[:2] != built_for.split("."):
        raise ImportError(
            f"sparseloom was built for torch {built_for} but torch {torch.__version__} is "
            f"installed: run `pip install 'torch=={built_for}.*'`, or rebuild sparseloom with "
            "`make build` or `pip install --no-build-isolation --force-reinstall --no-deps .`."
        )
    torch.ops.load_library(str(library))


_load()
ops = torch.ops.sparseloom
