"""``python -m sparseloom`` is the executable, run inside Python, also under torchrun."""

import ctypes
import os
import signal
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from sparseloom._training import library


def main(arguments: Sequence[str], group: "dist.ProcessGroup | None" = None) -> int:
    """Runs one command, and returns its exit status.

    With ``group``, all of its ranks call this, and a failure in training ends their processes.
    """
    words = [b"sparseloom", *map(os.fsencode, arguments)]
    argv = (ctypes.c_char_p * (len(words) + 1))(*words)
    if group is None:
        return library().sparseloom_main(len(words), argv)
    return library().sparseloom_main_in_group(len(words), argv, group.group_name.encode())


def _main_under_torchrun(arguments: Sequence[str]) -> int:
    store, rank, size = next(rendezvous("env://"))
    # torchrun's store outlives a restart, with the addresses of the dead ranks in it.
    attempt = store.add("sparseloom/attempts", 0)
    # Or NCCL would end the process over a lost rank, before we have said which one that is.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    own_store = dist.PrefixStore(f"sparseloom/{attempt}", store)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=own_store, rank=rank, world_size=size)
    if rank == 0:
        store.add("sparseloom/attempts", 1)
    status = main(arguments, dist.group.WORLD)
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    # Python's own handler would not run until the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    library().sparseloom_own_process()
    has_peers = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1
    sys.exit((_main_under_torchrun if has_peers else main)(sys.argv[1:]))
