"""Embedding steps and lookups against nn.EmbeddingBag and FBGEMM."""

import argparse
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

import sparseloom as sl
from embedding_workloads import INITIAL_VALUE, LEARNING_RATE, WORKLOADS, Workload, on_each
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
from remote import remote_steps

CALLS = 4
# These steps wait for memory, which a shared host slows down for seconds at a time.
ROUNDS = 16
THREADS = (1, 2)
# Pipelining saves only work on ids, which is little of a step unless there are many for each row.
LONG_BAGS = Workload(tables=4, rows=250_000, dim=16, batch=2048, ids_per_example=100)
Call = Callable[[], object]
# For contenders that must start alike.
CONSTANT = sl.Initializer("constant", INITIAL_VALUE)

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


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


def compare(work: str, contenders: Mapping[str, Call], counts: tuple[int, ...] = THREADS) -> None:
    for count in counts:
        with threads(count):
            times = best_times(contenders, ROUNDS, CALLS)
        print_comparison(f"{work}, {count} thread{'s' * (count > 1)}", times)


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
            assert_close(table, bag.weight.detach())
        compare(f"{name}, {label}", {"ours": ours.step, "nn.EmbeddingBag": plain.step})


def against_fbgemm(name: str, work: Workload, device: str) -> None:
    """On one thread, which is all that FBGEMM's wheel has. Each side first takes one step."""
    optimizer = sl.optim.RowwiseAdagrad(LEARNING_RATE, initial_accumulator_value=0)
    ours = Ours(work, optimizer, device, initializer=CONSTANT)
    ours.step()
    plain = Plain(work, ours, torch.optim.SGD, device)
    peers = ["FBGEMM"] if device == "cpu" else []

    expected = list(ours.lookup().values())  # type: ignore[attr-defined]
    assert_close(plain.lookup(), expected)
    lookups = remote_steps(peers, "lookup", workload=name)
    for lookup in lookups.values():
        assert_close(torch.from_numpy(lookup()[0]), torch.cat(expected, 1))
    compare(
        f"{name} lookup", {"ours": ours.lookup, "nn.EmbeddingBag": plain.lookup, **lookups}, (1,)
    )

    for peer, step in remote_steps(peers, "step", workload=name).items():
        assert_close([torch.from_numpy(table) for table in step()], ours.tables())
        compare(f"{name} step, row-wise Adagrad", {"ours": ours.step, peer: step}, (1,))


def against_fixed(name: str, work: Workload, device: str) -> None:
    """The dynamic table has seen every batch, so this is its cost without admissions."""
    fixed, dynamic = (
        Ours(work, sl.optim.Adagrad(LEARNING_RATE), device, initializer=CONSTANT, dynamic=each)
        for each in (False, True)
    )
    for _ in dynamic.batches:
        dynamic.step()
        fixed.step()
    assert_close(dynamic.lookup(), fixed.lookup())
    compare(name, {"ours": dynamic.step, "our fixed table": fixed.step}, (1,))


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

    with torch.no_grad():
        emb.enqueue(ours.batches[0])
        assert_close(emb.dequeue(), emb(ours.batches[0]))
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
