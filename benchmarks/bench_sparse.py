"""The sparse ops against torch.sparse, PyTorch Geometric and SciPy, in float32 on one thread.

Name sections on the command line to run only those.
"""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

import sparseloom as sl
import workloads
from harness import (
    COMPARISON_COLUMNS,
    best_times,
    milliseconds,
    print_comparison,
    print_header,
    print_row,
    threads,
)
from peers import geometric
from workloads import Matrix

Contenders = Mapping[str, Callable[[], object]]
Step = Callable[[], Sequence[Tensor]]


def training_step(function: Callable[..., Tensor], upstream: Tensor, *inputs: Tensor) -> Step:
    """Forward and backward; gives the result and the gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step() -> Sequence[Tensor]:
        result = function(*leaves)
        return [result, *torch.autograd.grad(result, leaves, upstream)]

    return step


def compare(work: str, steps: Mapping[str, Step], target: float | None, rounds: int = 5) -> None:
    """Times the steps, once each peer is seen to compute what we do."""
    expected = steps["ours"]()
    for name in steps.keys() - {"ours"}:
        for found, wanted in zip(steps[name](), expected, strict=True):
            stored = found if found.layout == torch.strided else found.values()
            torch.testing.assert_close(stored, wanted, rtol=1e-3, atol=1e-3)
    print_comparison(work, best_times(steps, rounds), target)


def softmax_steps(matrix: Matrix, heads: tuple[int, ...] = ()) -> dict[str, Step]:
    A = sl.CSR.from_scipy(matrix)
    values, upstream = torch.randn(2, A.nnz, *heads)
    ptr = A.crow.long()
    coo, coo_upstream = (A.with_values(v).to_torch(torch.sparse_coo) for v in (values, upstream))
    return {
        "ours": training_step(lambda v: sl.softmax(A.with_values(v)).values, upstream, values),
        "PyTorch Geometric": training_step(
            lambda v: geometric.softmax(v, ptr=ptr), upstream, values
        ),
        "torch.sparse": training_step(lambda a: torch.sparse.softmax(a, 1), coo_upstream, coo),
    }


def matmul_steps(matrix: Matrix) -> dict[str, Step]:
    A = sl.CSR.from_scipy(matrix)
    x, upstream = torch.randn(A.shape[1], 64), torch.randn(A.shape[0], 64)
    # With int32 indices, torch's gradient of x is wrong on the graph.
    theirs = sl.CSR(A.crow.long(), A.col.long(), A.values, A.shape).to_torch()
    return {
        "ours": training_step(lambda v, x: A.with_values(v) @ x, upstream, A.values, x),
        "torch.sparse": training_step(
            lambda a, x: torch.sparse.mm(a, x, reduce="sum"), upstream, theirs, x
        ),
    }


def attention_steps(
    A: sl.CSR, heads: int, dim: int, peers: Mapping[str, Callable[..., Tensor]]
) -> dict[str, Step]:
    upstream, *inputs = torch.randn(4, A.shape[0], heads, dim)
    functions = {"ours": lambda q, k, v: sl.attention(q, k, v, A), **peers}
    return {name: training_step(f, upstream, *inputs) for name, f in functions.items()}


def geometric_attention(A: sl.CSR) -> dict[str, Callable[..., Tensor]]:
    (rows, columns), ptr = A.indices(), A.crow.long()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(-1) / q.shape[-1] ** 0.5
        messages = geometric.softmax(scores, ptr=ptr).unsqueeze(-1) * v.index_select(0, columns)
        return geometric.scatter(messages, rows, dim_size=len(q))

    return {"PyTorch Geometric": attend}


def dense_attention(A: sl.CSR) -> dict[str, Callable[..., Tensor]]:
    mask = A.with_values(torch.ones(A.nnz)).to_dense().log()

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in inputs)
        return scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1)

    return {"dense masked attention": attend}


def blocked_attention(tokens: int, width: int) -> dict[str, Callable[..., Tensor]]:
    """A plain window, as dense attention of each block of queries on two blocks of keys."""
    distance = torch.arange(width)[:, None] + width - torch.arange(2 * width)
    mask = ((distance >= 0) & (distance < width)).repeat(tokens // width, 1, 1, 1)
    mask[0, :, :, :width] = False

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (tensor.unflatten(0, (-1, width)).transpose(1, 2) for tensor in inputs)
        k, v = (torch.cat([pad(x[:-1], (0, 0, 0, 0, 0, 0, 1, 0)), x], 2) for x in (k, v))
        return scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(0, 1)

    return {"blocked dense attention": attend}


def peak_bytes(step: Callable[[], object]) -> int:
    """The most tensor memory that one call holds at once."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.nbytes()]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def union_contenders(a: Matrix, b: Matrix, op: str, rounds: int) -> tuple[Contenders, Contenders]:
    """For a first call, and for the same patterns again."""
    A, B = sl.CSR.from_scipy(a), sl.CSR.from_scipy(b)
    ours = sl.add if op == "add" else sl.maximum
    theirs = (lambda: a + b) if op == "add" else (lambda: a.maximum(b))
    assert (ours(A, B).to_scipy() != theirs()).nnz == 0
    unseen = [sl.CSR(A.crow, A.col, A.values, A.shape) for _ in range(rounds + 1)]
    return (
        {"ours": lambda: ours(unseen.pop(), B), "SciPy": theirs},
        {"ours": lambda: ours(A, B), "SciPy": theirs},
    )


def softmax() -> None:
    print_header("Softmax, forward + backward", COMPARISON_COLUMNS)
    graph, attention = workloads.graph(), workloads.attention()
    compare("graph", softmax_steps(graph), 8, rounds=12)
    compare("attention", softmax_steps(attention), 12, rounds=12)
    compare("graph, 8 heads", softmax_steps(graph, (8,)), 8, rounds=2)
    compare("attention, 8 heads", softmax_steps(attention, (8,)), None, rounds=2)


def elementwise() -> None:
    print_header("Add, maximum and mul", COMPARISON_COLUMNS)
    for workload in (workloads.graph, workloads.attention):
        a, b, name = workload(0), workload(1), workload.__name__
        for op in ("add", "maximum"):
            first, again = union_contenders(a, b, op, rounds=7)
            print_comparison(f"{op}, first call, {name}", best_times(first, rounds=7), 1.2)
            print_comparison(f"{op}, same patterns again, {name}", best_times(again), 5)
        print_comparison(f"mul, {name}", best_times(mul_contenders(a), rounds=20))


def mul_contenders(matrix: Matrix) -> Contenders:
    A, b = sl.CSR.from_scipy(matrix), torch.tensor(1.5)
    return {"ours": lambda: A * b, "dense `values * b`": lambda: A.values * b}


def matmul() -> None:
    print_header("Matmul, 64 columns, forward + both gradients", COMPARISON_COLUMNS)
    for workload in (workloads.graph, workloads.attention):
        compare(workload.__name__, matmul_steps(workload()), 3, rounds=3)


def attention() -> None:
    print_header("Attention, forward + backward", COMPARISON_COLUMNS)
    A = sl.CSR.from_scipy(workloads.graph())
    on_graph = attention_steps(A, 4, 16, geometric_attention(A))
    compare("graph, 4 heads of 16", on_graph, 8, rounds=1)
    A = sl.CSR.from_scipy(workloads.window(4096, 96, random_others=32))
    steps = attention_steps(A, 4, 64, dense_attention(A))
    compare("4096 tokens, window of 96 + 32 random, 4 heads of 64", steps, 8, rounds=2)
    ours, theirs = (peak_bytes(step) / 1e6 for step in on_graph.values())
    print(f"\nPeak memory on the graph: {ours:.0f} MB, against the peer's {theirs:.0f} MB", end=" ")
    print(f"({ours / theirs:.2f}; target: 0.2).")


def dense_crossover() -> None:
    print_header("Where dense attention catches up, 4 heads of 64", COMPARISON_COLUMNS)
    for density in (0.1, 0.3, 0.5, 0.7):
        A = sl.CSR.from_scipy(workloads.attention(tokens=2048, density=density))
        steps = attention_steps(A, 4, 64, dense_attention(A))
        compare(f"2048 tokens, density {density}", steps, None, rounds=1)
    A = sl.CSR.from_scipy(workloads.window(4096, 128))
    steps = attention_steps(A, 4, 64, blocked_attention(4096, 128))
    compare("4096 tokens, plain window of 128", steps, None, rounds=3)


def real_matrices() -> None:
    print_header("Real matrices, forward + backward", COMPARISON_COLUMNS)
    for name, matrix in workloads.real_matrices().items():
        compare(f"{name}, softmax", softmax_steps(matrix), None)
        compare(f"{name}, softmax, 8 heads", softmax_steps(matrix, (8,)), None)
        compare(f"{name}, matmul", matmul_steps(matrix), None)
        if matrix.shape[0] == matrix.shape[1]:
            A = sl.CSR.from_scipy(matrix)
            compare(
                f"{name}, attention", attention_steps(A, 4, 16, geometric_attention(A)), None, 2
            )


def overhead() -> None:
    A = sl.CSR.from_dense(torch.rand(10, 10) + 1)
    values = A.values
    calls = {"ours": lambda: sl.softmax(A), "dense": lambda: torch.softmax(values, 0)}
    ours, dense = (seconds * 1e6 for seconds in best_times(calls, calls=2000).values())
    print(f"\nA softmax of 100 entries takes {ours:.1f} µs, {ours / dense:.1f}x the", end=" ")
    print(f"{dense:.1f} µs of `torch.softmax` on 100 values (target: within 5x).")


def our_steps(nodes: int) -> Contenders:
    a, b = workloads.graph(0, nodes), workloads.graph(1, nodes)
    first_add, add_again = union_contenders(a, b, "add", rounds=12)
    return {
        "softmax": softmax_steps(a)["ours"],
        "add, first call": first_add["ours"],
        "add, same patterns again": add_again["ours"],
        "mul": mul_contenders(a)["ours"],
        "matmul": matmul_steps(a)["ours"],
        "attention": attention_steps(sl.CSR.from_scipy(a), 4, 16, {})["ours"],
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


SECTIONS = [
    softmax,
    elementwise,
    matmul,
    attention,
    dense_crossover,
    real_matrices,
    overhead,
    scaling,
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
