"""The settings of embedding tables and features."""

import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparseloom.optim import Optimizer


@dataclass(frozen=True)
class Initializer:
    """Starting values that depend only on the table's seed and on the row's id.

    ``kind`` is "truncated_normal" (cut at two sigma), "normal", "uniform" or "constant". ``scale``
    is sigma, or half of the uniform range, and defaults to ``dim ** -0.5``.
    """

    kind: str = "truncated_normal"
    mean: float = 0.0
    scale: float | None = None


@dataclass(eq=False)
class TableConfig:
    """One table. Features that hold the same ``TableConfig`` share its rows.

    Args:
        vocabulary_size: The number of rows; for a dynamic table, only how many to reserve.
        combiner: "sum", "mean" or "sqrtn".
        initializer: An ``Initializer``, a tensor of pretrained weights to copy, or a function that
            fills a tensor in place, such as ``torch.nn.init.xavier_uniform_``.
        optimizer: Overrides the module's.
        dtype: 16-bit tables round stochastically, and give float32 activations.
        padding_id: Any integer. It reads as zeros, is left out of its bag and is never updated.
        hashed: Takes any 64-bit id, and hashes it to one of the rows.
        dynamic: Gives each 64-bit id a row of its own at ``apply_gradients``, once it has been seen
            ``admit_after`` times. Until then it reads as zeros. Beyond ``capacity`` rows, the least
            recently used is evicted.
        on_host: Keeps the table in host memory when the module moves to a GPU.
        path: Keeps the table and its slots in this memory-mapped file. An existing one is resumed.
        accept_interrupted: Opens that file even if its last writer stopped in the middle of a step.
        placement: With a process group: "replicated", "rows" to split it, "whole" to keep it on one
            rank, or the number of that rank. With "auto", the planner chooses.
    """

    vocabulary_size: int
    dim: int
    _: KW_ONLY
    combiner: str = "mean"
    name: str | None = None
    initializer: Initializer | Tensor | Callable[[Tensor], object] | None = None
    optimizer: Optimizer | None = None
    dtype: torch.dtype = torch.float32
    frozen: bool = False
    padding_id: int | None = None
    hashed: bool = False
    dynamic: bool = False
    admit_after: int = 1
    capacity: int | None = None
    on_host: bool = False
    path: str | os.PathLike[str] | None = None
    accept_interrupted: bool = False
    placement: str | int = "auto"


@dataclass(eq=False)
class FeatureConfig:
    """One input of the module.

    Bags are pooled to ``[batch, dim]``. With a ``max_sequence_length`` they are cut or padded to
    ``[batch, length, dim]``, and with ``pooled=False`` they give a row for each id.
    ``ids_per_batch`` tells the planner of a process group about how many ids one rank looks up.
    With ``rows_are_bags``, ids of shape ``[batch, length]`` are bags, as for ``nn.EmbeddingBag``.
    """

    table: TableConfig
    max_sequence_length: int = 0
    pooled: bool = True
    ids_per_batch: float = 1024
    rows_are_bags: bool = False


def in_memory(features: Mapping[str, FeatureConfig]) -> dict[str, FeatureConfig]:
    """For a pickle, which holds the rows itself, and so needs no file or function."""
    tables = {
        table: replace(
            table,
            initializer=table.initializer if isinstance(table.initializer, Initializer) else None,
            on_host=table.on_host or table.path is not None,
            path=None,
        )
        for table in (feature.table for feature in features.values())
    }
    return {name: replace(f, table=tables[f.table]) for name, f in features.items()}


def feature_settings(name: str, feature: FeatureConfig, table_index: int) -> dict[str, Any]:
    """What the C++ class builds a feature from."""
    if not isinstance(name, str):
        raise TypeError(f"Embedding: a feature's name must be a string, but is {name!r}")
    return {
        "name": name,
        "table": table_index,
        "max_sequence_length": operator.index(feature.max_sequence_length),
        "pooled": bool(feature.pooled),
        "ids_per_batch": float(feature.ids_per_batch),
    }


def engine_settings(
    table: TableConfig, optimizer: Optimizer, device: torch.device
) -> dict[str, Any]:
    """What the C++ class builds a table from."""

    def integer(field: str) -> int | None:
        value = getattr(table, field)
        if value is None and field in ("padding_id", "capacity"):
            return None
        if not hasattr(value, "__index__") or not -(2**63) <= value < 2**63:
            raise TypeError(f"TableConfig: {field} must be a 64-bit integer, but is {value!r}")
        return operator.index(value)

    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a table's optimizer must come from sl.optim, but is {optimizer!r}")
    if not table.dynamic and (table.capacity is not None or table.admit_after != 1):
        raise ValueError("TableConfig: capacity and admit_after need dynamic=True")
    given = table.initializer
    if not (given is None or callable(given) or isinstance(given, Initializer | Tensor)):
        raise TypeError(
            f"TableConfig: initializer must be an Initializer, a tensor or a function: {given!r}"
        )
    if table.dynamic and callable(given):
        raise ValueError("TableConfig: the initializer of a dynamic table must be an Initializer")
    start = given if isinstance(given, Initializer) else Initializer()
    has_rows = isinstance(given, Tensor) and not (given.is_meta and device.type == "meta")
    integers = ("vocabulary_size", "dim", "padding_id", "admit_after", "capacity")
    flags = ("frozen", "hashed", "dynamic", "on_host")
    return {
        **{field: integer(field) for field in integers},
        **{field: bool(getattr(table, field)) for field in flags},
        "combiner": str(table.combiner),
        "placement": table.placement if isinstance(table.placement, str) else "whole",
        "rank": None if isinstance(table.placement, str) else integer("placement"),
        "name": str(table.name or ""),
        "initializer": "constant" if callable(given) else start.kind,
        "mean": float(start.mean),
        "scale": None if start.scale is None else float(start.scale),
        "pretrained": given if has_rows else None,
        "optimizer": optimizer.name,
        **{f"optimizer.{key}": value for key, value in optimizer._arguments.items()},
        "like": torch.empty(0, dtype=table.dtype, device="cpu"),
    }
