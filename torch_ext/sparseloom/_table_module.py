"""Shows the engine's tensors to whatever walks a model's buffers or loads them by their paths."""

import operator
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sparseloom._rows_proxy import CANNOT_REPLACE, RowsProxy
from sparseloom._state_dict import state_of
from sparseloom._tables import Tables
from sparseloom._torch_private import buffers_of, disable_dynamo, no_torch_function, version_of


class StateModule(nn.Module):
    """A module whose stored tensors belong to the engine.

    Each has an entry among the buffers, where loaders look for it and put their own. Only a
    table's weights are in it. The other entries are None, so that nothing averages, casts or
    broadcasts an optimizer's state.
    """

    _tables: Tables
    _shown: dict[str, Tensor | None]

    def _stored(self) -> dict[str, Tensor]:
        raise NotImplementedError

    def _show(self, entries: dict[str, Tensor | None]) -> None:
        self._shown = entries
        buffers_of(self).update(entries)

    def _replaced(self) -> dict[str, Tensor]:
        """What a loader has put in. One that offloads a module leaves meta tensors there."""
        return {
            key: tensor
            for key, shown in self._shown.items()
            if (tensor := buffers_of(self).get(key)) is not shown
            and tensor is not None
            and not tensor.is_meta
        }

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return self._stored()[name] if found is None and name in self._shown else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_shown", ()):
            if not isinstance(value, Tensor):
                raise TypeError(f"Embedding: {name} must be a tensor, but is {value!r}")
            buffers_of(self)[name] = value.detach() if value.requires_grad else value
            return
        if name == "_is_hf_initialized":
            # For what its checkpoint lacks, Transformers leaves uninitialised memory.
            for key, tensor in self._replaced().items():
                if not hasattr(tensor, name) and version_of(tensor) == 0 and self._is_on_meta():
                    buffers_of(self)[key] = self._shown[key]
        super().__setattr__(name, value)

    def _is_on_meta(self) -> bool:
        return self._tables.variable.is_meta

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Loaders ask each module for its own, and must hear of all that it stores."""
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        if not recurse:
            for key, tensor in self._stored().items():
                if buffers_of(self).get(key) is None:
                    yield f"{prefix}.{key}" if prefix else key, tensor


class TableModule(StateModule):
    """One table of an ``Embedding``, which moves and loads all of its tables together."""

    def __init__(self, tables: Tables, name: str):
        super().__init__()
        self._tables, self._name = tables, name
        self._shown, self._address = {"weight": None}, 0
        self._identity: object = None  # of the memory that `weight` shows

    @property
    def is_on_host(self) -> bool:
        config = self._tables.configs[self._name]
        return config.on_host or config.path is not None

    @property
    def trains_alone(self) -> bool:
        tables = self._tables
        trains = self.training and tables.variable.requires_grad
        return trains and tables.group is None and not tables.configs[self._name].frozen

    def __getattr__(self, name: str) -> Any:
        return self._weight() if name == "weight" else super().__getattr__(name)

    @disable_dynamo
    def _weight(self) -> Any:
        weight: Any = buffers_of(self)["weight"]
        is_own = weight is self._shown["weight"] and not self._has_new_data()
        if is_own and not weight.is_meta and self.training and torch.is_grad_enabled():
            return RowsProxy.of(self._tables, self._name, refuses_gradient=True)
        return weight

    def check_replacement(self, weight: Tensor) -> None:
        """It may be meant to be undone, as by ``torch.func.functional_call``."""
        if not self._tables.is_plain(self._name):
            raise RuntimeError(CANNOT_REPLACE.format(self._name))
        if weight.requires_grad:
            raise RuntimeError(
                f'Embedding: a weight that replaces that of table "{self._name}" would get no '
                "gradient, so it must not require one"
            )

    def requires_grad_(self, requires_grad: bool = True) -> "TableModule":
        self._tables.set_frozen(self._name, not requires_grad)
        for key in self._stored().keys() - self._shown.keys():  # Thawing may make slots.
            self._shown[key] = buffers_of(self)[key] = None
        return self

    def _stored(self) -> dict[str, Tensor]:
        state = self._tables.engine.table_state(self._name)
        prefix = f"{self._name}."
        stored = {
            key.removeprefix(prefix): tensor
            for key, tensor in state.items()
            if key not in ("version", f"{prefix}range")
        }
        if self._is_on_meta() and not self._tables.is_whole(self._name):
            stored |= {key: _OfAnyLength.like(t) for key, t in stored.items() if t.dim() > 0}
        return stored

    def refresh(self) -> None:
        """Follows the engine, and forgets what a loader has put in."""
        stored = self._stored()
        weight, shown = stored["weight"], self._shown["weight"]
        is_proxy = not self._tables.is_plain(self._name) and not weight.is_meta
        self._address = 0 if is_proxy else weight.data_ptr()
        identity = weight.device, weight.dtype, self._address
        if shown is None or identity != self._identity or weight.is_meta or self._has_new_data():
            shown = RowsProxy.of(self._tables, self._name) if is_proxy else weight
        self._identity = identity
        self._show(dict.fromkeys(stored) | {"weight": shown})

    def _has_new_data(self) -> bool:
        """From an assignment to ``weight.data``."""
        weight = self._shown["weight"]
        return type(weight) is Tensor and weight.data_ptr() != self._address

    def _replaced(self) -> dict[str, Tensor]:
        replaced = super()._replaced()
        if isinstance(given := replaced.get("weight"), RowsProxy):
            if given.tables is self._tables and given.table_name == self._name:
                buffers_of(self)["weight"] = self._shown["weight"]
                del replaced["weight"]
            else:
                replaced["weight"] = given.rows()
        if self._has_new_data() and (weight := self._shown["weight"]) is not None:
            replaced.setdefault("weight", weight)
        return replaced

    def _apply(self, fn: Any, recurse: bool = True) -> "TableModule":
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, value in state_of(self._tables, self._name).items():
            destination[prefix + key.removeprefix(f"{self._name}.")] = value

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        if any(key.startswith(prefix) for key in state_dict):
            raise RuntimeError(
                f'load table "{self._name}" through its Embedding, with strict=False'
            )

    def extra_repr(self) -> str:
        tables, config = self._tables, self._tables.configs[self._name]
        rows = len(tables.engine.local_shard(self._name))
        where = " on this rank" if tables.engine.is_sharded(self._name) else ""
        return f"{rows} x {config.dim}{where}, {tables.optimizer_of(config).name}"


class BufferWatch:
    """Tells whether anything may have been replaced, quickly enough for every lookup."""

    def __init__(self, modules: Sequence[StateModule]):
        self._entries = [buffers_of(module).values() for module in modules]
        self._seen = list(chain(*self._entries))
        self._tensors = [each for each in self._seen if type(each) is Tensor]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))

    def sees_a_change(self) -> bool:
        if any(map(operator.is_not, chain(*self._entries), self._seen)):
            return True
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses


class _OfAnyLength(Tensor):
    """A meta tensor whose rows a checkpoint decides. The engine checks the shape as it loads."""

    __torch_function__ = no_torch_function

    class _Shape:
        def __eq__(self, other: object) -> bool:
            return True

    @staticmethod
    def like(tensor: Tensor) -> Tensor:
        return tensor.to("meta").as_subclass(_OfAnyLength)

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return self._Shape()
