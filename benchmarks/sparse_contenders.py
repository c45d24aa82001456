"""Each sparse op's work, as we do it and as its peers do."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

import sparseloom as sl
from harness import best_times, print_comparison
from peers import geometric
from workloads import Matrix

Contenders = Mapping[str, Callable[[], object]]
Step = Callable[[], Sequence[Tensor]]


def compare(
    work: str,
    steps: Mapping[str, Step],
    target: float | None,
    rounds: int = 5,
    calls: int = 1,
    rtol: float = 1e-3,
    atol: float = 1e-3,
) -> None:
    """Times the steps, once each peer is seen to compute what we do."""
    expected = steps["ours"]()
    for name in steps.keys() - {"ours"}:
        for found, wanted in zip(steps[name](), expected, strict=True):
            stored = found if found.layout == torch.strided else found.values()
            torch.testing.assert_close(stored, wanted, rtol=rtol, atol=atol)
    print_comparison(work, best_times(steps, rounds, calls), target)


def training_step(function: Callable[..., Tensor], upstream: Tensor, *inputs: Tensor) -> Step:
    """Forward and backward; gives the result and the gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]

    def step() -> Sequence[Tensor]:
        result = function(*leaves)
        return [result, *torch.autograd.grad(result, leaves, upstream)]

    return step


def random_for(A: sl.CSR, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=A.values.dtype, device=A.values.device)


def softmax_steps(A: sl.CSR, heads: tuple[int, ...] = ()) -> dict[str, Step]:
    values, upstream = random_for(A, 2, A.nnz, *heads)
    ptr = A.crow.long()
    coo, coo_upstream = (A.with_values(v).to_torch(torch.sparse_coo) for v in (values, upstream))
    return {
        "ours": training_step(lambda v: sl.softmax(A.with_values(v)).values, upstream, values),
        "PyTorch Geometric": training_step(
            lambda v: geometric.softmax(v, ptr=ptr), upstream, values
        ),
        "torch.sparse": training_step(lambda a: torch.sparse.softmax(a, 1), coo_upstream, coo),
    }


def unsorted_softmax_steps(A: sl.CSR, heads: int) -> dict[str, Step]:
    """By each edge's target, with the edges in the order of their sources. Ours sorts each time."""
    values, upstream = random_for(A, 2, A.nnz, heads)
    index, nodes = A.col.long(), A.shape[1]
    softmaxes = {"ours": sl.segment_softmax, "PyTorch Geometric": geometric.softmax}
    return {
        name: training_step(partial(softmax, index=index, num_nodes=nodes), upstream, values)
        for name, softmax in softmaxes.items()
    }


def matmul_steps(A: sl.CSR) -> dict[str, Step]:
    x, upstream = random_for(A, A.shape[1], 64), random_for(A, A.shape[0], 64)
    ours = training_step(lambda v, x: A.with_values(v) @ x, upstream, A.values, x)
    if x.is_cuda:
        return {"ours": ours, "cuSPARSE": cusparse_step(A, x, upstream)}
    # With int32 indices, torch's gradient of x is wrong on the graph.
    theirs = sl.CSR(A.crow.long(), A.col.long(), A.values, A.shape).to_torch()
    return {
        "ours": ours,
        "torch.sparse": training_step(
            lambda a, x: torch.sparse.mm(a, x, reduce="sum"), upstream, theirs, x
        ),
    }


def cusparse_step(A: sl.CSR, x: Tensor, upstream: Tensor) -> Step:
    """The three products, through torch.sparse. Its own backward would transpose in each step."""
    a, transposed = A.to_torch(), A.transpose().to_torch()
    return lambda: [
        a @ x,
        torch.sparse.sampled_addmm(a, upstream, x.T, beta=0),
        transposed @ upstream,
    ]


def attention_steps(
    A: sl.CSR, heads: int, dim: int, peers: Mapping[str, Callable[..., Tensor]]
) -> dict[str, Step]:
    upstream, *inputs = random_for(A, 4, A.shape[0], heads, dim)
    functions = {"ours": lambda q, k, v: sl.attention(q, k, v, A.pattern), **peers}
    return {name: training_step(f, upstream, *inputs) for name, f in functions.items()}


def geometric_attention(A: sl.CSR, compiled: bool = False) -> dict[str, Callable[..., Tensor]]:
    (rows, columns), ptr = A.indices(), A.crow.long()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(-1) / q.shape[-1] ** 0.5
        messages = geometric.softmax(scores, ptr=ptr).unsqueeze(-1) * v.index_select(0, columns)
        return geometric.scatter(messages, rows, dim_size=len(q))

    return {"PyTorch Geometric": torch.compile(attend) if compiled else attend}


def dense_attention(A: sl.CSR) -> dict[str, Callable[..., Tensor]]:
    mask = A.with_values(torch.ones_like(A.values)).to_dense().log()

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


def union_contenders(a: Matrix, b: Matrix, op: str, rounds: int) -> tuple[Contenders, Contenders]:
    """For a first call, and for the same patterns again."""
    A, B = sl.CSR.from_scipy(a), sl.CSR.from_scipy(b)
    ours = getattr(sl, op)
    theirs = partial({"add": a.__add__, "maximum": a.maximum, "mul": a.multiply}[op], b)
    assert (ours(A, B).to_scipy() != theirs()).nnz == 0
    unseen = [sl.CSR(A.crow, A.col, A.values, A.shape) for _ in range(rounds + 1)]
    return (
        {"ours": lambda: ours(unseen.pop(), B), "SciPy": theirs},
        {"ours": lambda: ours(A, B), "SciPy": theirs},
    )


def mul_contenders(matrix: Matrix) -> Contenders:
    A, b = sl.CSR.from_scipy(matrix), torch.tensor(1.5)
    return {"ours": lambda: A * b, "dense `values * b`": lambda: A.values * b}


def from_coo_contenders(matrix: Matrix, order: np.ndarray) -> Contenders:
    """From the matrix's coordinates and values in the given order."""
    entries = matrix.tocoo()
    indices, values = np.stack(entries.coords)[:, order].copy(), entries.data[order]
    ours = partial(
        sl.CSR.from_coo, torch.from_numpy(indices), torch.from_numpy(values), matrix.shape
    )
    theirs = scipy.sparse.coo_array((values, indices), shape=matrix.shape).tocsr
    assert (ours().to_scipy() != theirs()).nnz == 0
    return {"ours": ours, "SciPy": theirs}


def vector_contenders(matrix: Matrix) -> Contenders:
    A, x = sl.CSR.from_scipy(matrix), torch.randn(matrix.shape[1], 1)
    vector = x.flatten().numpy()
    np.testing.assert_allclose((A @ x).flatten(), matrix @ vector, atol=1e-2)
    return {"ours": lambda: A @ x, "SciPy": lambda: matrix @ vector}


def compiled_softmax_steps(A: sl.CSR) -> dict[str, Step]:
    """With ``ptr`` the peer calls ops that the compiler cannot fuse, so it gets ``index`` too."""
    values, upstream = random_for(A, 2, A.nnz)
    rows, ptr = A.indices()[0], A.crow.long()
    forms = {
        "ours": lambda v: sl.softmax(A.with_values(v)).values,
        "PyTorch Geometric, `ptr`": torch.compile(lambda v: geometric.softmax(v, ptr=ptr)),
        "PyTorch Geometric, `index`": torch.compile(
            lambda v: geometric.softmax(v, rows, num_nodes=A.shape[0])
        ),
    }
    return {name: training_step(form, upstream, values) for name, form in forms.items()}


def batched_attention_steps(
    batch: int, heads: int, pattern: sl.Pattern, dim: int
) -> dict[str, Step]:
    tokens = pattern.shape[0]
    upstream, *inputs = torch.randn(4, batch, heads, tokens, dim)
    mask = sl.CSR.from_pattern(pattern, torch.ones(pattern.nnz)).to_dense().bool()
    options = {"is_causal": True} if pattern == sl.Pattern.causal(tokens) else {"attn_mask": mask}
    ours = partial(sl.scaled_dot_product_attention, pattern=pattern)
    theirs = partial(scaled_dot_product_attention, **options)
    return {
        "ours": training_step(ours, upstream, *inputs),
        "torch's dense attention": training_step(theirs, upstream, *inputs),
    }


def product_contenders(a: Matrix, b: Matrix, rounds: int) -> tuple[Contenders, Contenders]:
    """On patterns that are new each time, and on the same ones again."""
    A, B = sl.CSR.from_scipy(a), sl.CSR.from_scipy(b)
    unseen = [sl.CSR(A.crow, A.col, A.values, A.shape) for _ in range(rounds + 1)]
    theirs = A.to_torch(), B.to_torch()
    peers: Contenders = {"torch.sparse": lambda: torch.sparse.mm(*theirs), "SciPy": lambda: a @ b}
    x = torch.randn(b.shape[1], 1)
    for product in (A @ B, torch.sparse.mm(*theirs)):
        expected = torch.from_numpy(a @ (b @ x.numpy()))
        assert (product @ x - expected).norm() < 1e-4 * expected.norm()
    return {"ours": lambda: unseen.pop() @ B, **peers}, {"ours": lambda: A @ B, **peers}
