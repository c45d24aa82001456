"""A sparse matrix, which is a pattern and its values, and the ops behind its operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, TypeGuard, TypeVar, overload

import torch
from torch import Tensor

from sparseloom._library import ops
from sparseloom._pattern import Pattern, Shape
from sparseloom._torch_private import keep_the_order_of_matmul

if TYPE_CHECKING:
    import scipy.sparse

Parts = tuple[Tensor, Tensor, Tensor]  # crow, col and values, as an op returns them
Reduce = Literal["sum", "mean", "max", "min"]


class CSR:
    """A sparse matrix ``(M, N)``, or a batch ``(B, M, N)`` whose matrices may differ in nnz.

    Args:
        crow: ``B * M + 1`` offsets, int32 or int64.
        col: the column of each entry, increasing within a row.
        values: ``[nnz]``, or ``[nnz, *heads]`` for several heads on one pattern.
        shape: ``(M, N)`` or ``(B, M, N)``.
    """

    _pattern: Pattern
    _values: Tensor

    def __init__(self, crow: Tensor, col: Tensor, values: Tensor, shape: Sequence[int]) -> None:
        self._pattern = Pattern(crow, col, shape)
        self._values = _checked(self._pattern, values)

    @staticmethod
    def _wrap(pattern: Pattern, values: Tensor) -> CSR:
        """Joins what an op has already checked."""
        matrix = object.__new__(CSR)
        matrix._pattern, matrix._values = pattern, values
        return matrix

    @staticmethod
    def _from_parts(parts: Parts, shape: Sequence[int], may_repeat: bool = False) -> CSR:
        crow, col, values = parts
        return CSR._wrap(Pattern._from_stored(crow, col, shape, None, may_repeat)._intern(), values)

    def _stored(self) -> tuple[Tensor, Tensor, Shape, Tensor]:
        """The form in which ops take a matrix."""
        crow, col, shape = self._pattern._stored()
        return crow, col, shape, self._values

    @staticmethod
    def from_pattern(pattern: Pattern, values: Tensor) -> CSR:
        return CSR._wrap(pattern, _checked(pattern, values))

    @staticmethod
    def from_coo(indices: Tensor, values: Tensor, shape: Sequence[int]) -> CSR:
        """From ``[rank, nnz]`` coordinates in any order. Duplicates are summed."""
        return CSR._from_parts(ops._csr_from_coo(indices, values, shape), shape)

    @staticmethod
    def from_edge_index(
        edge_index: Tensor,
        num_nodes: int | tuple[int, int],
        weights: Tensor | None = None,
        duplicates: Literal["keep", "sum"] = "keep",
    ) -> CSR:
        """From ``[2, edges]`` sources and targets. A row is a target.

        Args:
            num_nodes: for a bipartite graph, ``(sources, targets)``.
            duplicates: whether an edge that repeats stays an entry of its own.
        """
        sources, targets = num_nodes if isinstance(num_nodes, (tuple, list)) else [num_nodes] * 2
        sources, targets = (int(n) if isinstance(n, Tensor) else n for n in (sources, targets))
        crow, col, values, order = ops._csr_from_edge_index(
            edge_index, sources, targets, weights, duplicates
        )
        pattern = Pattern._from_stored(crow, col, (targets, sources), order, order is not None)
        return CSR._wrap(pattern._intern(), values)

    @staticmethod
    def from_dense(tensor: Tensor) -> CSR:
        """The nonzero elements of an ``(M, N)`` or ``(B, M, N)`` tensor. True counts as 1."""
        return CSR._from_parts(ops._csr_from_dense(tensor), tensor.shape)

    @staticmethod
    def from_torch(tensor: Tensor) -> CSR:
        """From a ``torch.sparse_coo`` or ``sparse_csr`` tensor, whose dense dims become heads."""
        parts = ops._csr_from_torch(tensor)
        return CSR._from_parts(parts, tensor.shape[: tensor.dim() - tensor.dense_dim()])

    @staticmethod
    def from_scipy(matrix: scipy.sparse.spmatrix | scipy.sparse.sparray) -> CSR:
        """From a SciPy matrix or array of any format, which is left as it is."""
        coo = matrix.tocoo()
        indices = torch.stack([torch.tensor(axis) for axis in coo.coords])
        return CSR.from_coo(indices, torch.tensor(coo.data), coo.shape)

    @staticmethod
    def stack(matrices: Sequence[CSR]) -> CSR:
        """The batch ``(B, M, N)`` of matrices that are each ``(M, N)``."""
        shapes = {matrix.shape for matrix in matrices}
        if len(shapes) != 1 or len(matrices[0].shape) != 2:
            raise ValueError(f"stack: matrices must have one shape (M, N), but have {shapes}")
        indices = [
            torch.nn.functional.pad(matrix.indices(), (0, 0, 1, 0), value=position)
            for position, matrix in enumerate(matrices)
        ]
        values = torch.cat([matrix.values for matrix in matrices])
        shape = len(matrices), *matrices[0].shape
        pattern = Pattern._from_coordinates(torch.cat(indices, 1), shape, are_edges=False)
        pattern._may_repeat &= any(matrix._pattern._may_repeat for matrix in matrices)
        return CSR.from_pattern(pattern, values)

    @staticmethod
    def eye(
        n: int, *, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> CSR:
        return CSR._from_parts(ops._csr_eye(torch.empty(0, dtype=dtype, device=device), n), (n, n))

    @property
    def pattern(self) -> Pattern:
        return self._pattern

    @property
    def values(self) -> Tensor:
        return self._values

    @property
    def edge_values(self) -> Tensor:
        """The values in the order of the ``edge_index`` that the pattern was made from."""
        return ops._csr_edge_values(*self._stored(), self._pattern._edge_order)

    @property
    def T(self) -> CSR:
        return self.transpose()

    @property
    def crow(self) -> Tensor:
        """A copy of the row offsets."""
        return self._pattern.crow

    @property
    def col(self) -> Tensor:
        """A copy of the columns."""
        return self._pattern.col

    @property
    def shape(self) -> Shape:
        return self._pattern.shape

    @property
    def nnz(self) -> int:
        return self._pattern.nnz

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    def indices(self) -> Tensor:
        """The int64 coordinates of the entries, ``[rank, nnz]``."""
        return self._pattern.indices()

    def with_values(self, values: Tensor) -> CSR:
        """A matrix that shares this one's pattern, and all that the pattern has derived."""
        return CSR.from_pattern(self._pattern, values)

    def with_edge_values(self, values: Tensor) -> CSR:
        """:meth:`with_values` for values in the order of ``edge_index``."""
        pattern = self._pattern
        entries = ops._pattern_from_edge_values(*pattern._stored(), values, pattern._edge_order)
        return CSR._wrap(pattern, entries)

    def map(self, function: Callable[[Tensor], Tensor]) -> CSR:
        """Applies an element-wise function to the stored values alone."""
        return self.with_values(function(self._values))

    def transpose(self) -> CSR:
        """Swaps the last two dimensions."""
        *batch, rows, columns = self.shape
        crow, col, values = ops._csr_transpose(*self._stored())
        order = self._pattern._edge_order
        if order is not None:
            order = ops._csr_transpose(*self._pattern._stored(), order)[2]
        shape = *batch, columns, rows
        pattern = Pattern._from_stored(crow, col, shape, order, self._pattern._may_repeat)
        return CSR._wrap(pattern._intern(), values)

    def coalesce(self) -> CSR:
        """With one entry for each place, which is the sum of those that it had."""
        if not self._pattern._may_repeat:
            return self
        return CSR._from_parts(ops._csr_coalesce(*self._stored()), self.shape)

    def to(self, *args: Any, **kwargs: Any) -> CSR:
        """Takes the arguments of ``Tensor.to``. A dtype applies to the values alone."""
        values = self._values.to(*args, **kwargs)
        return CSR.from_pattern(self._pattern.to(values.device), values)

    def detach(self) -> CSR:
        return CSR._wrap(self._pattern, self._values.detach())

    def to_dense(self) -> Tensor:
        """``[*shape, *heads]``."""
        return ops._csr_to_dense(*self.coalesce()._stored())

    def to_torch(self, layout: torch.layout | None = None) -> Tensor:
        """By default ``torch.sparse_csr`` for one matrix, and ``torch.sparse_coo`` for a batch."""
        return ops._csr_to_torch(*self.coalesce()._stored(), layout)

    def to_scipy(self) -> scipy.sparse.csr_array:
        """A copy of one matrix without heads. SciPy has no 16-bit floats, so those are widened."""
        import scipy.sparse

        if len(self.shape) != 2 or self._values.dim() != 1:
            raise ValueError(f"to_scipy: SciPy's CSR holds no batch or heads, but this is {self!r}")
        wide = self.to(torch.float32) if self.dtype in (torch.half, torch.bfloat16) else self
        crow, col, _, values = wide.coalesce()._stored()
        arrays = tuple(part.numpy(force=True) for part in (values, col, crow))
        return scipy.sparse.csr_array(arrays, shape=self.shape, copy=True)

    def __add__(self, other: CSR) -> CSR:
        return add(self, other)

    def __sub__(self, other: CSR) -> CSR:
        return add(self, other, beta=-1)

    def __mul__(self, other: CSR | Tensor | float) -> CSR:
        return mul(self, other)

    __rmul__ = __mul__

    def __neg__(self) -> CSR:
        return mul(self, -1)

    def __truediv__(self, other: Tensor | float) -> CSR:
        if not isinstance(other, Tensor):
            return self.with_values(self._values / other)
        return CSR._wrap(self._pattern, ops._csr_div(*self._stored(), other))

    def __pow__(self, exponent: Tensor | float) -> CSR:
        """Of the stored values alone."""
        if isinstance(exponent, Tensor) and exponent.dim() > 0:
            raise ValueError(f"pow: the exponent must be one number, but is {exponent.shape}")
        return self.with_values(self._values**exponent)

    @overload
    def __matmul__(self, other: CSR) -> CSR: ...
    @overload
    def __matmul__(self, other: Tensor) -> Tensor: ...
    def __matmul__(self, other: CSR | Tensor) -> CSR | Tensor:
        return matmul(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return matmul(other, self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """``torch.compile`` takes an operator between a matrix and a tensor for the tensor's."""
        name = func.__name__
        if len(args) != 2 or kwargs:
            return NotImplemented
        left, right = args
        if name in ("mul", "imul", "__rmul__"):
            return left.__mul__(right) if isinstance(left, CSR) else right.__rmul__(left)
        if name in ("matmul", "imatmul"):
            if torch.compiler.is_dynamo_compiling():
                keep_the_order_of_matmul()
            return matmul(left, right)
        if name in ("__rmatmul__", "__rtruediv__", "__rdiv__", "__rpow__"):
            left, right = right, left
        if not isinstance(left, CSR):
            return NotImplemented
        if name == "__rmatmul__":
            return left.__matmul__(right)
        if name in ("div", "truediv", "itruediv", "__rtruediv__", "__rdiv__"):
            return left.__truediv__(right)
        return left.__pow__(right) if name in ("pow", "ipow", "__rpow__") else NotImplemented

    def __reduce__(self) -> tuple[Callable[..., CSR], tuple[Pattern, Tensor]]:
        return _unpickle_csr, (self._pattern, self._values)

    def __repr__(self) -> str:
        heads = f", heads={tuple(self._values.shape[1:])}" if self._values.dim() > 1 else ""
        tensors = {"crow": self._pattern._crow, "col": self._pattern._col, "values": self._values}
        lines = [f"shape={self.shape}, nnz={self.nnz}{heads}"]
        lines += [
            f"{name}={tensor!r}".replace("\n", "\n" + " " * (len(name) + 5))
            for name, tensor in tensors.items()
        ]
        return "CSR(" + ",\n    ".join(lines) + ")"


Sparse = TypeVar("Sparse", CSR, Tensor)


def is_coo(matrix: object) -> TypeGuard[Tensor]:
    return isinstance(matrix, Tensor) and matrix.layout == torch.sparse_coo


def _is_dense(operand: object) -> TypeGuard[Tensor]:
    return isinstance(operand, Tensor) and operand.layout == torch.strided


def as_csr(matrix: object, op: str, name: str = "A") -> CSR:
    if isinstance(matrix, CSR):
        return matrix
    if isinstance(matrix, Tensor) and not _is_dense(matrix):
        return CSR.from_torch(matrix)
    found = "a dense tensor" if _is_dense(matrix) else type(matrix).__name__
    raise TypeError(f"{op}: {name} must be an sl.CSR or a torch.sparse tensor, but is {found}")


def _as_factor(factor: Tensor | float) -> Tensor:
    if isinstance(factor, Tensor):
        return factor
    dtype = torch.int64 if isinstance(factor, Integral) else torch.float64
    return torch.scalar_tensor(factor, dtype=dtype, device="cpu")


def of_the_kind_of(given: object, result: CSR) -> Any:
    return result.to_torch(given.layout) if isinstance(given, Tensor) else result


def combine(op: str, on_coo: Any, on_csr: Any, A: Sparse, B: CSR | Tensor, *rest: Tensor) -> Sparse:
    if is_coo(A) and is_coo(B):
        return on_coo(A, B, *rest)
    a, b = as_csr(A, op).coalesce(), as_csr(B, op, "B").coalesce()
    return of_the_kind_of(A, CSR._from_parts(on_csr(*a._stored(), *b._stored(), *rest), a.shape))


def mul(A: Sparse, b: CSR | Tensor | float) -> Sparse:
    """``A * b``. A dense ``b`` broadcasts to ``A.shape``, then over heads, and keeps A's pattern.

    With a sparse ``b`` the result has the entries that both have.
    """
    factor = b if isinstance(b, CSR) else _as_factor(b)
    if not _is_dense(factor):
        return combine("mul", ops._coo_mul, ops._csr_mul_csr, A, factor)
    if is_coo(A):
        return ops._coo_mul(A, factor)
    a = as_csr(A, "mul")
    return of_the_kind_of(A, CSR._wrap(a._pattern, ops._csr_mul.default(*a._stored(), factor)))


def add(
    A: Sparse, B: CSR | Tensor, alpha: Tensor | float = 1.0, beta: Tensor | float = 1.0
) -> Sparse:
    """``alpha * A + beta * B`` on the union of the patterns."""
    return combine("add", ops._coo_add, ops._csr_add, A, B, _as_factor(alpha), _as_factor(beta))


@overload
def matmul(A: CSR, X: CSR, reduce: Literal["sum"] = "sum") -> CSR: ...
@overload
def matmul(A: CSR | Tensor, X: Tensor, reduce: Reduce = "sum") -> Tensor: ...
@overload
def matmul(A: Tensor, X: CSR, reduce: Literal["sum"] = "sum") -> Tensor: ...
def matmul(A: CSR | Tensor, X: CSR | Tensor, reduce: Reduce = "sum") -> CSR | Tensor:
    """``A @ X`` for each head. It is sparse if both are, and otherwise dense.

    For a sparse ``A`` and a dense ``X``, ``reduce`` may take the mean, maximum or minimum of a
    row's terms in place of their sum. An empty row gives 0.
    """
    if _is_dense(X):
        return ops._csr_matmul(*as_csr(A, "matmul")._stored(), X, reduce)
    b = as_csr(X, "matmul", "X")
    if reduce != "sum":
        raise ValueError(f"matmul: with a sparse X, reduce must be 'sum', but is {reduce!r}")
    if _is_dense(A):
        return ops._csr_rmatmul(*b._stored(), A)
    a = as_csr(A, "matmul")
    shape = *a.shape[:-1], b.shape[-1]
    return of_the_kind_of(
        A, CSR._from_parts(ops._csr_matmul_csr(*a._stored(), *b._stored()), shape)
    )


def _checked(pattern: Pattern, values: Tensor) -> Tensor:
    ops._csr_checked_values.default(*pattern._stored(), values)
    return values


def _unpickle_csr(pattern: Pattern, values: Tensor) -> CSR:
    return CSR.from_pattern(pattern, values)


torch.serialization.add_safe_globals([_unpickle_csr])
