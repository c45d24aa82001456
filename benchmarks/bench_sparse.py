"""The sparse ops against torch.sparse, PyTorch Geometric and SciPy, in float32 on one thread.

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
    compiled_softmax_steps,
    dense_attention,
    from_coo_contenders,
    geometric_attention,
    matmul_steps,
    mul_contenders,
    product_contenders,
    softmax_steps,
    union_contenders,
    unsorted_softmax_steps,
    vector_contenders,
)


def softmax() -> None:
    print_header("Softmax, forward + backward", COMPARISON_COLUMNS)
    graph, attention = map(sl.CSR.from_scipy, (workloads.graph(), workloads.attention()))
    compare("graph", softmax_steps(graph), 8, rounds=12)
    compare("attention", softmax_steps(attention), 12, rounds=12)
    compare("graph, 8 heads", softmax_steps(graph, (8,)), 8, rounds=2)
    compare("attention, 8 heads", softmax_steps(attention, (8,)), None, rounds=2)
    compare("graph, 8 heads, unsorted `index`", unsorted_softmax_steps(graph, 8), None, rounds=2)


def elementwise() -> None:
    print_header("Add, maximum and mul", COMPARISON_COLUMNS)
    for workload in (workloads.graph, workloads.attention):
        a, b, name = workload(0), workload(1), workload.__name__
        for op in ("add", "maximum"):
            first, again = union_contenders(a, b, op, rounds=7)
            print_comparison(f"{op}, first call, {name}", best_times(first, rounds=7), 1.2)
            print_comparison(f"{op}, same patterns again, {name}", best_times(again), 5)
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
        "mul of two patterns, first call": union_contenders(a, workloads.graph(1), "mul", 7)[0],
        "matmul, one column, forward": vector_contenders(a),
    }
    for work, contenders in works.items():
        print_comparison(work, best_times(contenders, rounds=7))


def matmul() -> None:
    print_header("Matmul, 64 columns, forward + both gradients", COMPARISON_COLUMNS)
    for workload in (workloads.graph, workloads.attention):
        compare(workload.__name__, matmul_steps(sl.CSR.from_scipy(workload())), 3, rounds=3)


def sparse_products() -> None:
    print_header("Sparse times sparse", COMPARISON_COLUMNS)
    matrices = {"graph": workloads.graph(), **workloads.real_matrices()}
    for name, matrix in matrices.items():
        first, again = product_contenders(matrix, matrix.T.tocsr(), rounds=3)
        print_comparison(f"{name}, new patterns", best_times(first, rounds=3))
        print_comparison(f"{name}, same patterns again", best_times(again, rounds=3))


def attention() -> None:
    print_header("Attention, forward + backward", COMPARISON_COLUMNS)
    A = sl.CSR.from_scipy(workloads.graph())
    on_graph = attention_steps(A, 4, 16, geometric_attention(A))
    compare("graph, 4 heads of 16", on_graph, 8, rounds=1)
    A = sl.CSR.from_scipy(workloads.window(4096, 96, random_others=32))
    steps = attention_steps(A, 4, 64, dense_attention(A))
    compare("4096 tokens, window of 96 + 32 random, 4 heads of 64", steps, 8, rounds=5)
    ours, theirs = (peak_bytes(step) / 1e6 for step in on_graph.values())
    print_header("Attention's peak memory on the graph", ("ours", "peer", "share", "target"))
    print_row(f"{ours:.0f} MB", f"{theirs:.0f} MB", f"{ours / theirs:.2f}", 0.2)


def compiled_peers() -> None:
    print_header("Against peers under torch.compile, forward + backward", COMPARISON_COLUMNS)
    for workload in (workloads.graph, workloads.attention):
        compare(
            f"softmax, {workload.__name__}",
            compiled_softmax_steps(sl.CSR.from_scipy(workload())),
            None,
        )
    A = sl.CSR.from_scipy(workloads.graph())
    steps = attention_steps(A, 4, 16, geometric_attention(A, compiled=True))
    compare("attention, graph, 4 heads of 16", steps, None, rounds=1)


def dense_crossover() -> None:
    print_header("Where dense attention catches up, 4 heads of 64", COMPARISON_COLUMNS)
    for density in (0.1, 0.3, 0.5, 0.7):
        A = sl.CSR.from_scipy(workloads.attention(tokens=2048, density=density))
        steps = attention_steps(A, 4, 64, dense_attention(A))
        compare(f"2048 tokens, density {density}", steps, None, rounds=1)
    A = sl.CSR.from_scipy(workloads.window(4096, 128))
    steps = attention_steps(A, 4, 64, blocked_attention(4096, 128))
    compare("4096 tokens, plain window of 128", steps, None, rounds=3)


def transformer_attention() -> None:
    print_header("A batch in torch's layout, 8 heads of 64", COMPARISON_COLUMNS)
    for batch, tokens, window in ((2, 4096, 128), (8, 1024, 64), (32, 128, 128)):
        steps = batched_attention_steps(batch, 8, sl.Pattern.window(tokens, window - 1), 64)
        work = f"{batch} x {tokens} tokens, " + (
            "causal" if window == tokens else f"window of {window}"
        )
        compare(work, steps, None, rounds=2)


def real_matrices() -> None:
    print_header("Real matrices, forward + backward", COMPARISON_COLUMNS)
    for name, matrix in workloads.real_matrices().items():
        A = sl.CSR.from_scipy(matrix)
        compare(f"{name}, softmax", softmax_steps(A), None)
        compare(f"{name}, softmax, 8 heads", softmax_steps(A, (8,)), None)
        compare(f"{name}, matmul", matmul_steps(A), None)
        if matrix.shape[0] == matrix.shape[1]:
            compare(
                f"{name}, attention", attention_steps(A, 4, 16, geometric_attention(A)), None, 2
            )


def overhead() -> None:
    A = sl.CSR.from_dense(torch.rand(10, 10) + 1)
    values = A.values
    calls = {"ours": lambda: sl.softmax(A), "dense": lambda: torch.softmax(values, 0)}
    ours, dense = (seconds * 1e6 for seconds in best_times(calls, calls=2000).values())
    print_header("A softmax of 100 entries", ("ours", "`torch.softmax`", "ours / dense", "target"))
    print_row(f"{ours:.1f} µs", f"{dense:.1f} µs", f"{ours / dense:.1f}x", "within 5x")


def our_steps(nodes: int) -> Contenders:
    a, b = workloads.graph(0, nodes), workloads.graph(1, nodes)
    first_add, add_again = union_contenders(a, b, "add", rounds=12)
    A = sl.CSR.from_scipy(a)
    return {
        "softmax": softmax_steps(A)["ours"],
        "add, first call": first_add["ours"],
        "add, same patterns again": add_again["ours"],
        "mul": mul_contenders(a)["ours"],
        "matmul": matmul_steps(A)["ours"],
        "attention": attention_steps(A, 4, 16, {})["ours"],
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
        "add, first call": (lambda: unseen.pop() + B, 3 * crow + 2 * union),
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
    compiled_peers,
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
