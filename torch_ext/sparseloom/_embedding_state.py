"""An ``Embedding`` as torch sees any module: moved, saved, loaded, copied and wrapped."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from typing_extensions import Self

from sparseloom import _optimizer_step
from sparseloom._data_parallel import check_wrappers, watch_wrappers
from sparseloom._library import ops
from sparseloom._sharded_state import OneRanksPart
from sparseloom._state_dict import AnyAttribute, load_state
from sparseloom._table_config import in_memory
from sparseloom._table_module import BufferWatch, StateModule, TableModule
from sparseloom._tables import Tables
from sparseloom._torch_private import (
    SUBMODULES_KEY,
    buffers_of,
    is_under_fsdp,
    parameters_of,
    submodules_of,
)
from sparseloom._variable import Variable, bind, has_gradient


class EmbeddingState(StateModule):
    """Keeps the engine and the module's parameter and buffers in step, whichever changes."""

    variable: Tensor
    _any_attribute = AnyAttribute()

    @property
    def _engine(self) -> Any:
        """With all that loaders have put into the module."""
        self._follow_loaders()
        return self._tables.engine

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and name not in submodules_of(self):
            raise AttributeError(
                "sl.Embedding has no weight of its own: table(name) gives a table's rows. Only a "
                "lookup gives them gradients, so for a tied output or a penalty, look the ids up."
            )
        return super().__getattr__(name)

    def _start_lookup(self) -> tuple[Any, bool]:
        """The engine, and the mode to look up in. Refuses a lookup that would train wrongly."""
        self._follow_loaders(only_weights=True)
        tables, variable = self._tables, parameters_of(self).get("variable")
        if variable is not None and variable.is_meta and not tables.variable.is_meta:
            raise RuntimeError("Embedding: variable is on the meta device; load a state dict")
        is_trainable = variable is None or variable.requires_grad
        if is_trainable and torch.is_grad_enabled() and tables.has_thawed_table():
            if self.training:
                check_wrappers(tables, is_under_fsdp(self), variable)
                tables.loop.was_looked_up, tables.loop.found_inf = True, None
                tables.loop.is_scaled = tables.loop.is_scaled and has_gradient(tables)
            else:
                tables.loop.was_evaluated = True
        return tables.engine, is_trainable and self.training

    def _hold(self, tables: Tables) -> None:
        self._tables = tables
        tables.follow_loaders = weakref.WeakMethod(self._follow_loaders)
        self._rows_are_bags = {name for name, f in tables.features.items() if f.rows_are_bags}
        self._table_modules = {name: TableModule(tables, name) for name in tables.configs}
        for module in self._table_modules.values():
            module.train(self.training)
        # Not add_module, since a table's name may have a dot, or be that of a method.
        submodules_of(self).update(self._table_modules)
        self._follow_engine()
        _optimizer_step.watch_optimizers()
        watch_wrappers()

    def _stored(self) -> dict[str, Tensor]:
        return {"version": ops._state_version()}

    def _renew_variable(self, requires_grad: bool) -> None:
        variable = nn.Parameter(self._tables.variable.detach(), requires_grad)
        bind(variable, self._tables)
        parameters_of(self)["variable"] = variable

    def _follow_engine(self) -> None:
        for module in self._table_modules.values():
            module.refresh()
        self._show({"version": None})
        self._watch = BufferWatch([self, *self._table_modules.values()])

    def _follow_loaders(self, only_weights: bool = False) -> None:
        """Loaders replace a module's tensors one by one, and do not tell it.

        So does ``torch.func.functional_call``, which later puts back only the weights. A lookup
        needs no more than those, and so leaves the rest waiting.
        """
        tables, variable = self._tables, parameters_of(self).get("variable")
        if self._watch.sees_a_change():
            self._adopt_buffers(only_weights and not tables.variable.is_meta)
        if variable is None or variable is tables.variable or variable.is_meta:
            return
        is_ours_to_train = isinstance(variable, nn.Parameter) or variable.requires_grad
        if is_ours_to_train and not is_under_fsdp(self):
            self._adopt_variable(variable)

    def _adopt_buffers(self, only_weights: bool) -> None:
        tables, given, left = self._tables, {}, []
        modules = {"": self} | {f"{name}.": each for name, each in self._table_modules.items()}
        for prefix, module in modules.items():
            for key, tensor in module._replaced().items():
                if only_weights and key != "weight":
                    left.append((module, key, tensor))
                else:
                    given[prefix + key] = tensor
        if not given:
            return
        try:
            for name, module in self._table_modules.items():
                if f"{name}.weight" in given and not tables.variable.is_meta:
                    module.check_replacement(given[f"{name}.weight"])
            load_state(tables, given, assign=True)
        finally:
            self._follow_engine()
        for module, key, tensor in left:
            buffers_of(module)[key] = tensor

    def _adopt_variable(self, variable: Tensor) -> None:
        tables = self._tables
        if tables.variable.is_meta:  # It came from no checkpoint, and may hold anything.
            variable.detach().zero_()
        if variable.device != tables.variable.device:
            self._adopt_buffers(only_weights=False)
            tables.to(variable.device)
            self._follow_engine()
        if variable.dtype != tables.variable.dtype:
            variable.data = variable.data.to(tables.variable.dtype)
        bind(variable, tables)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow_loaders()
        tables, variable = self._tables, parameters_of(self).get("variable")
        # `fn` is opaque, so what it does to two small tensors tells what was asked for.
        narrow, wide = (
            fn(torch.empty(1, dtype=dtype, device=tables.variable.device))
            for dtype in (torch.float32, torch.float64)
        )
        tables.to(narrow.device, narrow.dtype if narrow.dtype == wide.dtype else None)
        if narrow.is_cpu and narrow.is_shared():
            tables.share_memory()
        self._follow_engine()
        if is_under_fsdp(self) and not isinstance(variable, Variable):
            return super()._apply(fn, recurse)
        parameters_of(self)["variable"] = None  # Its dtype is the engine's to choose.
        try:
            return super()._apply(fn, recurse)
        finally:
            parameters_of(self)["variable"] = variable
            self._leave_or_enter_meta()

    def _leave_or_enter_meta(self) -> None:
        """As for any module, that takes a new parameter."""
        if self.variable.is_meta != self._tables.variable.is_meta:
            self._renew_variable(self.variable.requires_grad)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self._follow_loaders()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}version"] = self.version
        tables, metadata = self._tables, getattr(destination, "_metadata", None)
        dynamic = (name for name, table in tables.configs.items() if table.dynamic)
        has_peers = tables.group is not None and tables.group.size() > 1
        if has_peers and metadata is not None and any(map(tables.engine.is_sharded, dynamic)):
            metadata[prefix[:-1]]["part"] = OneRanksPart()

    def _fqn_modifiers(self) -> dict[str, str]:
        names = ["version", *(name.partition(".")[0] for name in self._tables.configs)]
        return dict.fromkeys(names, "_any_attribute")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        self._follow_loaders()
        starts = tuple(f"{prefix}{name}." for name in self._tables.configs)
        keys = [key for key in state_dict if key == f"{prefix}version" or key.startswith(starts)]
        state = {key.removeprefix(prefix): state_dict.pop(key) for key in keys}
        assign, missing = local_metadata.get("assign_to_params_buffers", False), list[str]()
        was_meta, variable = self._tables.variable.is_meta, state_dict.get(f"{prefix}variable")
        try:
            load_state(self._tables, state, assign, missing)
            if was_meta and assign and isinstance(variable, Tensor) and variable.is_cuda:
                self._tables.to(variable.device)  # Tables that stay on the host do not show it.
            self._tables.engine.zero_grad(True)
        except RuntimeError as error:
            error_msgs.append(str(error))
        missing_keys += (prefix + key for key in missing)
        unexpected_keys += (prefix + key for key in state)
        self._follow_engine()
        self._leave_or_enter_meta()
        # Without `assign`, so that the variable stays the one that an optimizer holds.
        super()._load_from_state_dict(
            state_dict, prefix, {}, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _without_tables(self) -> dict[str, Any]:
        self._follow_loaders()
        state = super().__getstate__()
        ours = state.pop("_table_modules")
        state[SUBMODULES_KEY] = {
            name: each for name, each in submodules_of(self).items() if name not in ours
        }
        del state["_tables"], state["_watch"]
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy holds its tables in memory, and has no queue or gradients."""
        other = memo[id(self)] = type(self).__new__(type(self))
        other.__dict__.update(copy.deepcopy(self._without_tables(), memo))
        other._hold(copy.deepcopy(self._tables, memo))
        other._follow_loaders()
        return other

    def __copy__(self) -> Self:
        shallow = type(self).__new__(type(self))
        shallow.__dict__.update(self.__dict__)
        return shallow

    def __getstate__(self) -> dict[str, Any]:
        if self._tables.group is not None:
            raise TypeError("an Embedding with a process group cannot be pickled; use state_dict")
        tables = self._tables
        return self._without_tables() | {
            "features": in_memory(tables.features),
            "optimizer": tables.optimizer,
            "_queue_depth": tables.queue_depth,
            "_activation_dtype": tables.activation_dtype,
            "_engine": tables.engine.state(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        features, optimizer, stored = map(state.pop, ("features", "optimizer", "_engine"))
        queue_depth, dtype = state.pop("_queue_depth", 1), state.pop("_activation_dtype")
        super().__setstate__(state)
        with torch.random.fork_rng(devices=[]):
            tables = Tables(in_memory(features), optimizer, None, torch.device("meta"), queue_depth)
        if not self.variable.is_meta:
            load_state(tables, dict(stored), assign=True)
        tables.to(self.variable.device, dtype)
        self._hold(tables)
        bind(self.variable, tables)

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RuntimeError(
            "Embedding: DataParallel cannot replicate the tables. Run one process for each device, "
            "with DistributedDataParallel and a process_group."
        )
