"""Loads libsparseloom, which registers ``torch.ops.sparseloom``."""

import warnings
from pathlib import Path

import torch

from sparseloom._versions import pyarrow_mismatch, torch_mismatch

LIBRARY_DIR = Path(__file__).parent / "lib"


def _load() -> None:
    library = LIBRARY_DIR / "libsparseloom.so"
    if not library.exists():
        raise ImportError("sparseloom is not built yet: run `make build` in its checkout.")
    if mismatch := torch_mismatch(torch.__version__, torch.version.cuda):
        raise ImportError(mismatch)
    if mismatch := pyarrow_mismatch():  # Only the trainer needs it, and refuses to load.
        warnings.warn(mismatch, stacklevel=1)
    torch.ops.load_library(str(library))


_load()
ops = torch.ops.sparseloom
