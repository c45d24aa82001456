"""The indices of a sparse matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sparseloom._library import ops

Shape = tuple[int, ...]

PICKLE_VERSION = 1

_interned: WeakValueDictionary[tuple[int, int], Pattern] = WeakValueDictionary()


class Pattern:
    """Where a sparse matrix, or a batch of them, has entries.

    A pattern is immutable. It copies and checks its indices once, and keeps its transpose and the
    plans of its latest unions, so reuse one across steps with ``CSR.with_values``.

    Args:
        crow: ``B * M + 1`` offsets, int32 or int64.
        col: the column of each entry, increasing within a row.
        shape: ``(M, N)`` or ``(B, M, N)``.
    """

    _crow: Tensor
    _col: Tensor
    _shape: Shape

    def __init__(self, crow: Tensor, col: Tensor, shape: Sequence[int]) -> None:
        self._shape = tuple(shape)
        self._crow, self._col = ops._pattern_new(crow, col, self._shape)
        self._intern()

    @staticmethod
    def _from_stored(crow: Tensor, col: Tensor, shape: Sequence[int]) -> Pattern:
        """Wraps the indices that an op returned, which no user holds."""
        pattern = object.__new__(Pattern)
        pattern._crow, pattern._col, pattern._shape = crow, col, tuple(shape)
        return pattern

    def _intern(self) -> Pattern:
        """The one object for these indices, so that shared patterns are identical in Python too."""
        if torch.compiler.is_compiling():
            return self
        return _interned.setdefault((id(self._crow), id(self._col)), self)

    def _stored(self) -> tuple[Tensor, Tensor, Shape]:
        """The form in which ops take a pattern."""
        return self._crow, self._col, self._shape

    @property
    def crow(self) -> Tensor:
        """A copy of the row offsets."""
        return self._crow.clone()

    @property
    def col(self) -> Tensor:
        """A copy of the columns."""
        return self._col.clone()

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def nnz(self) -> int:
        return self._col.shape[0]

    @property
    def device(self) -> torch.device:
        return self._col.device

    def indices(self) -> Tensor:
        """The int64 coordinates of the entries, ``[rank, nnz]``."""
        return ops._pattern_indices(*self._stored())

    def to(self, device: torch.device | str) -> Pattern:
        crow = self._crow.to(device)
        return self if crow is self._crow else Pattern(crow, self._col.to(device), self._shape)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pattern):
            return NotImplemented
        return self is other or (
            (self._shape, self.device) == (other._shape, other.device)
            and torch.equal(self._crow, other._crow)
            and torch.equal(self._col, other._col)
        )

    def __hash__(self) -> int:
        return hash((self._shape, self.nnz))

    def __deepcopy__(self, memo: dict[int, Any]) -> Pattern:
        return self

    def __reduce__(self) -> tuple[Callable[..., Pattern], tuple[Any, ...]]:
        return _unpickle_pattern, (PICKLE_VERSION, self.crow, self.col, self._shape)

    def __repr__(self) -> str:
        return f"Pattern(shape={self._shape}, nnz={self.nnz}, device='{self.device}')"


def _unpickle_pattern(version: int, crow: Tensor, col: Tensor, shape: Shape) -> Pattern:
    if version != PICKLE_VERSION:
        raise ValueError(
            f"this pattern has format version {version}; upgrade sparseloom to read it"
        )
    return Pattern(crow, col, shape)


torch.serialization.add_safe_globals([_unpickle_pattern])
