"""The sparse ops. Each takes an ``sl.CSR`` or a ``torch.sparse`` tensor, and returns that kind.

Dense operands are ``[B?, rows, heads?, dim]``, with ``B`` exactly when the matrix is batched.
"""

from __future__ import annotations

from typing import overload

from torch import Tensor

from sparseloom._csr import CSR, Reduce, Sparse, as_csr, combine, is_coo, of_the_kind_of
from sparseloom._library import ops
from sparseloom._pattern import Pattern


def _as_pattern(matrix: object, op: str) -> Pattern:
    return matrix if isinstance(matrix, Pattern) else as_csr(matrix, op).pattern


def _softmax(A: Sparse, dim: int, log: bool) -> Sparse:
    if isinstance(A, CSR) and dim == -1:  # The usual call, with the fewest arguments to convert.
        op = ops.sparse_matrix_log_softmax if log else ops.sparse_matrix_softmax
        return CSR._wrap(A._pattern, op.default(A._pattern._crow, A._values))
    if is_coo(A):
        return ops._coo_softmax(A, dim, log)
    a = as_csr(A, "log_softmax" if log else "softmax")
    return of_the_kind_of(
        A, CSR._wrap(a._pattern, ops._csr_softmax.default(*a._stored(), dim, log))
    )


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


def maximum(A: Sparse, B: CSR | Tensor) -> Sparse:
    """The larger of each pair on the union of the patterns; a missing entry counts as 0."""
    return combine("maximum", ops._coo_maximum, ops._csr_maximum, A, B)


def minimum(A: Sparse, B: CSR | Tensor) -> Sparse:
    """The smaller of each pair on the union of the patterns; a missing entry counts as 0."""
    return combine("minimum", ops._coo_minimum, ops._csr_minimum, A, B)


def prune(A: Sparse) -> Sparse:
    """Without the stored zeros. An entry with heads stays unless all of them are zero."""
    a = as_csr(A, "prune")
    pruned = CSR._from_parts(ops._csr_prune(*a._stored()), a.shape, a._pattern._may_repeat)
    return of_the_kind_of(A, pruned)


def sum(A: CSR | Tensor, dim: int) -> Tensor:
    """The dense sum over one dimension of ``A.shape``."""
    return ops._csr_sum(*as_csr(A, "sum")._stored(), dim)


@overload
def edge_scores(A: CSR | Pattern, u: Tensor, v: Tensor) -> CSR: ...
@overload
def edge_scores(A: Tensor, u: Tensor, v: Tensor) -> Tensor: ...
def edge_scores(A: CSR | Pattern | Tensor, u: Tensor, v: Tensor) -> CSR | Tensor:
    """``u[i] + v[j]`` at each entry ``(i, j)``, for ``u`` and ``v`` of ``[B?, rows, heads?]``."""
    pattern = _as_pattern(A, "edge_scores")
    return of_the_kind_of(A, CSR._wrap(pattern, ops._pattern_edge_scores(*pattern._stored(), u, v)))


@overload
def sampled_matmul(A: CSR | Pattern, Q: Tensor, K: Tensor) -> CSR: ...
@overload
def sampled_matmul(A: Tensor, Q: Tensor, K: Tensor) -> Tensor: ...
def sampled_matmul(A: CSR | Pattern | Tensor, Q: Tensor, K: Tensor) -> CSR | Tensor:
    """``Q[i] . K[j]`` at each entry ``(i, j)``, for each head."""
    pattern = _as_pattern(A, "sampled_matmul")
    return of_the_kind_of(
        A, CSR._wrap(pattern, ops._pattern_sampled_matmul(*pattern._stored(), Q, K))
    )


def _message_terms(
    pattern: Pattern,
    X: Tensor,
    targets: Tensor | None,
    edges: CSR | Tensor | None,
    projection: Tensor | None,
    negative_slope: float,
) -> tuple[object, ...]:
    if not isinstance(edges, CSR):
        return X, targets, edges, projection, negative_slope, False
    if edges.pattern is not pattern and edges.pattern != pattern:
        raise ValueError("edges must be a tensor, or a matrix with the pattern of A")
    return X, targets, edges.values, projection, negative_slope, True


def aggregate(
    A: CSR | Pattern | Tensor,
    X: Tensor,
    reduce: Reduce = "sum",
    *,
    targets: Tensor | None = None,
    edges: CSR | Tensor | None = None,
    projection: Tensor | None = None,
    negative_slope: float = 1.0,
) -> Tensor:
    """Reduces each row's messages, times the values of ``A``. An empty row gives 0.

    The message of entry ``e = (i, j)``, which is never stored, is
    ``leaky_relu(X[j] + targets[i] + projection @ edges[e])``.

    Args:
        edges: ``[nnz, edge_dim]``, or without a projection ``[nnz, heads?, dim]``, in the order
            of ``edge_index``; or a matrix with the pattern of ``A``, which has them as its values.
        projection: ``[heads?, dim, edge_dim]``.
    """
    matrix = A if isinstance(A, Pattern) else as_csr(A, "aggregate")
    pattern = _as_pattern(matrix, "aggregate")
    values = matrix.values if isinstance(matrix, CSR) else None
    terms = _message_terms(pattern, X, targets, edges, projection, negative_slope)
    return ops._pattern_aggregate(*pattern._stored(), pattern._edge_order, values, reduce, *terms)


def message_scores(
    A: CSR | Pattern,
    Y: Tensor,
    X: Tensor,
    *,
    targets: Tensor | None = None,
    edges: CSR | Tensor | None = None,
    projection: Tensor | None = None,
    negative_slope: float = 1.0,
) -> CSR:
    """``Y[i] . message`` at each entry ``(i, j)``, for the messages of :func:`aggregate`.

    A ``Y`` of ``[heads?, dim]`` serves every row.
    """
    pattern = _as_pattern(A, "message_scores")
    terms = _message_terms(pattern, X, targets, edges, projection, negative_slope)
    scores = ops._pattern_message_scores(*pattern._stored(), pattern._edge_order, Y, *terms)
    return of_the_kind_of(A, CSR._wrap(pattern, scores))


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
    return ops._csr_attention(*as_csr(A, "attention")._stored(), Q, K, V, scale, bias, dropout_p)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Torch's function of this name, on ``[batch, heads, length, dim]``, with a pattern as mask.

    One pattern serves the whole batch, and a batched one gives each example its own. A query that
    sees no key gives zeros.
    """
    if not isinstance(pattern, Pattern):
        raise TypeError(
            "scaled_dot_product_attention: pattern must be an sl.Pattern, but is "
            f"{type(pattern).__name__}; sl.Pattern.from_mask makes one from a mask"
        )
    if isinstance(scale, bool):
        raise TypeError(
            "scaled_dot_product_attention: scale must be a number; in place of is_causal, pass "
            "pattern & sl.Pattern.causal(length)"
        )
    return ops._pattern_scaled_dot_product_attention(
        *pattern._stored(), query, key, value, dropout_p, scale, enable_gqa
    )
