"""An ``Embedding``'s lookups in torch's own operators, for ``torch.export`` and ONNX.

No shape here depends on a tensor's values, and each operator has a counterpart in ONNX.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseloom._bags import Bags, to_engine_inputs
from sparseloom._tables import Tables


class PlainTable(nn.Module):
    """An ``nn.Embedding``, with the way from an id to its row."""

    keys: Tensor | None  # of a dynamic table: the id of each row, ascending
    like: Tensor  # has the activations' dtype and device, and so follows ``to``

    def __init__(self, tables: Tables, name: str):
        super().__init__()
        if tables.engine.is_sharded(name):
            raise ValueError(
                f'Embedding.to_torch: table "{name}" is sharded, so not every rank has its rows. '
                "Load a checkpoint into a module without a process group, and convert that."
            )
        config, weight, keys = tables.configs[name], tables.engine.table(name).detach(), None
        if weight.is_meta:
            raise ValueError(
                f'Embedding.to_torch: table "{name}" is on the meta device, so it has no rows'
            )
        if config.dynamic:
            keys, order = tables.engine.table_ids(name).to(weight.device).sort()
            # One more row, at which every search can end.
            keys = torch.cat([keys, keys.new_full((1,), 2**63 - 1)])
            weight = torch.cat([weight[order], weight.new_zeros(1, config.dim)])
        else:
            weight = weight.clone()
        self.rows = nn.Embedding.from_pretrained(weight, freeze=bool(config.frozen))
        self.name, self.combiner, self.hashed = name, str(config.combiner), bool(config.hashed)
        self.padding_id = None if config.padding_id is None else int(config.padding_id)
        self.register_buffer("keys", keys)
        dtype = tables.activation_dtype or _math_dtype(weight)
        self.register_buffer("like", tables.variable.new_zeros((), dtype=dtype), persistent=False)

    def forward(self, ids: Tensor, subject: str) -> tuple[Tensor, Tensor]:
        """The row of each id, and whether the id is padding."""
        ids, count = ids.to(self.rows.weight.device, torch.int64), self.rows.num_embeddings
        is_padding = torch.zeros_like(ids, dtype=torch.bool)
        if self.padding_id is not None:
            is_padding = ids == self.padding_id
        reads_zeros = is_padding
        if self.keys is not None:
            index = _search(self.keys, ids)
            reads_zeros = is_padding | (self.keys[index] != ids) | (index == count - 1)
        elif self.hashed:
            index = _hashed(ids, count)
        else:
            # ONNX would count a negative index from the end, but refuses one past it.
            index = ids.masked_fill(ids < 0, count).masked_fill(is_padding, 0)
            if _has_values(ids) and len(outside := (index >= count).flatten().nonzero()):
                position = int(outside[0])
                raise IndexError(
                    f"{subject}: ids must be in the range [0, {count}), "
                    f"but position {position} has {int(ids.flatten()[position])}"
                )
        rows = self.rows(index).to(_math_dtype(self.rows.weight))
        if self.padding_id is not None or self.keys is not None:
            rows = rows.masked_fill(reads_zeros.unsqueeze(-1), 0)
        return rows, is_padding

    def extra_repr(self) -> str:
        return f"name={self.name!r}, combiner={self.combiner!r}"


class PlainEmbedding(nn.Module):
    """What ``Embedding.to_torch`` returns. ``tables`` has the order of ``Embedding.tables``."""

    def __init__(self, tables: Tables):
        super().__init__()
        # A list, since a table's name may have a dot, or be that of a method.
        self.tables = nn.ModuleList(PlainTable(tables, name) for name in tables.configs)
        configs = list(tables.configs.values())
        self._features = {
            name: (configs.index(f.table), int(f.max_sequence_length), bool(f.pooled))
            for name, f in tables.features.items()
        }
        self._rows_are_bags = [name for name, f in tables.features.items() if f.rows_are_bags]

    def forward(self, features: Mapping[str, Tensor | Bags | Sequence[Any]]) -> dict[str, Tensor]:
        """As ``Embedding``'s. A tuple, such as ``(ids, offsets)``, is the arguments of ``Bags``."""
        if isinstance(features, Mapping):
            features = {name: _bags_if_tuple(value) for name, value in features.items()}
        (names, ids, bagged), bags = to_engine_inputs(features, self._rows_are_bags)
        rest = dict(zip(bagged, zip(*bags, strict=True), strict=True))
        found = {
            name: self._look_up(name, ids[i], *rest.get(i, ())) for i, name in enumerate(names)
        }
        return {name: found[name] for name in self._features if name in found}

    def _look_up(
        self,
        name: str,
        ids: Tensor,
        offsets: Tensor | None = None,
        weights: Tensor | None = None,
        shape: Sequence[int] = (),
    ) -> Tensor:
        if name not in self._features:
            raise ValueError(f'Embedding has no feature "{name}"; it has {list(self._features)}')
        subject, (index, length, pooled) = f'Embedding: feature "{name}"', self._features[name]
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{subject}: ids must be int32 or int64, but are {ids.dtype}")
        if offsets is not None:
            _check_bags(subject, Bags(ids, offsets, weights, shape))
        elif length:
            raise ValueError(f"{subject}: a sequence feature needs Bags, but got a tensor of ids")
        if weights is not None and (length or not pooled):
            raise ValueError(f"{subject}: a sequence or unpooled feature takes no weights")

        table: Any = self.tables[index]
        rows, is_padding = table(ids, subject)
        if offsets is not None and pooled:
            offsets = offsets.to(rows.device, torch.int64)
            if length:
                rows = _sequences(rows, offsets, length)
            else:
                weights = rows.new_ones(ids.shape) if weights is None else weights.to(rows)
                rows = _pooled(rows, offsets, weights.masked_fill(is_padding, 0), table.combiner)
            rows = rows.unflatten(0, shape) if shape else rows
        return rows.to(table.like.device, table.like.dtype)


def _bags_if_tuple(value: Any) -> Any:
    is_tuple = isinstance(value, (tuple, list))  # A DataLoader turns tuples into lists.
    return (
        Bags(*value) if is_tuple and 2 <= len(value) <= 4 and torch.is_tensor(value[0]) else value
    )


def _math_dtype(weight: Tensor) -> torch.dtype:
    return torch.float64 if weight.dtype == torch.float64 else torch.float32


def _has_values(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or tensor.is_meta)


def _check_bags(subject: str, bags: Bags) -> None:
    ids, offsets, weights, shape = bags.ids, bags.offsets, bags.weights, bags.shape
    if ids.dim() != 1 or offsets.dim() != 1 or offsets.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{subject}: ids and offsets must be vectors of int32 or int64")
    if weights is not None and not (weights.is_floating_point() and weights.shape == ids.shape):
        raise ValueError(f"{subject}: weights must be floating with the shape of ids")
    if _has_values(offsets) and (
        len(offsets) == 0
        or offsets[0] != 0
        or offsets[-1] != len(ids)
        or (offsets.diff() < 0).any()
    ):
        raise ValueError(f"{subject}: offsets must go from 0 to {len(ids)}, and never decrease")
    if shape and (min(shape) < 0 or math.prod(shape) != offsets.shape[0] - 1):
        raise ValueError(f"{subject}: shape must hold the {len(bags)} bags, but is {shape}")


def _pooled(rows: Tensor, offsets: Tensor, weights: Tensor, combiner: str) -> Tensor:
    # An id's bag is the number of bags that end at or before it.
    ends = offsets[1:]
    ended = ends.new_zeros(rows.shape[0] + 1).scatter_add(0, ends, torch.ones_like(ends))
    bags, weights = ended.cumsum(0)[:-1].unsqueeze(1), weights.unsqueeze(1)

    def total(values: Tensor) -> Tensor:
        # Not index_add, whose counterpart in ONNX Runtime can lose terms of a repeated index.
        zeros = values.new_zeros(ends.shape[0], values.shape[1])
        return zeros.scatter_add(0, bags.expand_as(values), values)

    sums = total(rows * weights)
    if combiner == "sum":
        return sums
    divisor = total(weights if combiner == "mean" else weights * weights)
    is_zero = divisor == 0
    divisor = divisor.masked_fill(is_zero, 1)
    return (sums / (divisor if combiner == "mean" else divisor.sqrt())).masked_fill(is_zero, 0)


def _sequences(rows: Tensor, offsets: Tensor, length: int) -> Tensor:
    positions = offsets[:-1, None] + torch.arange(length, device=offsets.device)
    picks = torch.where(positions < offsets[1:, None], positions + 1, 0)
    return nn.functional.embedding(picks, torch.cat([rows.new_zeros(1, rows.shape[1]), rows]))


def _search(keys: Tensor, ids: Tensor) -> Tensor:
    """``searchsorted``, which ONNX lacks. No id is above the last key."""
    last, index = keys.shape[0] - 1, torch.zeros_like(ids)
    for bit in reversed(range(last.bit_length())):
        probe = (index + (2**bit - 1)).clamp(max=last)
        index = torch.where(keys[probe] < ids, probe + 1, index)
    return index


def _hashed(ids: Tensor, count: int) -> Tensor:
    """``hashed_row`` of embedding/lookup/lookup_kernel.h, with signed integers for its unsigned."""

    def fold(bits: Tensor, shift: int) -> Tensor:
        return bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))

    bits = (ids + 1) * (0x9E3779B97F4A7C15 - 2**64)
    bits = fold(bits, 30) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = fold(bits, 27) * (0x94D049BB133111EB - 2**64)
    bits = fold(bits, 31)
    return (bits % count + (bits < 0).long() * (2**64 % count)) % count
