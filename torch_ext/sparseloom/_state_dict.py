"""Between the engine's parts and a state dict that ``torch.distributed.checkpoint`` can reshard.

The rows of a sharded table appear as a ``ShardedTensor``. A dynamic table cannot, since a tensor's
size must be known before it is loaded. So with a process group, each of its buckets is one value.
"""

import re
from typing import Any

import torch
from torch import Tensor

from sparseloom._library import ops
from sparseloom._sharded_state import sharded_tensor
from sparseloom._tables import Tables
from sparseloom.optim import Optimizer

Part = dict[str, Tensor]

_COUNTERS = ("step", "seed")
_KEPT: Any = object()  # In place of an entry that need not be loaded.


def state_of(tables: Tables, name: str) -> dict[str, Any]:
    """The entries of one table."""
    state: dict[str, Any] = tables.engine.table_state(name)
    del state["version"]
    is_sharded = state.pop(f"{name}.range", None) is not None
    if tables.group is None or state[f"{name}.weight"].is_meta:
        return state
    keys = _array_keys(state, name)
    if tables.configs[name].dynamic:
        for part in tables.engine.bucket_parts(name):
            pairs = tuple((key.rpartition(".")[2], part[key]) for key in _array_keys(part, name))
            state[f"{name}.bucket_{int(part[f'{name}.range'][0])}"] = pairs
        for key in keys:
            del state[key]
    elif is_sharded:
        state.update({key: sharded_tensor(tables, name, state[key]) for key in keys})
    return state


def load_state(
    tables: Tables, state: dict[str, Any], assign: bool = False, missing: list[str] | None = None
) -> None:
    """Takes the module's entries out of ``state``, and loads them all or none.

    A missing one keeps its present value, unless it is a slot of a dynamic table that gets new ids.
    """
    missing = [] if missing is None else missing
    for name, table in tables.configs.items():
        if table.frozen and _has_slots(state, name, tables.optimizer_of(table)):
            for frozen in (False, True):  # Thawing makes the slots.
                tables.set_frozen(name, frozen)
    if tables.variable.is_meta and not _has_all_rows(tables, state):
        given = [each.device for each in state.values() if isinstance(each, Tensor)]
        tables.to(next((each for each in given if each.type != "cpu"), torch.device("cpu")))
    written = [name for name in tables.files if _would_write(tables, name, state)]
    parts = _take_parts(tables, state, missing)
    with tables.writing(written):
        tables.engine.load_parts(parts, assign)
    tables.variable = tables.engine.variable()


def _would_write(tables: Tables, name: str, state: dict[str, Any]) -> bool:
    """To a table's file. A frozen table only reads one that it did not make."""
    file, keys = tables.files[name], [key for key in state if key.rpartition(".")[0] == name]
    is_reader = tables.configs[name].frozen and not file.is_new and not file.lock.is_held
    if not is_reader or tables.group is not None:
        return bool(keys)
    rows = tables.engine.table(name)
    if not torch.equal(state.get(f"{name}.weight", rows).to(rows), rows):
        raise RuntimeError(
            f'table "{name}" is frozen, and loading other rows would overwrite {file.path}. '
            "Load them into a table without a path, or thaw it first."
        )
    state.update(dict.fromkeys(keys, _KEPT))
    return False


def _has_slots(state: dict[str, Any], table: str, optimizer: Optimizer) -> bool:
    """A table that was frozen from the start has none."""
    return any(f"{table}.{slot}" in state for slot in optimizer._slot_is_rowwise)


def _has_all_rows(tables: Tables, state: dict[str, Any]) -> bool:
    """Whether a module on the meta device needs no initial values."""
    return all(key in state for key, own in tables.engine.state().items() if own.is_meta)


def _take_parts(tables: Tables, state: dict[str, Any], missing: list[str]) -> list[Part]:
    own = tables.engine.state()

    def take(key: str) -> Any:
        if key not in state:
            missing.append(key)
        value = state.pop(key, _KEPT)
        if value is _KEPT:
            return own[key]
        if own[key].dim() == 0 and isinstance(value, Tensor) and value.is_floating_point():
            # An average of state dicts, or a cast of one. No float can hold a seed.
            is_count = not key.endswith(".seed") and value.isfinite().all()
            return value.round().long() if is_count else own[key]
        return value

    version = take("version")
    parts = [{"version": version}]
    for name, table in tables.configs.items():
        shared = {"version": version, **{f"{name}.{c}": take(f"{name}.{c}") for c in _COUNTERS}}
        range_key = f"{name}.range"
        held = {range_key: own.pop(range_key)} if range_key in own else {}
        keys = _array_keys(own, name)
        found = _take_buckets(state, name) if table.dynamic else []
        holds_none = held and held[range_key][0] == held[range_key][1]
        if not found and holds_none:
            for key in keys:
                state.pop(key, None)
            found = [{key: own[key].new_empty(own[key].shape, device="cpu") for key in keys} | held]
        elif not found:
            arrays = {key: take(key) for key in keys}
            kept = [key for key in keys if held and arrays[key] is own[key]]
            if table.dynamic:
                found = [arrays | held if kept else arrays]
            else:
                arrays.update({key: sharded_tensor(tables, name, own[key]) for key in kept})
                found = _chunks(name, arrays)
        if table.dynamic:
            for key in _restart_missing_slots(found, own, name, tables.optimizer_of(table)):
                if key not in missing:
                    missing.append(key)
        parts += [part | shared for part in found]
    return parts


def _restart_missing_slots(
    parts: list[Part], own: Part, name: str, optimizer: Optimizer
) -> list[str]:
    """The present slots belong to other ids than those of ``parts``. Returns the keys it filled."""
    filled, own_ids = [], own[f"{name}.ids"]
    for slot, initial in ops._initial_slots(optimizer.name, optimizer._arguments).items():
        key = f"{name}.{slot}"
        present = own.get(key)  # A frozen table may have none.
        for part in parts:
            ids = part.get(f"{name}.ids", own_ids)
            if present is not None and ids is not own_ids and part.get(key, present) is present:
                part[key] = present.new_full((), initial).expand(ids.numel(), *present.shape[1:])
                filled.append(key)
    return filled


def _array_keys(state: dict[str, Any], name: str) -> list[str]:
    splits = (key.rpartition(".") for key in state)
    return [
        f"{name}.{last}" for table, _, last in splits if table == name and last not in _COUNTERS
    ]


def _take_buckets(state: dict[str, Any], name: str) -> list[Part]:
    pattern = re.compile(re.escape(name) + r"\.bucket_\d+")
    return [
        {f"{name}.{key}": tensor for key, tensor in state.pop(bucket)}
        for bucket in list(filter(pattern.fullmatch, state))
    ]


def _chunks(name: str, arrays: dict[str, Any]) -> list[Part]:
    """Each array has all of the table's rows, or is a ``ShardedTensor``."""
    sharded = {key: value for key, value in arrays.items() if hasattr(value, "local_shards")}
    if not sharded:
        return [arrays]
    sizes = {key: v.metadata().size if key in sharded else v.shape for key, v in arrays.items()}
    total = sizes[next(iter(sharded))][0]
    for key, size in sizes.items():
        if size[:1] != (total,):
            raise RuntimeError(f"{key} must have {total} rows, but has shape {list(size)}")
    parts: dict[tuple[int, int], Part] = {}
    for key, value in sharded.items():
        for shard in value.local_shards():
            first = shard.metadata.shard_offsets[0]
            parts.setdefault((first, first + len(shard.tensor)), {})[key] = shard.tensor
    for (first, end), part in parts.items():
        part.update({key: value[first:end] for key, value in arrays.items() if key not in sharded})
        part[f"{name}.range"] = torch.tensor([first, end, total], device="cpu")
    return list(parts.values())


class AnyAttribute:
    """``get_model_state_dict`` expects each key to be a path of attributes."""

    def __getattr__(self, name: str) -> "AnyAttribute":
        if name.startswith(("__", "_fqn_")):
            raise AttributeError(name)
        return self
