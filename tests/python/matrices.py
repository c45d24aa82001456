"""Random sparse matrices, and a table of every op beside its definition in dense torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

import sparseloom as sl

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
# Second derivatives use index_add, whose order of additions varies on a GPU.
ATOMIC_NOISE = 1e-10


def from_mask(mask, heads=(), dtype=torch.float64, index=torch.int64):
    """Random values at a mask's entries. Does not use the conversions that are under test."""
    flat = mask.flatten(0, -2)
    crow = torch.nn.functional.pad(flat.sum(1).cumsum(0), (1, 0))
    col = flat.nonzero()[:, 1]
    values = random_values((len(col), *heads), dtype, mask.device)
    return sl.CSR(crow.to(index), col.to(index), values, mask.shape)


def random_values(shape, dtype, device):
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=torch.float64, device=device).to(dtype)
    return torch.randint(-5 if dtype.is_signed else 0, 6, shape, device=device).to(dtype)


def random_matrix(shape, device, density=0.4, **options):
    return from_mask(torch.rand(shape, device=device) < density, **options)


def with_row_lengths(lengths, device, **options):
    lengths = torch.tensor(lengths, device=device)
    ranks = torch.rand(len(lengths), int(lengths.max()) + 3, device=device).argsort(1)
    return from_mask(ranks < lengths[:, None], **options)


def mask_of(matrix):
    mask = torch.zeros(matrix.shape, dtype=torch.bool, device=matrix.device)
    mask[tuple(matrix.indices())] = True
    return mask


def over_heads(tensor, like):
    return tensor.reshape(*tensor.shape, *[1] * (like.dim() - tensor.dim()))


def densify(mask, values):
    zeros = values.new_zeros((*mask.shape, *values.shape[1:]))
    return zeros.index_put(mask.nonzero(as_tuple=True), values)


def dense_softmax(mask, logits, dim, log=False):
    stored = over_heads(mask, logits)
    any_stored = stored.any(dim, keepdim=True)
    masked = logits.masked_fill(~stored & any_stored, -math.inf)
    return (masked.log_softmax(dim) if log else masked.softmax(dim)).masked_fill(~stored, 0)


def dense_dots(mask, q, k):
    rows = mask.dim() - 2
    return (q.unsqueeze(rows + 1) * k.unsqueeze(rows)).sum(-1)


def dense_matmul(mask, a, x):
    return (a.unsqueeze(-1) * x.unsqueeze(mask.dim() - 2)).sum(mask.dim() - 1)


def dense_reduce(mask, terms, reduce):
    """Over the stored columns of `[B?, rows, columns, ...]`."""
    columns, stored = mask.dim() - 1, over_heads(mask, terms)
    if reduce in ("sum", "mean"):
        count = stored.sum(columns).clamp_min(1) if reduce == "mean" else 1
        return terms.masked_fill(~stored, 0).sum(columns) / count
    sign = 1 if reduce == "max" else -1
    padded = torch.nn.functional.pad(
        (sign * terms).masked_fill(~stored, -math.inf).movedim(columns, -1), (0, 1), value=-math.inf
    )
    return sign * padded.amax(-1).masked_fill(~stored.any(columns), 0)


def dense_messages(mask, x, targets, edges, slope):
    rows = mask.dim() - 2
    z = x.unsqueeze(rows) + targets.unsqueeze(rows + 1) + densify(mask, edges)
    return torch.where(z > 0, z, slope * z)


def projected(edges, projection):
    return torch.einsum("ed,...d->e...", edges, projection)


def dense_attention(mask, q, k, v, bias=None, scale=None):
    scores = dense_dots(mask, q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + densify(mask, bias)
    return dense_matmul(mask, dense_softmax(mask, scores, mask.dim() - 1), v)


@dataclass
class Operation:
    """``ours(A, B, *inputs)`` and ``dense(a_mask, b_mask, *inputs)`` give the same tensor."""

    inputs: str  # names from Problem.input_shapes
    ours: Callable
    dense: Callable
    takes_integers: bool = False


def _softmax(function, dim, log):
    return Operation(
        "a",
        lambda A, B, a: function(A.with_values(a), dim).values,
        lambda m, n, a: dense_softmax(m, densify(m, a), m.dim() + dim, log)[m],
    )


def _mul(factor):
    return Operation(
        f"a {factor}",
        lambda A, B, a, b: sl.mul(A.with_values(a), b).values,
        lambda m, n, a, b: a * over_heads(b.expand(m.shape)[m], a),
        takes_integers=True,
    )


def _pairwise(function, dense, combine_masks=torch.logical_or):
    return Operation(
        "a b",
        lambda A, B, a, b: function(A.with_values(a), B.with_values(b)).values,
        lambda m, n, a, b: dense(densify(m, a), densify(n, b))[combine_masks(m, n)],
        takes_integers=True,
    )


def _sum(dim):
    return Operation(
        "a",
        lambda A, B, a: sl.sum(A.with_values(a), dim),
        lambda m, n, a: densify(m, a).sum(dim % m.dim()),
        takes_integers=True,
    )


def _reduced_matmul(reduce):
    return Operation(
        "a k",
        lambda A, B, a, x: sl.matmul(A.with_values(a), x, reduce),
        lambda m, n, a, x: dense_reduce(
            m, densify(m, a).unsqueeze(-1) * x.unsqueeze(m.dim() - 2), reduce
        ),
    )


def _sparse_product(m, n, a, b):
    rows = m.dim() - 2
    left, right = densify(m, a).unsqueeze(rows + 1), densify(n, b).unsqueeze(rows)
    return (left * right).sum(rows + 2)[(m.unsqueeze(-2) & n.unsqueeze(-3)).any(-1)]


def _column_of_each_entry(A):
    indices = A.indices()
    return indices[-1] + (indices[0] * A.shape[-1] if len(A.shape) == 3 else 0)


OPERATIONS = {
    "softmax": _softmax(sl.softmax, -1, log=False),
    "softmax over columns": _softmax(sl.softmax, -2, log=False),
    "log_softmax": _softmax(sl.log_softmax, -1, log=True),
    "segment_softmax": Operation(
        "a",
        lambda A, B, a: sl.segment_softmax(a, _column_of_each_entry(A)),
        lambda m, n, a: dense_softmax(m, densify(m, a), m.dim() - 2)[m],
    ),
    "mul by a number": _mul("per_matrix"),
    "mul by a row vector": _mul("per_column"),
    "mul by a column vector": _mul("per_row"),
    "mul by a dense matrix": _mul("matrix"),
    "mul by a sparse matrix": _pairwise(sl.mul, torch.mul, torch.logical_and),
    "add": Operation(
        "a b number number",
        lambda A, B, a, b, s, t: sl.add(A.with_values(a), B.with_values(b), s, t).values,
        lambda m, n, a, b, s, t: (s * densify(m, a) + t * densify(n, b))[m | n],
        takes_integers=True,
    ),
    "maximum": _pairwise(sl.maximum, torch.maximum),
    "minimum": _pairwise(sl.minimum, torch.minimum),
    "sum over rows": _sum(-1),
    "sum over dim 0": _sum(0),
    "transpose": Operation(
        "a",
        lambda A, B, a: A.with_values(a).transpose().values,
        lambda m, n, a: densify(m, a).transpose(m.dim() - 2, m.dim() - 1)[m.mT],
        takes_integers=True,
    ),
    "matmul": Operation(
        "a k",
        lambda A, B, a, x: sl.matmul(A.with_values(a), x),
        lambda m, n, a, x: dense_matmul(m, densify(m, a), x),
    ),
    "matmul with a mean": _reduced_matmul("mean"),
    "matmul with a maximum": _reduced_matmul("max"),
    "matmul with a minimum": _reduced_matmul("min"),
    "matmul by a sparse matrix": Operation(
        "a b", lambda A, B, a, b: (A.with_values(a) @ B.with_values(b).T).values, _sparse_product
    ),
    "aggregate": Operation(
        "a k q messages",
        lambda A, B, a, x, t, e: sl.aggregate(
            A.with_values(a), x, targets=t, edges=A.with_values(e), negative_slope=0.25
        ),
        lambda m, n, a, x, t, e: dense_reduce(
            m, densify(m, a).unsqueeze(-1) * dense_messages(m, x, t, e, 0.25), "sum"
        ),
    ),
    "message_scores": Operation(
        "q k q edges projection",
        lambda A, B, y, x, t, e, p: (
            sl.message_scores(
                A, y, x, targets=t, edges=A.with_values(e), projection=p, negative_slope=0.25
            ).values
        ),
        lambda m, n, y, x, t, e, p: (
            y.unsqueeze(m.dim() - 1) * dense_messages(m, x, t, projected(e, p), 0.25)
        ).sum(-1)[m],
    ),
    "edge_scores": Operation(
        "u v",
        lambda A, B, u, v: sl.edge_scores(A, u, v).values,
        lambda m, n, u, v: (u.unsqueeze(m.dim() - 1) + v.unsqueeze(m.dim() - 2))[m],
        takes_integers=True,
    ),
    "sampled_matmul": Operation(
        "q k",
        lambda A, B, q, k: sl.sampled_matmul(A, q, k).values,
        lambda m, n, q, k: dense_dots(m, q, k)[m],
    ),
    "attention": Operation(
        "q k value a",
        lambda A, B, q, k, v, bias: sl.attention(q, k, v, A, bias=bias),
        lambda m, n, q, k, v, bias: dense_attention(m, q, k, v, bias),
    ),
}


class Problem:
    """An op with random inputs on two patterns."""

    def __init__(self, name, A, B, heads=(), dim=3, dtype=torch.float64):
        self.operation = OPERATIONS[name]
        self.A, self.B = A, B
        shapes = self.input_shapes(heads, dim)
        self.inputs = tuple(
            random_values(shapes[input], dtype, A.device).requires_grad_(dtype.is_floating_point)
            for input in self.operation.inputs.split()
        )

    @classmethod
    def small(cls, name, device, shape=(4, 5), **options):
        return cls(name, random_matrix(shape, device), random_matrix(shape, device), **options)

    def input_shapes(self, heads, dim):
        *batch, rows, columns = self.A.shape
        return {
            "a": (self.A.nnz, *heads),
            "b": (self.B.nnz, *heads),
            "number": (),
            "per_matrix": (*batch, 1, 1) if batch else (),
            "per_row": (*batch, rows, 1),
            "per_column": (columns,),
            "matrix": (rows, columns),
            "u": (*batch, rows, *heads),
            "v": (*batch, columns, *heads),
            "q": (*batch, rows, *heads, dim),
            "k": (*batch, columns, *heads, dim),
            "messages": (self.A.nnz, *heads, dim),
            "edges": (self.A.nnz, 2),
            "projection": (*heads, dim, 2),
            "value": (*batch, columns, *heads, dim + 1),
        }

    def ours(self, *inputs):
        return self.operation.ours(self.A, self.B, *inputs)

    def dense(self, *inputs):
        return self.operation.dense(mask_of(self.A), mask_of(self.B), *inputs)

    def assert_matches_dense(self, function=None, tolerance=None):
        """Compares the result and every gradient with dense float64."""
        dtype = self.inputs[0].dtype
        result = (function or self.ours)(*self.inputs)
        if not dtype.is_floating_point:
            torch.testing.assert_close(result, self.dense(*self.inputs))
            return
        wide = [tensor.detach().double().requires_grad_() for tensor in self.inputs]
        expected = self.dense(*wide)
        upstream = random_values(result.shape, result.dtype, result.device)
        found = [result, *torch.autograd.grad(result, self.inputs, upstream)]
        wanted = [expected, *torch.autograd.grad(expected, wide, upstream.double())]
        tolerance = tolerance or (100 if dtype.itemsize > 2 else 4) * torch.finfo(dtype).eps
        for ours, reference in zip(found, wanted, strict=True):
            scale = max(1, reference.abs().max().item()) if reference.numel() else 1
            torch.testing.assert_close(ours.double(), reference, rtol=0, atol=tolerance * scale)
