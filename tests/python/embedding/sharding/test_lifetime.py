"""A module lets go of its group, whose threads must be gone before Python exits."""

import gc
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import sparseloom as sl


def gloo_workers():
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # It has just ended.
            count += (task / "comm").read_text().startswith("pt_gloo_runloop")
    return count


@pytest.mark.parametrize("group", [3], indirect=True)  # All ranks must make a new group.
def test_a_module_can_be_the_last_to_hold_its_group(group):
    torch.optim.SGD([torch.zeros(1)])  # Torch's first optimizer is left in a cycle of frames.
    gc.collect()
    before = gloo_workers()
    own = dist.new_group()
    emb = sl.Embedding({"x": sl.FeatureConfig(sl.TableConfig(4, 2))}, process_group=own)
    emb.attach(torch.optim.SGD(emb.parameters()))

    # The other ranks' workers still wait as the group ends, and need the GIL to free this tensor.
    time.sleep(0.3 * (group.rank() == 0))
    dist.all_reduce(torch.ones(1), group=own, async_op=True)
    dist.destroy_process_group(own)
    del own
    assert gloo_workers() > before
    del emb
    assert gloo_workers() == before
