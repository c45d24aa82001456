"""The GPU targets: bandwidth against a device copy, and speed against PyTorch's own ops."""

import argparse
import importlib.util
import itertools
from collections.abc import Callable

import torch

import sparseloom as sl
from harness import (
    COMPARISON_COLUMNS,
    best_times,
    milliseconds,
    print_comparison,
    print_header,
    print_row,
)

BANDWIDTH_TARGET = 0.7
SPEEDUP_TARGET = 5
CALLS = 10  # queued together, so that the host's share overlaps with the device's


def random_matrix(lengths: torch.Tensor, columns: int) -> sl.CSR:
    """Uniformly random columns; the few repeats are merged."""
    rows = torch.repeat_interleave(lengths)
    indices = torch.stack([rows, torch.randint_like(rows, columns)])
    values = torch.randn(len(rows), device=rows.device)
    return sl.CSR.from_coo(indices, values, (len(lengths), columns))


def graph(entries: int, device: torch.device) -> sl.CSR:
    """The graph workload's Pareto row lengths, at any size."""
    rows = entries // 14
    pareto = torch.rand(rows, device=device).pow(-1 / 1.7) - 1
    return random_matrix((pareto * 9.8 + 1).clamp(max=13_000).long(), rows)


def attention(entries: int, device: torch.device) -> sl.CSR:
    """The attention workload's rows of about 410 entries."""
    return random_matrix(torch.full((entries // 410,), 430, device=device), 4096)


def report_bandwidth(name: str, a: sl.CSR, b: sl.CSR) -> None:
    """Only values count as bytes moved, not indices or plans."""
    total = a + b
    probe = torch.randn(a.shape[1], 1, device=a.values.device)
    torch.testing.assert_close(total @ probe, a @ probe + b @ probe, rtol=1e-3, atol=1e-2)
    torch.testing.assert_close((a * 3.0).values, a.values * 3)

    works: dict[str, tuple[Callable[[], object], int]] = {
        "copy": (a.values.clone, 2 * a.nnz),
        "softmax": (lambda: sl.softmax(a), 2 * a.nnz),
        "mul": (lambda: a * 3.0, 2 * a.nnz),
        "replayed union": (lambda: a + b, a.nnz + b.nnz + total.nnz),
    }
    times = best_times({work: call for work, (call, _) in works.items()}, calls=CALLS)
    rates = {work: 4 * elements / times[work] for work, (_, elements) in works.items()}
    for work, rate in rates.items():
        share = rate / rates["copy"]
        verdict = f"{BANDWIDTH_TARGET:.0%}" + ("" if share >= BANDWIDTH_TARGET else ", missed")
        cells = (milliseconds(times[work]), f"{rate / 1e9:.0f}", f"{share:.0%}")
        print_row(f"{work}, {name}", *cells, "" if work == "copy" else verdict)


def report_softmax(name: str, a: sl.CSR) -> None:
    values = a.values.detach().requires_grad_()
    grad = torch.randn_like(values)
    ours, crow = a.with_values(values), a.crow.long()
    coo, coo_grad = (
        torch.sparse_coo_tensor(
            a.indices(), numbers.detach(), a.shape, is_coalesced=True, check_invariants=False
        )
        for numbers in (values, grad)
    )
    coo.requires_grad_()
    contenders: dict[str, Callable[[], torch.Tensor]] = {
        "ours": lambda: torch.autograd.grad(sl.softmax(ours).values, values, grad)[0],
        "torch.sparse": lambda: torch.autograd.grad(torch.sparse.softmax(coo, 1), coo, coo_grad)[
            0
        ]._values(),
    }
    if importlib.util.find_spec("torch_geometric"):
        from peers import geometric

        contenders["PyTorch Geometric"] = lambda: torch.autograd.grad(
            geometric.softmax(values, ptr=crow), values, grad
        )[0]
    else:
        name += " (PyTorch Geometric is not installed)"
    for contender in contenders.values():
        torch.testing.assert_close(contender(), contenders["ours"](), rtol=1e-3, atol=1e-5)
    times = best_times(contenders, rounds=3)
    print_comparison(f"softmax forward + backward, {name}", times, SPEEDUP_TARGET)


def zipf_ids(count: int, rows: int, device: torch.device) -> torch.Tensor:
    """Zipf(1.1), scattered over the table."""
    weights = torch.arange(1, rows + 1, device=device).double().pow(-1.1)
    return torch.multinomial(weights, count, replacement=True) * 2_654_435_761 % rows


def report_embedding(
    name: str, device: torch.device, tables: int, rows: int, dim: int, batch: int, bag: int
) -> None:
    names = [f"table{i}" for i in range(tables)]
    ours = sl.Embedding(
        {n: sl.FeatureConfig(sl.TableConfig(rows, dim, combiner="sum", name=n)) for n in names},
        optimizer=sl.optim.Adagrad(learning_rate=0.05),
    ).to(device)
    theirs = {
        n: torch.nn.EmbeddingBag.from_pretrained(
            ours.table(n).clone(), freeze=False, mode="sum", sparse=True, include_last_offset=True
        )
        for n in names
    }
    optimizer = torch.optim.Adagrad(
        [table.weight for table in theirs.values()], lr=0.05, initial_accumulator_value=0.1
    )
    offsets = torch.arange(0, batch * bag + 1, bag, device=device)
    grads = [torch.randn(batch, dim, device=device) / batch] * tables
    batches = [{n: zipf_ids(batch * bag, rows, device) for n in names} for _ in range(8)]
    our_batches, their_batches = itertools.cycle(batches), itertools.cycle(batches)

    def our_step() -> None:
        ids = next(our_batches)
        activations = ours({n: sl.Bags(ids[n], offsets) if bag > 1 else ids[n] for n in names})
        torch.autograd.backward([activations[n] for n in names], grads)
        ours.apply_gradients()

    def their_step() -> None:
        ids = next(their_batches)
        optimizer.zero_grad()
        torch.autograd.backward([theirs[n](ids[n], offsets) for n in names], grads)
        optimizer.step()

    our_step()
    their_step()
    for n in names:
        torch.testing.assert_close(ours.table(n), theirs[n].weight.detach(), rtol=1e-4, atol=1e-5)
    times = best_times({"ours": our_step, "nn.EmbeddingBag + Adagrad": their_step}, calls=CALLS)
    print_comparison(f"embedding step, {name}", times, SPEEDUP_TARGET)


def run(device: torch.device, scale: float) -> None:
    torch.manual_seed(0)
    entries = int(50e6 * scale)
    print_header(f"Bandwidth on {entries:,} entries", ("work", "time", "GB/s", "of copy", "target"))
    for workload in (graph, attention):
        report_bandwidth(workload.__name__, workload(entries, device), workload(entries, device))

    print_header("Against PyTorch", COMPARISON_COLUMNS)
    for workload in (graph, attention):
        report_softmax(workload.__name__, workload(entries, device))
    report_embedding("one-hot", device, 26, int(100_000 * scale), dim=16, batch=4096, bag=1)
    report_embedding("multi-hot", device, 8, int(250_000 * scale), dim=64, batch=2048, bag=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="shrinks matrices and tables")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        print("\nNo GPU, so the CUDA benchmarks are skipped.")
        return
    run(arguments.device, arguments.scale)


if __name__ == "__main__":
    main()
