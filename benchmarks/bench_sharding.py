"""Sharded tables on real processes: bytes sent against the cost model, memory, and a step's time.

The ranks talk through Gloo on loopback, with one thread each. It reads Linux's /proc.
"""

import argparse
import os
import re
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.multiprocessing.spawn import start_processes

import sparseloom as sl
from embedding_workloads import INITIAL_VALUE, LEARNING_RATE, WORKLOADS, Workload
from harness import milliseconds, print_header, print_row

HASHED = Workload(tables=8, rows=2_000_000, dim=32, batch=4096, ids_per_example=1)


class Training:
    """One rank's tables, and its steps on batches of [tables, ids]."""

    def __init__(self, work: Workload, group: dist.ProcessGroup | None, **table: Any):
        lookups = work.batch * work.ids_per_example
        features = {
            f"f{i}": sl.FeatureConfig(
                sl.TableConfig(work.rows, work.dim, combiner="sum", **table), ids_per_batch=lookups
            )
            for i in range(work.tables)
        }
        optimizer = sl.optim.RowwiseAdagrad(LEARNING_RATE)
        self.emb = sl.Embedding(features, optimizer, process_group=group, print_plan=False)
        self._offsets = work.offsets("cpu") if work.ids_per_example > 1 else None
        self._upstream = list(work.upstream("cpu"))

    def look_up(self, batch: torch.Tensor) -> list[torch.Tensor]:
        inputs = [ids if self._offsets is None else sl.Bags(ids, self._offsets) for ids in batch]
        return list(self.emb(dict(zip(self.emb.features, inputs, strict=True))).values())

    def steps(self, batches: Sequence[torch.Tensor]) -> None:
        for batch in batches:
            torch.autograd.backward(self.look_up(batch), self._upstream)
            self.emb.apply_gradients()


def modelled_bytes(tables: int, distinct: float, dim: int, ranks: int) -> float:
    """What a rank sends in a step for sharded float32 tables; see docs/sharding-costs.md."""
    data = tables * distinct * (ranks - 1) / ranks * (8 + 4 * dim + 8 + 4 * dim)
    return data + 2 * (ranks - 1) * 8 * (4 + tables)


def read_number(file: str, pattern: str) -> int:
    match = re.search(pattern, Path(file).read_text())
    assert match is not None
    return int(match[1])


def resident_bytes(field: str) -> int:
    return 1024 * read_number("/proc/self/status", rf"{field}:\s*(\d+)")


def own_batches(work: Workload) -> list[torch.Tensor]:
    return work.ids("cpu")[dist.get_rank() :: dist.get_world_size()]


def bytes_per_step(training: Training, batches: Sequence[torch.Tensor]) -> tuple[float, float]:
    """By the module's count, and by the kernel's count of what the process wrote."""

    def counts() -> tuple[int, int]:
        dist.barrier()
        return sum(training.emb.bytes_sent), read_number("/proc/self/io", r"wchar: (\d+)")

    before = counts()
    training.steps(batches)
    after = counts()
    return (after[0] - before[0]) / len(batches), (after[1] - before[1]) / len(batches)


def measure_traffic(name: str) -> tuple[float, ...]:
    work = WORKLOADS[name]
    training, batches = Training(work, dist.group.WORLD), own_batches(work)
    distinct = mean(len(ids.unique()) for batch in batches for ids in batch)
    # When no id repeats, deduplication has nothing to remove.
    unrepeated = torch.stack([torch.randperm(work.rows)[: len(ids)] for ids in batches[0]])
    return distinct, *bytes_per_step(training, batches), bytes_per_step(training, [unrepeated])[0]


def traffic() -> None:
    columns = ["workload", "ranks", "distinct ids", "sent", "model", "written to sockets"]
    print_header("Bytes that a rank sends in a step", [*columns, "without deduplication", "model"])
    for ranks in (2, 4):
        for name, work in WORKLOADS.items():
            distinct, sent, written, unrepeated = map(
                mean, zip(*on_ranks(ranks, measure_traffic, name), strict=True)
            )
            lookups = work.batch * work.ids_per_example
            models = [modelled_bytes(work.tables, n, work.dim, ranks) for n in (distinct, lookups)]
            sizes = (sent, models[0], written, unrepeated, models[1])
            counts = f"{distinct:.0f} of {lookups}"
            print_row(name, ranks, counts, *(f"{size / 1e6:.2f} MB" for size in sizes))


def measure_memory(folder: str) -> dict[str, int]:
    batches = own_batches(HASHED)
    idle = resident_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
    training = Training(HASHED, dist.group.WORLD, hashed=True)
    peaks = {"initialising": resident_bytes("VmHWM") - idle}
    training.steps(batches * 5)
    peaks["training"] = resident_bytes("VmHWM") - idle
    dcp.save({"emb": training.emb}, checkpoint_id=folder)
    peaks["saving"] = resident_bytes("VmHWM") - idle
    dcp.load({"emb": training.emb}, checkpoint_id=folder)
    peaks["loading"] = resident_bytes("VmHWM") - idle
    return peaks


def memory() -> None:
    total = HASHED.tables * HASHED.rows * (HASHED.dim + 1) * 4
    title = "The highest peak among 4 ranks, above idle"
    print_header(title, ["after", "peak", "of the tables"])
    with tempfile.TemporaryDirectory() as folder:
        by_rank = on_ranks(4, measure_memory, folder)
    for phase in by_rank[0]:
        peak = max(peaks[phase] for peaks in by_rank)
        print_row(phase, f"{peak / 1e6:.0f} MB", f"{peak / total:.1%}")


def measure_time(name: str) -> list[float]:
    """With tables of its own on each rank, and with sharded ones."""
    work = WORKLOADS[name]
    batches = own_batches(work)
    start_alike = sl.Initializer("constant", INITIAL_VALUE)
    contenders = [Training(work, it, initializer=start_alike) for it in (None, dist.group.WORLD)]
    common = work.ids("cpu")[0]  # With one batch on all ranks, their mean gradient is each one's.
    for training in contenders:
        training.steps([common])
    with torch.no_grad():
        torch.testing.assert_close(*(it.look_up(common) for it in contenders), atol=1e-4, rtol=0)
    best = [float("inf")] * len(contenders)
    for _ in range(6):
        for i, training in enumerate(contenders):
            dist.barrier()
            start = time.perf_counter()
            training.steps(batches)
            best[i] = min(best[i], (time.perf_counter() - start) / len(batches))
    return best


def step_time() -> None:
    print_header("A step on each of 2 ranks", ["workload", "own tables", "sharded", "ratio"])
    for name in WORKLOADS:
        own, sharded = map(max, zip(*on_ranks(2, measure_time, name), strict=True))
        print_row(name, milliseconds(own), milliseconds(sharded), f"{sharded / own:.1f}x")


def on_ranks(ranks: int, measure: Callable[[str], Any], argument: str) -> list[Any]:
    with tempfile.TemporaryDirectory() as folder:
        start_processes(serve, (ranks, folder, measure, argument), ranks, start_method="forkserver")
        return [torch.load(f"{folder}/{rank}.pt") for rank in range(ranks)]


def serve(rank: int, ranks: int, folder: str, measure: Callable[[str], Any], argument: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    warnings.filterwarnings("ignore", "Please use DTensor")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    torch.save(measure(argument), f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parts = {"traffic": traffic, "memory": memory, "time": step_time}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    torch.multiprocessing.set_forkserver_preload(["sparseloom", "torch._dynamo", dcp.__name__])
    for key in parser.parse_args().only:
        parts[key]()


if __name__ == "__main__":
    main()
