"""Embedding steps and lookups against nn.EmbeddingBag and FBGEMM.

FBGEMM runs under the Python that FBGEMM_PYTHON names, by default this one, if that has it.
"""

import argparse
import math
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

import sparseloom as sl
from embedding_workloads import LEARNING_RATE, WORKLOADS, Workload, on_each
from harness import (
    COMPARISON_COLUMNS,
    LIMIT_COLUMNS,
    best_times,
    milliseconds,
    print_comparison,
    print_header,
    print_limit,
    print_row,
    threads,
)

CALLS = 4
# These steps wait for memory, which a shared host slows down for seconds at a time.
ROUNDS = 40
THREADS = (1, 2)
# Pipelining saves only work on ids, which is little of a step unless there are many for each row.
LONG_BAGS = Workload(tables=4, rows=250_000, dim=16, batch=2048, ids_per_example=100)
Call = Callable[[], object]


class Ours:
    def __init__(self, work: Workload, optimizer: sl.optim.Optimizer, device: str, **table: Any):
        config = partial(sl.TableConfig, work.rows, work.dim, combiner="sum", **table)
        names = [f"f{i}" for i in range(work.tables)]
        features = {name: sl.FeatureConfig(config(name=name)) for name in names}
        self.module = sl.Embedding(features, optimizer).to(device)
        self.upstream = list(work.upstream(device))
        offsets = work.offsets(device)
        self.batches = [
            {
                name: ids if work.ids_per_example == 1 else sl.Bags(ids, offsets)
                for name, ids in zip(names, batch, strict=True)
            }
            for batch in work.ids(device)
        ]
        self.step = on_each(self.batches, lambda batch: self.train(self.module(batch)))
        self.lookup = torch.no_grad()(on_each(self.batches, self.module))

    def train(self, activations: dict[str, torch.Tensor]) -> None:
        torch.autograd.backward(list(activations.values()), self.upstream)
        self.module.apply_gradients()

    def tables(self) -> list[torch.Tensor]:
        return [self.module.table(name) for name in self.module.tables]


class Plain:
    def __init__(self, work: Workload, ours: Ours, make_optimizer: Any, device: str):
        self.bags = [
            torch.nn.EmbeddingBag.from_pretrained(
                table.clone(), freeze=False, mode="sum", sparse=True, include_last_offset=True
            )
            for table in ours.tables()
        ]
        optimizer = make_optimizer([bag.weight for bag in self.bags], LEARNING_RATE)
        offsets = work.offsets(device)

        def forward(batch: torch.Tensor) -> list[torch.Tensor]:
            return [bag(ids, offsets) for bag, ids in zip(self.bags, batch, strict=True)]

        def step(batch: torch.Tensor) -> None:
            optimizer.zero_grad()
            torch.autograd.backward(forward(batch), ours.upstream)
            optimizer.step()

        batches = work.ids(device)
        self.step = on_each(batches, step)
        self.lookup = torch.no_grad()(on_each(batches, forward))


@contextmanager
def fbgemm(workload: str, device: str) -> Iterator[Callable[[str, int], float] | None]:
    """Gives a function that has FBGEMM do a task some times, or None."""
    python = os.environ.get("FBGEMM_PYTHON", sys.executable)
    probe = "import importlib.util as u, sys; sys.exit(u.find_spec('fbgemm_gpu') is None)"
    if device != "cpu" or subprocess.run([python, "-c", probe]).returncode != 0:
        yield None
        return
    command = [python, str(Path(__file__).with_name("fbgemm_peer.py")), workload]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def ask(task: str, calls: int) -> float:
            assert peer.stdin and peer.stdout
            print(task, torch.get_num_threads(), calls, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield ask


def repeated(call: Call) -> Call:
    def run() -> None:
        for _ in range(CALLS):
            call()

    return run


def compare(work: str, contenders: dict[str, Call], target: float | None) -> None:
    """Each contender makes CALLS calls, so that asking another process costs next to nothing."""
    # That process's idle threads spin for a while, on the cores that the next contender needs.
    pause = 0.05 if "FBGEMM" in contenders else 0
    for count in THREADS:
        with threads(count):
            best = best_times(contenders, ROUNDS, pause=pause)
        times = {name: seconds / CALLS for name, seconds in best.items()}
        print_comparison(f"{work}, {count} thread{'s' * (count > 1)}", times, target)


def against_torch(name: str, work: Workload, device: str) -> None:
    adam = sl.optim.Adam(LEARNING_RATE, epsilon=1e-3, sum_inside_sqrt=False)
    adagrad = partial(torch.optim.Adagrad, initial_accumulator_value=0.1)
    for label, fused, make_theirs in (
        ("Adagrad", sl.optim.Adagrad(LEARNING_RATE), adagrad),
        ("Adam", adam, partial(torch.optim.SparseAdam, eps=1e-3)),
    ):
        ours = Ours(work, fused, device)
        plain = Plain(work, ours, make_theirs, device)
        ours.step()
        plain.step()
        for table, bag in zip(ours.tables(), plain.bags, strict=True):
            torch.testing.assert_close(table, bag.weight.detach(), atol=1e-4, rtol=0)
        contenders = {"ours": repeated(ours.step), "nn.EmbeddingBag": repeated(plain.step)}
        target = 5 if device != "cpu" else 12 if work.ids_per_example == 1 else 8
        compare(f"{name}, {label}", contenders, target)


def against_fbgemm(name: str, work: Workload, device: str) -> None:
    optimizer = sl.optim.RowwiseAdagrad(LEARNING_RATE, initial_accumulator_value=0)
    ours = Ours(work, optimizer, device, initializer=sl.Initializer("constant", 0.01))
    plain = Plain(work, ours, torch.optim.SGD, device)
    torch.testing.assert_close(list(ours.lookup().values()), plain.lookup())  # type: ignore[attr-defined]
    lookups = {"ours": repeated(ours.lookup), "nn.EmbeddingBag": repeated(plain.lookup)}
    with fbgemm(name, device) as ask:
        if ask is None:
            print_row(f"{name} step, row-wise Adagrad", "", "FBGEMM", "not available", "", "")
        else:
            ours.step()
            checksum = sum(table.double().square().sum().item() for table in ours.tables())
            assert math.isclose(ask("check", 1), checksum, rel_tol=1e-4)
            steps: dict[str, Call] = {
                "ours": repeated(ours.step),
                "FBGEMM": partial(ask, "step", CALLS),
            }
            compare(f"{name} step, row-wise Adagrad", steps, 1.5)
            lookups["FBGEMM"] = partial(ask, "lookup", CALLS)
        compare(f"{name} lookup", lookups, 1.1)


def against_fixed(name: str, work: Workload, device: str) -> None:
    """The dynamic table has seen every batch, so this is its cost without admissions."""
    fixed, dynamic = (
        Ours(work, sl.optim.Adagrad(LEARNING_RATE), device, dynamic=each) for each in (False, True)
    )
    for _ in dynamic.batches:
        dynamic.step()
    contenders = {"ours": repeated(dynamic.step), "our fixed table": repeated(fixed.step)}
    compare(name, contenders, round(1 / 1.5, 2))


def table_size(device: str) -> None:
    print_header("A step on one table of 16 columns, 81,920 ids, Adagrad", ("rows", "time"))
    steps = {
        f"{rows:,}": Ours(Workload(1, rows, 16, 4096, 20), sl.optim.Adagrad(), device).step
        for rows in (100_000, 20_000_000)
    }
    with threads(1):
        for rows, seconds in best_times(steps, calls=CALLS).items():
            print_row(rows, milliseconds(seconds))


def pipelining(device: str) -> None:
    columns = ("work", "`emb(batch)`", "the next batch enqueued", "saving")
    print_header("A step with a dense layer, on one thread", columns)
    for name, work in (WORKLOADS | {"long bags": LONG_BAGS}).items():
        for hashed in (False, True):
            ours = Ours(work, sl.optim.Adagrad(LEARNING_RATE), device, hashed=hashed)
            with threads(1):
                plain, ahead = best_times(both_orders(ours, device), 15, CALLS).values()
            label = name + ", hashed" * hashed
            saving = round(100 * (1 - ahead / plain))
            print_row(label, milliseconds(plain), milliseconds(ahead), f"{saving}%")


def both_orders(ours: Ours, device: str) -> dict[str, Call]:
    emb = ours.module
    dense = torch.nn.Linear(sum(table.dim for table in emb.tables.values()), 32, device=device)

    def train(activations: dict[str, torch.Tensor]) -> None:
        dense(torch.cat(list(activations.values()), 1)).square().mean().backward()
        emb.apply_gradients()

    def pipelined(batch: Any) -> None:
        activations = emb.dequeue()
        emb.enqueue(batch)
        train(activations)

    emb.enqueue(ours.batches[-1])
    return {
        "plain": on_each(ours.batches, lambda batch: train(emb(batch))),
        "ahead": on_each(ours.batches, pipelined),
    }


def limits(device: str) -> None:
    print_header("Embedding kernels beside a copy, Adagrad", LIMIT_COLUMNS)
    for name, work in WORKLOADS.items():
        ours, ids = Ours(work, sl.optim.Adagrad(LEARNING_RATE), device), work.ids(device)[0]
        rows = sum(len(of_table.unique()) for of_table in ids) * work.dim * 4
        activations = sum(gradient.nbytes for gradient in ours.upstream)
        lookup = ids.nbytes + rows + activations
        with threads(1):
            print_limit(f"{name} lookup", ours.lookup, lookup)
            # An update reads the gradients, and reads and writes the rows and their accumulators.
            print_limit(f"{name} step", ours.step, lookup + activations + 4 * rows)


def main() -> None:
    comparisons = {
        "torch": ("Steps against PyTorch", against_torch),
        "fbgemm": ("Steps and lookups against FBGEMM", against_fbgemm),
        "dynamic": ("A dynamic table's step against a fixed one's", against_fixed),
    }
    others = {"size": table_size, "pipelining": pipelining, "limits": limits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=[*comparisons, *others])
    arguments = parser.parse_args()
    chosen = arguments.only or [*comparisons, *others]
    warnings.filterwarnings("ignore", "Sparse invariant")

    for title, part in (comparisons[key] for key in chosen if key in comparisons):
        print_header(title, COMPARISON_COLUMNS)
        for name, work in WORKLOADS.items():
            part(name, work, arguments.device)
    for other in (others[key] for key in chosen if key in others):
        other(arguments.device)


if __name__ == "__main__":
    main()
