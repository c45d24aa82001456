"""Each sparse op's work, as we do it and as its peers do."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

import sparseloom as sl
from harness import best_times, print_comparison
from peers import geometric
from remote import RemoteStep, remote_steps
from steps import Step, training_step
from workloads import Matrix

Contenders = Mapping[str, Callable[[], object]]


def values_of(result: Any) -> Tensor:
    """Of a dense or sparse result from any contender, in the order of rows and columns."""
    if isinstance(result, Tensor) and result.layout == torch.sparse_csr and result.is_cpu:
        parts = result.values(), result.col_indices(), result.crow_indices()
        unsorted = Matrix(tuple(part.detach().numpy() for part in parts), shape=result.shape)
        result = unsorted.sorted_indices().data
    if isinstance(result, Tensor):
        return result if result.layout == torch.strided else result.values()
    return result.values if isinstance(result, sl.CSR) else torch.from_numpy(result)


def compare(
    work: str,
    steps: Mapping[str, Callable[[], Sequence[Any]]],
    rounds: int = 5,
    calls: int = 1,
    rtol: float = 1e-3,
    atol: float = 1e-3,
) -> None:
    """Times the steps, once each peer is seen to compute what we do."""
    expected = steps["ours"]()
    for name in steps.keys() - {"ours"}:
        for found, wanted in zip(steps[name](), expected, strict=True):
            if scipy.sparse.issparse(found):  # It stores no zeros.
                assert abs(found - wanted.to_scipy()).max() <= atol
            else:
                torch.testing.assert_close(
                    values_of(found), values_of(wanted), rtol=rtol, atol=atol
                )
    print_comparison(work, best_times(steps, rounds, calls))


def random_for(A: sl.CSR, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=A.values.dtype, device=A.values.device)


def arrays_of(A: sl.CSR) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    return A.crow.numpy(), A.col.numpy(), tuple(A.shape)


def elsewhere(
    peers: Sequence[str], work: str, A: sl.CSR, **inputs: Tensor
) -> dict[str, RemoteStep]:
    """The peers in other processes, which have only CPU builds."""
    if A.values.is_cuda:
        return {}
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    return remote_steps(peers, work, pattern=arrays_of(A), **arrays)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()  # Or new sizes would get code that is not specialised for them.
    return torch.compile(function)


def eager_and_compiled(name: str, function: Callable[..., Tensor]) -> dict[str, Any]:
    return {name: function, f"{name}, compiled": compiled(function)}


def softmax_steps(A: sl.CSR, heads: tuple[int, ...] = ()) -> dict[str, Step]:
    """With ``ptr``, PyG calls ops that the compiler cannot fuse. So that form gets ``index``."""
    values, upstream = random_for(A, 2, A.nnz, *heads)
    rows, ptr = A.indices()[0], A.crow.long()
    forms = {
        "ours": lambda v: sl.softmax(A.with_values(v)).values,
        "PyG, `ptr`": lambda v: geometric.softmax(v, ptr=ptr),
        **eager_and_compiled("PyG", lambda v: geometric.softmax(v, rows, num_nodes=A.shape[0])),
    }
    coo, coo_upstream = (A.with_values(v).to_torch(torch.sparse_coo) for v in (values, upstream))
    return {
        **{name: training_step(form, upstream, values) for name, form in forms.items()},
        "torch.sparse": training_step(lambda a: torch.sparse.softmax(a, 1), coo_upstream, coo),
        **elsewhere(["DGL", "pyg-lib"], "softmax", A, upstream=upstream, values=values),
    }


def unsorted_softmax_steps(A: sl.CSR, heads: int) -> dict[str, Step]:
    """By each edge's target, with the edges in the order of their sources. Ours sorts each time."""
    values, upstream = random_for(A, 2, A.nnz, heads)
    index, nodes = A.col.long(), A.shape[1]
    softmaxes = {
        "ours": lambda v: sl.segment_softmax(v, index, num_nodes=nodes),
        **eager_and_compiled("PyG", lambda v: geometric.softmax(v, index, num_nodes=nodes)),
    }
    return {name: training_step(form, upstream, values) for name, form in softmaxes.items()}


def compiled_matmul(A: sl.CSR) -> Callable[[Tensor, Tensor], Tensor]:
    """What a layer of PyG does with an ``edge_index``."""
    rows, columns = A.indices()

    def multiply(values: Tensor, x: Tensor) -> Tensor:
        messages = values[:, None] * x.index_select(0, columns)
        return geometric.scatter(messages, rows, dim_size=A.shape[0])

    return compiled(multiply)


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
        "PyG, compiled": training_step(compiled_matmul(A), upstream, A.values, x),
        **elsewhere(["DGL"], "matmul", A, upstream=upstream, values=A.values, x=x),
    }


def matmul_forward_steps(A: sl.CSR) -> dict[str, Step]:
    x, theirs, gathered = random_for(A, A.shape[1], 64), A.to_torch(), compiled_matmul(A)
    return {
        "ours": lambda: [A @ x],
        "torch.sparse": lambda: [theirs @ x],
        'torch.sparse, `reduce="sum"`': lambda: [torch.sparse.mm(theirs, x, reduce="sum")],
        "PyG, compiled": lambda: [gathered(A.values, x)],
        **elsewhere(["DGL", "MKL"], "matmul_forward", A, values=A.values, x=x),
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
    A: sl.CSR,
    heads: int,
    dim: int,
    peers: Mapping[str, Callable[..., Tensor]],
    with_dgl: bool = True,
) -> dict[str, Step]:
    upstream, inputs = (
        random_for(A, A.shape[0], heads, dim),
        random_for(A, 3, A.shape[0], heads, dim),
    )
    functions = {"ours": lambda q, k, v: sl.attention(q, k, v, A.pattern), **peers}
    return {
        **{name: training_step(f, upstream, *inputs) for name, f in functions.items()},
        **elsewhere(["DGL"] * with_dgl, "attention", A, upstream=upstream, inputs=inputs),
    }


def geometric_attention(A: sl.CSR) -> dict[str, Callable[..., Tensor]]:
    """Only under torch.compile. Eagerly it stores each gathered row, and is far slower."""
    rows, columns = A.indices()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q.index_select(0, rows) * k.index_select(0, columns)).sum(-1) / q.shape[-1] ** 0.5
        weights = geometric.softmax(scores, rows, num_nodes=len(q))
        messages = weights.unsqueeze(-1) * v.index_select(0, columns)
        return geometric.scatter(messages, rows, dim_size=len(q))

    return {"PyG, compiled": compiled(attend)}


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


def on_new_patterns(op: Callable[..., sl.CSR], A: sl.CSR, B: sl.CSR, calls: int) -> Any:
    unseen = [sl.CSR(A.crow, A.col, A.values, A.shape) for _ in range(calls)]
    return lambda: [op(unseen.pop(), B)]


def mkl_steps(work: str, A: sl.CSR, B: sl.CSR) -> dict[str, RemoteStep]:
    a, b = ((arrays_of(each), each.values.numpy()) for each in (A, B))
    return remote_steps(["MKL"], work, a=a, b=b)


def union_steps(a: Matrix, b: Matrix, op: str, new_for: int = 0) -> dict[str, Any]:
    """On patterns that are new in each of ``new_for`` rounds, or else on the same ones again."""
    A, B = sl.CSR.from_scipy(a), sl.CSR.from_scipy(b)
    ours, theirs = getattr(sl, op), {"add": a.__add__, "maximum": a.maximum, "mul": a.multiply}[op]
    return {
        "ours": on_new_patterns(ours, A, B, new_for + 2) if new_for else lambda: [ours(A, B)],
        "SciPy": lambda: [theirs(b)],
        **(mkl_steps("add", A, B) if op == "add" else {}),
    }


def mul_contenders(matrix: Matrix) -> Contenders:
    A, b = sl.CSR.from_scipy(matrix), torch.tensor(1.5)
    assert torch.equal((A * b).values, A.values * b)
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


def product_steps(a: Matrix, b: Matrix, new_for: int = 0) -> dict[str, Any]:
    """``new_for`` is as for the unions."""
    A, B = sl.CSR.from_scipy(a), sl.CSR.from_scipy(b)
    theirs = A.to_torch(), B.to_torch()
    return {
        "ours": on_new_patterns(sl.matmul, A, B, new_for + 2) if new_for else lambda: [A @ B],
        "torch.sparse": lambda: [torch.sparse.mm(*theirs)],
        "SciPy": lambda: [a @ b],
        **mkl_steps("product" if new_for else "product_again", A, B),
    }
