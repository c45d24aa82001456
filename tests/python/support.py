"""What tests of every part share."""

import json
import os
from pathlib import Path

import pytest
import torch

from sparseloom.datasets import fetch

ROOT = Path(__file__).resolve().parents[2]


def reference_cases(name):
    """The cases of a file of results computed with TensorFlow, as pytest parameters."""
    cases = json.loads((ROOT / "tests" / "vectors" / f"{name}.json").read_text())["cases"]
    return [pytest.param(case, id=case["name"]) for case in cases]


def real_data(relative_path):
    """A file of a public data set. These are kept beside the checkout, not in it."""
    path = ROOT.parent / "shared" / "data" / relative_path
    if not path.exists():
        pytest.skip(f"the public data set {relative_path} is not in ../shared/data")
    return path


def example_data(name):
    """The checkout's folder of that data, which pip fetches the first time."""
    try:
        return fetch(name, ROOT / "data")
    except OSError as error:
        pytest.skip(f"the example data {name} cannot be fetched: {error}")


def needs_memory(gibibytes):
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return pytest.mark.skipif(total < gibibytes << 30, reason=f"needs {gibibytes} GiB of memory")


def pytorch_geometric():
    # Its import calls TorchScript, which the newest torch no longer has.
    if not hasattr(torch.jit, "script"):
        torch.jit.script = lambda function: function
    return pytest.importorskip("torch_geometric")
