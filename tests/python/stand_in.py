"""What tests need to know of the stand-in for cuda:0 (tests/stand_in)."""

import re
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

IS_LOADED = hasattr(torch.ops.stand_in, "counts")

# Why, and then the names of the tests, as a regular expression.
CANNOT_DO = {
    "needs real graphs": "test_cuda.py.*test_graph_",
    "needs real streams": "follow_the_current_stream|test_known_patterns_never_wait|later_call",
    "needs the CUDA events of torch's reducer": "data_parallel|compressed_dense|step_on_every_rank",
    "needs torch's own CUDA allocator": "values_that_are_not_plain_memory",
    "needs the CUDA kernels of torch's attention": "transformer_block",
    "keeps its memory in a file, whose size the test limits": "a_failed_write",
    "is too large to emulate": "past_32_bits|on_movielens|on_another_graph|example_data",
    "trains on a log for too long to emulate": "test_log_models|test_lists|a_log_goes_on",
}


def skip_what_it_cannot_do(items):
    for item in items:
        for reason, names in CANNOT_DO.items():
            if item.get_closest_marker("gpu") and re.search(names, item.nodeid):
                item.add_marker(pytest.mark.skip(reason=f"on the stand-in: {reason}"))


@contextmanager
def counting():
    """Gives the block's counts, once it is over. `waits` includes those for the whole device."""
    counts, before = SimpleNamespace(), torch.ops.stand_in.counts()
    yield counts
    names = "launches", "waits", "device_waits", "unsafe_frees"
    for name, first, last in zip(names, before, torch.ops.stand_in.counts(), strict=True):
        setattr(counts, name, last - first)


@contextmanager
def capturing():
    """Waits are errors, as in a capture, but the work is done and nothing is recorded."""
    torch.ops.stand_in.set_capturing(True)
    try:
        yield
    finally:
        torch.ops.stand_in.set_capturing(False)
