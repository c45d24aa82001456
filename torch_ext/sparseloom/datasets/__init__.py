"""Example data for the tutorials and the configs: ``python -m sparseloom.datasets NAME``."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

from sparseloom.datasets import _clicks, _cora, _flights, _movielens

__all__ = ["DATASETS", "fetch"]

DATASETS = {"clicks": _clicks, "cora": _cora, "flights": _flights, "movielens": _movielens}


def fetch(name: str, root: str | os.PathLike[str] = "data") -> Path:
    """Makes the folder ``root/name`` unless it exists, and returns it."""
    if name not in DATASETS:
        raise ValueError(f"fetch: name must be one of {[*DATASETS]}, but is {name!r}")
    folder = Path(root, name)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=root, prefix=".") as scratch:
            unfinished = Path(scratch, name)
            unfinished.mkdir()
            DATASETS[name].write(unfinished)
            (unfinished / "README").write_text(str(DATASETS[name].__doc__))
            unfinished.rename(folder)
    return folder
