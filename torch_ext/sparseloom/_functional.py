"""The sparse ops. Each takes an ``sl.CSR`` or a ``torch.sparse`` tensor, and returns that kind.

Dense operands are ``[B?, rows, heads?, dim]``, with ``B`` exactly when the matrix is batched.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any, TypeGuard, TypeVar, overload

import torch
from torch import Tensor

from sparseloom._csr import CSR
from sparseloom._library import ops
from sparseloom._pattern import Pattern

Sparse = TypeVar("Sparse", CSR, Tensor)


def _is_coo(matrix: object) -> TypeGuard[Tensor]:
    return isinstance(matrix, Tensor) and matrix.layout == torch.sparse_coo


def _is_dense(operand: object) -> TypeGuard[Tensor]:
    return isinstance(operand, Tensor) and operand.layout == torch.strided


def _as_csr(matrix: object, op: str, name: str = "A") -> CSR:
    if isinstance(matrix, CSR):
        return matrix
    if isinstance(matrix, Tensor) and not _is_dense(matrix):
        return CSR.from_torch(matrix)
    found = "a dense tensor" if _is_dense(matrix) else type(matrix).__name__
    raise TypeError(f"{op}: {name} must be an sl.CSR or a torch.sparse tensor, but is {found}")


def _as_pattern(matrix: object, op: str) -> Pattern:
    return matrix if isinstance(matrix, Pattern) else _as_csr(matrix, op).pattern


def _as_factor(factor: Tensor | float) -> Tensor:
    if isinstance(factor, Tensor):
        return factor
    dtype = torch.int64 if isinstance(factor, Integral) else torch.float64
    return torch.scalar_tensor(factor, dtype=dtype, device="cpu")


def _like(given: object, result: CSR) -> Any:
    return result.to_torch(given.layout) if isinstance(given, Tensor) else result


def _softmax(A: Sparse, dim: int, log: bool) -> Sparse:
    if isinstance(A, CSR) and dim == -1:  # The usual call, with the fewest arguments to convert.
        op = ops.sparse_matrix_log_softmax if log else ops.sparse_matrix_softmax
        return CSR._wrap(A._pattern, op.default(A._pattern._crow, A._values))
    if _is_coo(A):
        return ops._coo_softmax(A, dim, log)
    a = _as_csr(A, "log_softmax" if log else "softmax")
    return _like(A, CSR._wrap(a._pattern, ops._csr_softmax.default(*a._stored(), dim, log)))


def _combine(
    op: str, on_coo: Any, on_csr: Any, A: Sparse, B: CSR | Tensor, *rest: Tensor
) -> Sparse:
    if _is_coo(A) and _is_coo(B):
        return on_coo(A, B, *rest)
    a, b = _as_csr(A, op), _as_csr(B, op, "B")
    return _like(A, CSR._from_parts(on_csr(*a._stored(), *b._stored(), *rest), a.shape))


def softmax(A: Sparse, dim: int = -1) -> Sparse:
    """The softmax of the stored entries along ``dim``; a missing entry counts as minus infinity."""
    return _softmax(A, dim, False)


def log_softmax(A: Sparse, dim: int = -1) -> Sparse:
    """The logarithm of :func:`softmax`, at the stored entries."""
    return _softmax(A, dim, True)


def segment_softmax(
    src: Tensor,
    index: Tensor | None = None,
    ptr: Tensor | None = None,
    num_nodes: int | None = None,
    dim: int = 0,
) -> Tensor:
    """A drop-in for ``torch_geometric.utils.softmax``. ``index`` need not be sorted."""
    return ops.segment_softmax(src, index, ptr, num_nodes, dim)


def mul(A: Sparse, b: CSR | Tensor | float) -> Sparse:
    """``A * b``. A dense ``b`` broadcasts to ``A.shape``, then over heads, and keeps A's pattern.

    With a sparse ``b`` the result has the entries that both have.
    """
    factor = b if isinstance(b, CSR) else _as_factor(b)
    if not _is_dense(factor):
        return _combine("mul", ops._coo_mul, ops._csr_mul_csr, A, factor)
    if _is_coo(A):
        return ops._coo_mul(A, factor)
    a = _as_csr(A, "mul")
    return _like(A, CSR._wrap(a._pattern, ops._csr_mul.default(*a._stored(), factor)))


def add(
    A: Sparse, B: CSR | Tensor, alpha: Tensor | float = 1.0, beta: Tensor | float = 1.0
) -> Sparse:
    """``alpha * A + beta * B`` on the union of the patterns."""
    return _combine("add", ops._coo_add, ops._csr_add, A, B, _as_factor(alpha), _as_factor(beta))


def maximum(A: Sparse, B: CSR | Tensor) -> Sparse:
    """The larger of each pair on the union of the patterns; a missing entry counts as 0."""
    return _combine("maximum", ops._coo_maximum, ops._csr_maximum, A, B)


def minimum(A: Sparse, B: CSR | Tensor) -> Sparse:
    """The smaller of each pair on the union of the patterns; a missing entry counts as 0."""
    return _combine("minimum", ops._coo_minimum, ops._csr_minimum, A, B)


def sum(A: CSR | Tensor, dim: int) -> Tensor:
    """The dense sum over one dimension of ``A.shape``."""
    return ops._csr_sum(*_as_csr(A, "sum")._stored(), dim)


def matmul(A: CSR | Tensor, X: Tensor) -> Tensor:
    """The dense product ``A @ X``, for each head."""
    return ops._csr_matmul(*_as_csr(A, "matmul")._stored(), X)


@overload
def edge_scores(A: CSR | Pattern, u: Tensor, v: Tensor) -> CSR: ...
@overload
def edge_scores(A: Tensor, u: Tensor, v: Tensor) -> Tensor: ...
def edge_scores(A: CSR | Pattern | Tensor, u: Tensor, v: Tensor) -> CSR | Tensor:
    """``u[i] + v[j]`` at each entry ``(i, j)``, for ``u`` and ``v`` of ``[B?, rows, heads?]``."""
    pattern = _as_pattern(A, "edge_scores")
    return _like(A, CSR._wrap(pattern, ops._pattern_edge_scores(*pattern._stored(), u, v)))


@overload
def sampled_matmul(A: CSR | Pattern, Q: Tensor, K: Tensor) -> CSR: ...
@overload
def sampled_matmul(A: Tensor, Q: Tensor, K: Tensor) -> Tensor: ...
def sampled_matmul(A: CSR | Pattern | Tensor, Q: Tensor, K: Tensor) -> CSR | Tensor:
    """``Q[i] . K[j]`` at each entry ``(i, j)``, for each head."""
    pattern = _as_pattern(A, "sampled_matmul")
    return _like(A, CSR._wrap(pattern, ops._pattern_sampled_matmul(*pattern._stored(), Q, K)))


def attention(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    A: CSR | Pattern | Tensor,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Attention in which query ``i`` sees key ``j`` only where ``A`` has an entry ``(i, j)``.

    It is fused, and stores nothing of size ``nnz x dim``. A query that sees no key gives zeros.

    Args:
        A: only its pattern is used. A value that masks its entry (0, or -100 and below) is refused.
        scale: multiplies the scores; ``dim ** -0.5`` by default.
        bias: ``[nnz, heads?]``, added to the scaled scores.
        dropout_p: the probability of dropping each attention weight.
    """
    if isinstance(A, Pattern):
        return ops._pattern_attention(*A._stored(), Q, K, V, scale, bias, dropout_p)
    return ops._csr_attention(*_as_csr(A, "attention")._stored(), Q, K, V, scale, bias, dropout_p)
