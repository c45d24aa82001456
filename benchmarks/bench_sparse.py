"""The sparse ops against each peer that has them, in float32 on one thread.

Name sections on the command line to run only those.
"""

import sys
import warnings
from collections.abc import Callable

import numpy as np
import torch

import sparseloom as sl
import workloads
from harness import (
    COMPARISON_COLUMNS,
    LIMIT_COLUMNS,
    best_times,
    milliseconds,
    peak_bytes,
    print_comparison,
    print_header,
    print_limit,
    print_row,
    threads,
)
from sparse_contenders import (
    Contenders,
    attention_steps,
    batched_attention_steps,
    blocked_attention,
    compare,
    dense_attention,
    from_coo_contenders,
    geometric_attention,
    matmul_forward_steps,
    matmul_steps,
    mul_contenders,
    product_steps,
    softmax_steps,
    union_steps,
    unsorted_softmax_steps,
    vector_contenders,
)


def softmax() -> None:
    print_header("Softmax, forward + backward", COMPARISON_COLUMNS)
    graph, attention = map(sl.CSR.from_scipy, (workloads.graph(), workloads.attention()))
    compare("graph", softmax_steps(graph), rounds=8)
    compare("attention", softmax_steps(attention), rounds=8)
    compare("graph, 8 heads", softmax_steps(graph, (8,)), rounds=1)
    compare("graph, 8 heads, unsorted `index`", unsorted_softmax_steps(graph, 8), rounds=1)


def elementwise() -> None:
    print_header("Add, maximum and mul", COMPARISON_COLUMNS)
    for workload in (workloads.graph, workloads.attention):
        a, b, name = workload(0), workload(1), workload.__name__
        for op in ("add", "maximum"):
            compare(f"{op}, new patterns, {name}", union_steps(a, b, op, new_for=7), rounds=7)
            compare(f"{op}, same patterns again, {name}", union_steps(a, b, op), rounds=7)
        print_comparison(f"mul, {name}", best_times(mul_contenders(a), rounds=20))


def near_scipy() -> None:
    print_header("Where SciPy comes closest or wins, on the graph", COMPARISON_COLUMNS)
    a = workloads.graph()
    shuffled, by_column = (
        np.random.default_rng(0).permutation(a.nnz),
        a.indices.argsort(kind="stable"),
    )
    works = {
        "`from_coo`, shuffled": from_coo_contenders(a, shuffled),
        "`from_coo`, in the order of columns": from_coo_contenders(a, by_column),
        "`from_coo`, already sorted": from_coo_contenders(a, np.arange(a.nnz)),
        "matmul, one column, forward": vector_contenders(a),
    }
    for work, contenders in works.items():
        print_comparison(work, best_times(contenders, rounds=7))
    compare("mul of two new patterns", union_steps(a, workloads.graph(1), "mul", new_for=7), 7)


def matmul() -> None:
    print_header("Matmul, 64 columns", COMPARISON_COLUMNS)
    for workload in (workloads.graph, workloads.attention):
        A, name = sl.CSR.from_scipy(workload()), workload.__name__
        compare(f"{name}, forward", matmul_forward_steps(A), rounds=3)
        compare(f"{name}, forward + both gradients", matmul_steps(A), rounds=3)


def sparse_products() -> None:
    print_header("Sparse times sparse", COMPARISON_COLUMNS)
    matrices = {"graph": workloads.graph(), **workloads.real_matrices()}
    for name, a in matrices.items():
        b, rounds = a.T.tocsr(), 1 if name == "graph" else 15
        compare(f"{name}, new patterns", product_steps(a, b, new_for=rounds), rounds)
        compare(f"{name}, same patterns again", product_steps(a, b), rounds)


def attention() -> None:
    print_header("Attention, forward + backward", COMPARISON_COLUMNS)
    A = sl.CSR.from_scipy(workloads.graph())
    steps = attention_steps(A, 4, 16, geometric_attention(A))
    compare("graph, 4 heads of 16", steps, rounds=1)
    peaks = [f"{peak_bytes(steps[name]) / 1e6:.0f} MB" for name in ("ours", "PyG, compiled")]
    A = sl.CSR.from_scipy(workloads.window(4096, 96, random_others=32))
    steps = attention_steps(A, 4, 64, dense_attention(A) | geometric_attention(A))
    compare("4096 tokens, window of 96 + 32 random, 4 heads of 64", steps, rounds=2)
    print_header("Attention's peak memory on the graph", ("ours", "PyG, compiled"))
    print_row(*peaks)


def dense_crossover() -> None:
    print_header("Where dense attention catches up, 4 heads of 64", COMPARISON_COLUMNS)
    for density in (0.1, 0.3, 0.5, 0.7):
        A = sl.CSR.from_scipy(workloads.attention(tokens=2048, density=density))
        steps = attention_steps(A, 4, 64, dense_attention(A), with_dgl=False)
        compare(f"2048 tokens, density {density}", steps, rounds=1)
    A = sl.CSR.from_scipy(workloads.window(4096, 128))
    steps = attention_steps(A, 4, 64, blocked_attention(4096, 128), with_dgl=False)
    compare("4096 tokens, plain window of 128", steps, rounds=3)


def transformer_attention() -> None:
    print_header("A batch in torch's layout, 8 heads of 64", COMPARISON_COLUMNS)
    for batch, tokens, window in ((2, 4096, 128), (8, 1024, 64), (32, 128, 128)):
        steps = batched_attention_steps(batch, 8, sl.Pattern.window(tokens, window - 1), 64)
        work = f"{batch} x {tokens} tokens, " + (
            "causal" if window == tokens else f"window of {window}"
        )
        compare(work, steps, rounds=1)


def real_matrices() -> None:
    print_header("Real matrices, forward + backward", COMPARISON_COLUMNS)
    for name, matrix in workloads.real_matrices().items():
        A = sl.CSR.from_scipy(matrix)
        compare(f"{name}, softmax", softmax_steps(A))
        compare(f"{name}, matmul", matmul_steps(A))
        if matrix.shape[0] == matrix.shape[1]:
            compare(f"{name}, attention", attention_steps(A, 4, 16, geometric_attention(A)))


def overhead() -> None:
    A = sl.CSR.from_dense(torch.rand(10, 10) + 1)
    rows = A.values.view(10, 10)
    torch.testing.assert_close(sl.softmax(A).values, torch.softmax(rows, 1).flatten())
    calls = {"ours": lambda: sl.softmax(A), "dense": lambda: torch.softmax(rows, 1)}
    ours, dense = (seconds * 1e6 for seconds in best_times(calls, calls=2000).values())
    print_header("A softmax of 100 entries", ("ours", "`torch.softmax`", "ours / dense"))
    print_row(f"{ours:.1f} µs", f"{dense:.1f} µs", f"{ours / dense:.1f}x")


def our_steps(nodes: int) -> Contenders:
    a, b = workloads.graph(0, nodes), workloads.graph(1, nodes)
    A = sl.CSR.from_scipy(a)
    return {
        "softmax": softmax_steps(A)["ours"],
        "add, new patterns": union_steps(a, b, "add", new_for=12)["ours"],
        "add, same patterns again": union_steps(a, b, "add")["ours"],
        "mul": mul_contenders(a)["ours"],
        "matmul": matmul_steps(A)["ours"],
        "attention": attention_steps(A, 4, 16, {}, with_dgl=False)["ours"],
    }


def scaling() -> None:
    columns = (
        "work",
        "one thread",
        "gain from a second",
        "time, 10x entries",
        "memory, 10x entries",
    )
    print_header("Scaling on the graph, and from a tenth of its size", columns)
    small, large = our_steps(17_000), our_steps(170_000)
    for name in large:
        times = best_times({"small": small[name], "large": large[name]}, rounds=4)
        with threads(2):
            gain = times["large"] / best_times({"large": large[name]}, rounds=4)["large"]
        growth = times["large"] / times["small"], peak_bytes(large[name]) / peak_bytes(small[name])
        print_row(name, milliseconds(times["large"]), *(f"{x:.1f}x" for x in (gain, *growth)))


def backward_of(op: Callable[..., torch.Tensor], *operands: torch.Tensor) -> Callable[[], object]:
    leaves = [operand.detach().requires_grad_() for operand in operands]
    out = op(*leaves)
    upstream = torch.randn_like(out)
    return lambda: torch.autograd.grad(out, leaves, upstream, retain_graph=True)


def limits() -> None:
    print_header("Sparse kernels beside a copy, on the graph", LIMIT_COLUMNS)
    A, B = (sl.CSR.from_scipy(workloads.graph(seed)) for seed in range(2))
    unseen = [sl.CSR(A.crow, A.col, A.values, A.shape) for _ in range(16)]
    q, k, v = torch.randn(3, A.shape[0], 4, 16)
    x, z, u = q.flatten(1), k.flatten(1), torch.randn(A.shape[0])
    both = A.values, B.values
    values, crow, dense = A.values.nbytes, A.crow.nbytes, x.nbytes
    pattern, union = crow + A.col.nbytes, values + B.values.nbytes + (A + B).values.nbytes
    kernels: dict[str, tuple[Callable[[], object], int]] = {
        "softmax": (lambda: sl.softmax(A), crow + 2 * values),
        "softmax, backward": (
            backward_of(lambda a: sl.softmax(A.with_values(a)).values, A.values),
            crow + 3 * values,
        ),
        "mul": (lambda: A * 1.5, 2 * values),
        "sum": (lambda: sl.sum(A, -1), 2 * crow + values),
        "edge scores": (lambda: sl.edge_scores(A, u, u), pattern + 2 * u.nbytes + values),
        "edge scores, backward": (
            backward_of(lambda s, t: sl.edge_scores(A, s, t).values, u, u),
            pattern + 2 * u.nbytes + values,
        ),
        "add, new patterns": (lambda: unseen.pop() + B, 3 * crow + 2 * union),
        "add, same patterns again": (lambda: A + B, union),
        "add, backward": (
            backward_of(lambda a, b: (A.with_values(a) + B.with_values(b)).values, *both),
            union,
        ),
        "maximum, same patterns again": (lambda: sl.maximum(A, B), union),
        "maximum, backward": (
            backward_of(lambda a, b: sl.maximum(A.with_values(a), B.with_values(b)).values, *both),
            union + values + B.values.nbytes,
        ),
        "transpose, first call": (lambda: unseen.pop().transpose(), 2 * (pattern + values)),
        "matmul, 64 columns": (lambda: A @ x, pattern + values + 2 * dense),
        "matmul, backward": (
            backward_of(lambda a, y: A.with_values(a) @ y, A.values, x),
            pattern + 2 * values + 3 * dense,
        ),
        "sampled matmul": (lambda: sl.sampled_matmul(A, x, z), pattern + values + 2 * dense),
        "attention": (lambda: sl.attention(q, k, v, A.pattern), pattern + 4 * dense),
        "attention, backward": (
            backward_of(lambda q, k, v: sl.attention(q, k, v, A.pattern), q, k, v),
            pattern + 8 * dense,
        ),
    }
    for kernel, (call, moved) in kernels.items():
        print_limit(kernel, call, moved, rounds=5)


SECTIONS = [
    softmax,
    elementwise,
    near_scipy,
    matmul,
    sparse_products,
    attention,
    transformer_attention,
    dense_crossover,
    real_matrices,
    overhead,
    scaling,
    limits,
]


def main() -> None:
    warnings.filterwarnings("ignore", message="Sparse")
    torch.manual_seed(0)
    sections = {section.__name__: section for section in SECTIONS}
    with threads(1):
        for name in sys.argv[1:] or sections:
            sections[name]()


if __name__ == "__main__":
    main()
