"""The GPU targets: bandwidth against a device copy, and speed against our peers."""

import argparse
import functools
import warnings
from collections.abc import Callable

import torch

import sparseloom as sl
from embedding_workloads import WORKLOADS, Workload, on_each
from harness import (
    COMPARISON_COLUMNS,
    best_times,
    milliseconds,
    print_comparison,
    print_header,
    print_row,
)
from sparse_contenders import (
    attention_steps,
    compare,
    dense_attention,
    geometric_attention,
    matmul_steps,
    softmax_steps,
)
from workloads import window

ENTRIES = 50_000_000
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


def report_sparse_ops(device: torch.device, scale: float) -> None:
    print_header("Sparse ops on a GPU, forward + backward", COMPARISON_COLUMNS)
    report = functools.partial(compare, rounds=2, calls=3)
    for workload in (graph, attention):
        name = workload.__name__
        A = workload(int(ENTRIES * scale), device)
        report(f"softmax, {name}", softmax_steps(A), SPEEDUP_TARGET, atol=1e-5)
        A = workload(int(ENTRIES * scale) // 5, device)
        report(f"softmax, 8 heads, {name}", softmax_steps(A, (8,)), None, atol=1e-5)
        report(f"matmul, 64 columns, {name}", matmul_steps(A), None)

    A = graph(int(ENTRIES * scale) // 5, device)
    for form, compiled in (("", False), (", compiled peer", True)):
        steps = attention_steps(A, 4, 16, geometric_attention(A, compiled))
        report(f"graph attention, 4 heads of 16{form}", steps, None)
    for tokens in (int(4096 * scale), int(16384 * scale)):
        A = sl.CSR.from_scipy(window(tokens, 96, random_others=32)).to(device)
        for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 0.1)):
            mask = A.with_values(A.values.to(dtype))
            work = f"masked attention, {tokens} tokens, {str(dtype).removeprefix('torch.')}"
            steps = attention_steps(mask, 4, 64, dense_attention(mask))
            report(work, steps, None, calls=CALLS, rtol=tolerance, atol=tolerance)


def report_embedding(
    name: str, workload: Workload, device: torch.device, target: float | None
) -> None:
    tables, rows, dim, _, bag = workload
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
    offsets = workload.offsets(str(device))
    grads = list(workload.upstream(str(device)) / workload.batch)
    batches = [dict(zip(names, ids, strict=True)) for ids in workload.ids(str(device))]

    def train_ours(ids: dict[str, torch.Tensor]) -> None:
        activations = ours({n: sl.Bags(ids[n], offsets) if bag > 1 else ids[n] for n in names})
        torch.autograd.backward([activations[n] for n in names], grads)
        ours.apply_gradients()

    def train_theirs(ids: dict[str, torch.Tensor]) -> None:
        optimizer.zero_grad()
        torch.autograd.backward([theirs[n](ids[n], offsets) for n in names], grads)
        optimizer.step()

    our_step, their_step = on_each(batches, train_ours), on_each(batches, train_theirs)
    our_step()
    their_step()
    for n in names:
        torch.testing.assert_close(ours.table(n), theirs[n].weight.detach(), rtol=1e-4, atol=1e-5)
    times = best_times({"ours": our_step, "nn.EmbeddingBag + Adagrad": their_step}, calls=CALLS)
    print_comparison(name, times, target)


def run(device: torch.device, scale: float) -> None:
    torch.manual_seed(0)
    entries = int(ENTRIES * scale)
    print_header("Bandwidth on a GPU", ("work", "time", "GB/s", "of copy", "target"))
    for workload in (graph, attention):
        report_bandwidth(workload.__name__, workload(entries, device), workload(entries, device))

    report_sparse_ops(device, scale)

    print_header("Embedding steps on a GPU", COMPARISON_COLUMNS)
    for name, usual in WORKLOADS.items():
        small = usual._replace(rows=int(usual.rows * scale), batch=int(usual.batch * scale))
        report_embedding(name, small, device, SPEEDUP_TARGET)
        report_embedding(
            f"{name}, 8 times the batch", small._replace(batch=8 * small.batch), device, None
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="shrinks every workload")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        print("\nNo GPU, so the CUDA benchmarks are skipped.")
        return
    warnings.filterwarnings("ignore", message="Sparse")
    run(arguments.device, arguments.scale)


if __name__ == "__main__":
    main()
