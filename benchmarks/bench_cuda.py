"""On a GPU: the core ops against a copy and torch.sparse, attention, and embedding steps."""

import argparse
import functools
import warnings
from collections.abc import Callable

import torch

import sparseloom as sl
from bench_embedding import Ours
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
CALLS = 10  # queued together, so that the host's share overlaps with the device's
# 10 tables of width 128 and a million ids, with the times that FBGEMM's authors give for an H100.
FBGEMM_WORKLOAD = Workload(tables=10, rows=1_000_000, dim=128, batch=4096, ids_per_example=25)
FBGEMM_SECONDS = {"lookup": 0.35e-3, "backward, SGD": 0.96e-3, "backward, Adam": 1.35e-3}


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
    coo, csr, other = a.to_torch(torch.sparse_coo), a.to_torch(), b.to_torch()
    mapped, merged = 2 * a.nnz, a.nnz + b.nnz + (a + b).nnz
    # The number of values moved, then ours and torch's, which has no maximum.
    works: dict[str, tuple[int, Callable[[], sl.CSR], Callable[[], torch.Tensor] | None]] = {
        "softmax": (mapped, lambda: sl.softmax(a), lambda: torch.sparse.softmax(coo, 1)),
        "log_softmax": (
            mapped,
            lambda: sl.log_softmax(a),
            lambda: torch.sparse.log_softmax(coo, 1),
        ),
        "mul": (mapped, lambda: a * 3.0, lambda: csr * 3.0),
        "add": (merged, lambda: a + b, lambda: csr + other),
        "maximum": (merged, lambda: sl.maximum(a, b), None),
    }
    spread = (a - b).values.abs()
    torch.testing.assert_close(sl.maximum(a, b).values, ((a + b).values + spread) / 2)
    for work, (values, ours, theirs) in works.items():
        times = best_times({"ours": ours, "copy": a.values.clone}, calls=CALLS)
        share = values / times["ours"] / (mapped / times["copy"])
        peer = ["", ""]
        if theirs is not None:
            torch.testing.assert_close(ours().values, theirs().values(), rtol=1e-3, atol=1e-4)
            seconds = best_times({"theirs": theirs}, rounds=2)["theirs"]
            peer = [milliseconds(seconds), f"{seconds / times['ours']:.1f}x"]
        rate = f"{4 * values / times['ours'] / 1e9:.0f}"
        print_row(f"{work}, {name}", milliseconds(times["ours"]), rate, f"{share:.0%}", *peer)


def report_core_ops(device: torch.device, scale: float) -> None:
    columns = "work", "ours", "GB/s", "of a copy", "torch.sparse", "ratio"
    print_header("Core ops on a GPU, forward, on known patterns", columns)
    entries = int(ENTRIES * scale)
    for workload in (graph, attention):
        report_bandwidth(workload.__name__, workload(entries, device), workload(entries, device))


def report_sparse_ops(device: torch.device, scale: float) -> None:
    print_header("Sparse ops on a GPU, forward + backward", COMPARISON_COLUMNS)
    report = functools.partial(compare, rounds=2, calls=3)
    for workload in (graph, attention):
        name = workload.__name__
        A = workload(int(ENTRIES * scale), device)
        report(f"softmax, {name}", softmax_steps(A), atol=1e-5)
        A = workload(int(ENTRIES * scale) // 5, device)
        report(f"softmax, 8 heads, {name}", softmax_steps(A, (8,)), atol=1e-5)
        report(f"matmul, 64 columns, {name}", matmul_steps(A))


def report_attention(device: torch.device, scale: float) -> None:
    print_header("Attention on a GPU, forward + backward", COMPARISON_COLUMNS)
    report = functools.partial(compare, rounds=2, calls=3)
    A = graph(int(ENTRIES * scale) // 5, device)
    report("graph attention, 4 heads of 16", attention_steps(A, 4, 16, geometric_attention(A)))
    for tokens in (int(4096 * scale), int(16384 * scale)):
        A = sl.CSR.from_scipy(window(tokens, 96, random_others=32)).to(device)
        for dtype, tolerance in ((torch.float32, 1e-3), (torch.bfloat16, 0.1)):
            mask = A.with_values(A.values.to(dtype))
            work = f"masked attention, {tokens} tokens, {str(dtype).removeprefix('torch.')}"
            steps = attention_steps(mask, 4, 64, dense_attention(mask), with_dgl=False)
            report(work, steps, calls=CALLS, rtol=tolerance, atol=tolerance)


def report_embedding(name: str, workload: Workload, device: torch.device) -> None:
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
    print_comparison(name, times)


def scaled(workload: Workload, scale: float) -> Workload:
    return workload._replace(rows=int(workload.rows * scale), batch=int(workload.batch * scale))


def report_embeddings(device: torch.device, scale: float) -> None:
    print_header("Embedding steps on a GPU", COMPARISON_COLUMNS)
    for name, usual in WORKLOADS.items():
        work = scaled(usual, scale)
        report_embedding(name, work, device)
        report_embedding(f"{name}, 8 times the batch", work._replace(batch=8 * work.batch), device)


def report_fbgemm(device: torch.device, scale: float) -> None:
    print_header("FBGEMM's workload", ("work", "ours", "published for FBGEMM on an H100"))
    seconds = {}
    for optimizer in (sl.optim.SGD(), sl.optim.Adam()):
        ours = Ours(scaled(FBGEMM_WORKLOAD, scale), optimizer, str(device))
        ids = ours.batches[0]["f0"]
        expected = torch.nn.functional.embedding_bag(
            ids.ids, ours.tables()[0], ids.offsets[:-1], mode="sum"
        )
        torch.testing.assert_close(ours.module(ours.batches[0])["f0"], expected)
        times = best_times({"lookup": ours.lookup, "step": ours.step}, calls=CALLS)
        seconds["lookup"] = times["lookup"]
        seconds[f"backward, {type(optimizer).__name__}"] = times["step"] - times["lookup"]
    for work, published in FBGEMM_SECONDS.items():
        print_row(work, milliseconds(seconds[work]), milliseconds(published))


PARTS = {
    "ops": report_core_ops,
    "fbgemm": report_fbgemm,
    "attention": report_attention,
    "embeddings": report_embeddings,
    "gradients": report_sparse_ops,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--scale", type=float, default=1, help="shrinks every workload")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        print("\nNo GPU, so the CUDA benchmarks are skipped.")
        return
    warnings.filterwarnings("ignore", message="Sparse")
    torch.manual_seed(0)
    for part in arguments.only:
        PARTS[part](arguments.device, arguments.scale)


if __name__ == "__main__":
    main()
