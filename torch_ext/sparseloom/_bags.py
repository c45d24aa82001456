"""The inputs of an embedding lookup."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparseloom._library import ops
from sparseloom._pattern import Pattern


# Not frozen, since Lightning converts a batch's precision by assigning to a copy's fields.
@dataclass(eq=False)
class Bags:
    """Bags of ids of any length. Bag ``i`` is ``ids[offsets[i]:offsets[i + 1]]``.

    ``weights`` has one number for each id and may require a gradient. ``shape`` arranges the bags
    in the result, which is ``[*shape, dim]``; by default it is ``[batch, dim]``.
    """

    ids: Tensor
    offsets: Tensor
    weights: Tensor | None = None
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name in ("ids", "offsets", "weights"):
            value = getattr(self, name)
            if not isinstance(value, Tensor) and (name != "weights" or value is not None):
                raise TypeError(f"Bags: {name} must be a tensor, but is {type(value).__name__}")

    @staticmethod
    def from_lists(
        ids: Sequence[Sequence[int]],
        weights: Sequence[Sequence[float]] | None = None,
        device: torch.device | str | None = None,
    ) -> "Bags":
        """From one list of ids, and maybe one of weights, for each bag."""
        lists = [list(bag) for bag in ids], [list(bag) for bag in weights or ()]
        bags = Bags(*ops._bags_from_lists(*lists)[:3])
        return bags if device is None else bags.to(device)

    @staticmethod
    def from_sparse(sparse: Tensor) -> "Bags":
        """One bag for each row of a ``torch.sparse`` tensor.

        Integer values are the ids, as in TensorFlow. Floating values are weights, and their columns
        are the ids.
        """
        return Bags(*ops._bags_from_sparse(sparse))

    @staticmethod
    def from_nested(ids: Tensor, weights: Tensor | None = None) -> "Bags":
        """From a nested tensor of shape ``[batch, ragged]``, in either layout."""
        if ids.dim() != 2:
            raise ValueError(f"Bags: nested ids must have two dimensions, but have {ids.dim()}")
        if _is_packed(ids) and (weights is None or _is_packed_like(weights, ids)):
            offsets = ids.offsets()  # type: ignore[attr-defined]
            return Bags(ids.values(), offsets, None if weights is None else weights.values())
        rows = ids.unbind(), () if weights is None else weights.unbind()
        return Bags(*ops._bags_from_rows(*rows)[:3])

    @property
    def lengths(self) -> Tensor:
        lengths = self.offsets.diff()
        return lengths if self.shape is None else lengths.view(*self.shape)

    def __len__(self) -> int:
        return self.offsets.numel() - 1

    def pattern(self) -> Pattern:
        """The ``batch x len(ids)`` matrix that says which unpooled rows belong to which bag."""
        count = self.ids.numel()
        columns = torch.arange(count, dtype=self.offsets.dtype, device=self.offsets.device)
        return Pattern(self.offsets, columns, (len(self), count))

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Bags":
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Bags":
        return self._map(Tensor.pin_memory)

    def _map(self, function: Any) -> "Bags":
        weights = None if self.weights is None else function(self.weights)
        return replace(
            self, ids=function(self.ids), offsets=function(self.offsets), weights=weights
        )


def _is_packed(nested: Any) -> bool:
    """Whether it has values and offsets already, which only Python's jagged layout can."""
    return nested.layout == torch.jagged and nested.lengths() is None


def _is_packed_like(nested: Any, other: Any) -> bool:
    if not _is_packed(nested):
        return False
    ours, theirs = nested.offsets(), other.offsets()
    return ours is theirs or torch.equal(ours, theirs.to(ours))


def to_engine_inputs(features: Any, rows_are_bags: Container[str]) -> tuple[Any, Any]:
    """The ``IdLists`` and ``BagLists`` of embedding/module/bindings.cpp."""
    if not hasattr(features, "items"):
        raise TypeError(
            f"Embedding: features must map names to ids, but is {type(features).__name__}"
        )
    names, ids, bagged, offsets, weights, shapes = [], [], [], [], [], []
    for position, (name, value) in enumerate(features.items()):
        names.append(name)
        if isinstance(value, Tensor):
            if value.is_nested:
                value = Bags.from_nested(value)
            elif value.layout is not torch.strided:
                value = Bags.from_sparse(value)
            elif name in rows_are_bags and value.dim() == 2:
                count, length = value.shape
                value = Bags(value.flatten(), torch.arange(count + 1, device=value.device) * length)
            else:
                ids.append(value)
                continue
        if not isinstance(value, Bags):
            raise TypeError(
                f'Embedding: feature "{name}" must be a tensor or Bags, '
                f"but is {type(value).__name__}"
            )
        ids.append(value.ids)
        bagged.append(position)
        offsets.append(value.offsets)
        weights.append(value.weights)
        shapes.append([] if value.shape is None else list(value.shape))
    return (names, ids, bagged), (offsets, weights, shapes)
