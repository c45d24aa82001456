"""The indices of a sparse matrix."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from sparseloom._library import ops
from sparseloom._torch_private import is_transforming

Shape = tuple[int, ...]
Device = torch.device | str | None

_interned: WeakValueDictionary[tuple[int, int], Pattern] = WeakValueDictionary()


def is_traced() -> bool:
    """Whether ops now give stand-ins for tensors, which must not be kept."""
    return torch.compiler.is_compiling() or is_transforming()


class Pattern:
    """Where a sparse matrix, or a batch of them, has entries.

    A pattern is immutable. It copies and checks its indices once, and keeps its transpose and the
    plans of its latest unions and products, so reuse one across steps with ``CSR.with_values``.

    Args:
        crow: ``B * M + 1`` offsets, int32 or int64.
        col: the column of each entry, increasing within a row.
        shape: ``(M, N)`` or ``(B, M, N)``.
    """

    _shape: Shape
    _indices: tuple[Tensor, Tensor] | None = None  # crow and col; a band's are made when needed
    _ranges: Tensor | None = None  # of a band
    _edge_order: Tensor | None = None
    _may_repeat = False

    def __init__(self, crow: Tensor, col: Tensor, shape: Sequence[int]) -> None:
        self._shape = tuple(shape)
        self._indices = ops._pattern_new(crow, col, self._shape)
        self._intern()

    @staticmethod
    def _from_stored(
        crow: Tensor,
        col: Tensor,
        shape: Sequence[int],
        edge_order: Tensor | None = None,
        may_repeat: bool = False,
    ) -> Pattern:
        """Wraps the indices that an op returned, which no user holds."""
        pattern = object.__new__(Pattern)
        pattern._indices, pattern._shape = (crow, col), tuple(shape)
        pattern._edge_order = edge_order
        pattern._may_repeat = may_repeat and (
            torch.compiler.is_compiling() or ops._pattern_may_repeat(crow, col, shape)
        )
        return pattern

    @staticmethod
    def _from_coordinates(indices: Tensor, shape: Sequence[int], are_edges: bool) -> Pattern:
        """Equal coordinates stay entries of their own."""
        crow, col, order = ops._pattern_sorted(indices, shape)
        return Pattern._from_stored(crow, col, shape, order if are_edges else None, True)._intern()

    @staticmethod
    def _from_ranges(ranges: Tensor) -> Pattern:
        band = object.__new__(Pattern)
        band._ranges, band._shape = ranges, (*ranges.shape[:-1], ranges.shape[-2])
        return band

    def _intern(self) -> Pattern:
        """The one object for these indices, so that shared patterns are identical in Python too."""
        if torch.compiler.is_compiling():
            return self
        return _interned.setdefault((id(self._crow), id(self._col)), self)

    def _stored(self) -> tuple[Tensor, Tensor, Shape]:
        """The form in which ops take a pattern."""
        indices = self._indices
        if indices is None:
            indices = ops._band_pattern(self._ranges)
            if not is_traced():
                self._indices = indices
        return indices[0], indices[1], self._shape

    @property
    def _crow(self) -> Tensor:
        return self._stored()[0]

    @property
    def _col(self) -> Tensor:
        return self._stored()[1]

    @staticmethod
    def window(n: int, left: int, right: int = 0, *, device: Device = None) -> Pattern:
        """Token ``i`` of ``n`` sees those from ``i - left`` to ``i + right``."""
        return Pattern._from_ranges(ops._band_window(torch.empty(0, device=device), n, left, right))

    @staticmethod
    def causal(n: int, *, device: Device = None) -> Pattern:
        """Each of ``n`` tokens sees itself and those before it."""
        return Pattern._from_ranges(ops._band_causal(torch.empty(0, device=device), n))

    @staticmethod
    def documents(lengths: Tensor | Sequence[int], *, device: Device = None) -> Pattern:
        """Each token sees its own document. ``[B, documents]`` lengths, which may be padded with
        zeros, give a batch."""
        return Pattern._from_ranges(ops._band_documents(torch.as_tensor(lengths, device=device)))

    @staticmethod
    def from_mask(mask: Tensor) -> Pattern:
        """Where a boolean mask is true, or an additive one is 0 and not minus infinity.

        The mask is ``[M, N]``, or for a batch ``[B, M, N]`` or ``[B, 1, M, N]``.
        """
        crow, col = ops._pattern_from_mask(mask)
        return Pattern._from_stored(crow, col, (*mask.shape[:-2][:1], *mask.shape[-2:]))._intern()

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
        if self._indices is None and self._ranges is not None:
            return int(self._ranges.diff().clamp_min(0).sum())
        return self._col.shape[0]

    @property
    def device(self) -> torch.device:
        return (self._col if self._ranges is None else self._ranges).device

    def indices(self) -> Tensor:
        """The int64 coordinates of the entries, ``[rank, nnz]``."""
        return ops._pattern_indices(*self._stored())

    def to(self, device: torch.device | str) -> Pattern:
        if self._ranges is not None:
            ranges = self._ranges.to(device)
            return self if ranges is self._ranges else Pattern._from_ranges(ranges)
        crow = self._crow.to(device)
        if crow is self._crow:
            return self
        if self._is_from_coordinates():
            indices = self._given_coordinates().to(device)
            return Pattern._from_coordinates(indices, self._shape, self._edge_order is not None)
        return Pattern(crow, self._col.to(device), self._shape)

    def _is_from_coordinates(self) -> bool:
        """Whether ``crow`` and ``col`` alone would not make it again."""
        return self._may_repeat or self._edge_order is not None

    def _given_coordinates(self) -> Tensor:
        indices = self.indices().to(torch.int64 if len(self._shape) == 3 else self._col.dtype)
        order = self._edge_order
        return indices if order is None else indices.index_copy(1, order, indices)

    def _joined(self, other: Pattern, indices: tuple[Tensor, Tensor]) -> Pattern:
        shape = self._shape if len(self._shape) > len(other._shape) else other._shape
        return Pattern._from_stored(*indices, shape)._intern()

    def __or__(self, other: Pattern) -> Pattern:
        if not isinstance(other, Pattern):
            return NotImplemented
        return self._joined(other, ops._pattern_combine(*self._stored(), *other._stored(), True))

    def __and__(self, other: Pattern) -> Pattern:
        if not isinstance(other, Pattern):
            return NotImplemented
        if self._ranges is not None and other._ranges is not None:
            return Pattern._from_ranges(ops._band_and(self._ranges, other._ranges))
        if self._ranges is not None:
            return other & self
        if other._ranges is not None:
            return self._joined(other, ops._pattern_and_band(*self._stored(), other._ranges))
        return self._joined(other, ops._pattern_combine(*self._stored(), *other._stored(), False))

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
        """Version 2 is for what version 1 cannot hold, or only at far greater size."""
        if self._ranges is not None:
            return _unpickle_pattern, (2, "band", self._ranges, self._shape)
        if self._is_from_coordinates():
            kind = "entries" if self._edge_order is None else "edges"
            return _unpickle_pattern, (2, kind, self._given_coordinates(), self._shape)
        return _unpickle_pattern, (1, self.crow, self.col, self._shape)

    def __repr__(self) -> str:
        return f"Pattern(shape={self._shape}, nnz={self.nnz}, device='{self.device}')"


def _unpickle_pattern(version: int, *fields: Any) -> Pattern:
    if version == 1:
        return Pattern(*fields)
    if version != 2:
        raise ValueError(
            f"this pattern has format version {version}; upgrade sparseloom to read it"
        )
    kind, tensor, shape = fields
    if kind == "band":
        return Pattern._from_ranges(tensor)
    return Pattern._from_coordinates(tensor, shape, are_edges=kind == "edges")


torch.serialization.add_safe_globals([_unpickle_pattern])
