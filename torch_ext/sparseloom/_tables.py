"""The C++ engine of one ``Embedding``, with the settings and files that it was made from."""

import copy
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from sparseloom import optim
from sparseloom._library import ops
from sparseloom._mapped import Share, mapped_tables
from sparseloom._schedule import Group, rate_factor, refuse_frozen_schedule
from sparseloom._table_config import (
    FeatureConfig,
    TableConfig,
    engine_settings,
    feature_settings,
)
from sparseloom._writer_lock import writing

NEEDS_GROUP = (
    "Embedding: {} does not reach the tables, so each rank would train its own. "
    "Pass process_group=torch.distributed.group.WORLD to sl.Embedding."
)


OptimizerRef = weakref.ref[torch.optim.Optimizer]


@dataclass
class Loop:
    """What a module has seen of the loop that trains it."""

    follows_scheduler: bool = True
    attached: OptimizerRef | None = None
    # The rest is since the last update, and starts with who made that.
    updated_by: OptimizerRef | None = None
    leader: OptimizerRef | None = None  # whose schedule the next update by hand follows
    was_looked_up: bool = False  # for training
    was_evaluated: bool = False  # in eval mode, but with grad mode on
    is_scaled: bool = False  # by a GradScaler that has not unscaled the gradients yet
    found_inf: Tensor | None = None  # from the GradScaler that has unscaled the gradients

    def start_next_step(self) -> None:
        self.updated_by = self.leader = self.found_inf = None
        self.was_looked_up = self.was_evaluated = self.is_scaled = False


class Tables:
    """What a module shares with its submodules and its variable. It keeps none of them alive,
    so that the tables' memory is freed as soon as the module goes."""

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        optimizer: optim.Optimizer,
        group: ProcessGroup | None,
        device: torch.device,
        queue_depth: int,
    ):
        # Copies, so that they can follow the module's state and let go of pretrained weights.
        copies = {feature.table: replace(feature.table) for feature in features.values()}
        self.features = {name: replace(f, table=copies[f.table]) for name, f in features.items()}
        self.optimizer = optimizer
        self.group = group
        self.queue_depth = queue_depth
        self.activation_dtype: torch.dtype | None = None
        self._forget_training_loop()
        self._start_engine(list(copies.values()), device)

    def _forget_training_loop(self) -> None:
        self.follow_loaders: Callable[[], Callable[[], None] | None] = lambda: None  # the module's
        self.loop = Loop()

    def _start_engine(self, tables: list[TableConfig], device: torch.device) -> None:
        group = self.group
        if group is not None and any(callable(table.initializer) for table in tables):
            raise ValueError(
                "Embedding: with a process group, an initializer must be an Initializer or a "
                "tensor, since a function would need the whole table on one rank"
            )
        settings = [engine_settings(table, self.optimizer_of(table), device) for table in tables]
        features = [feature_settings(n, f, tables.index(f.table)) for n, f in self.features.items()]
        for table, setting in zip(tables, settings, strict=True):
            # Thawed at first, so that a file's slots are initialised whatever comes.
            setting["frozen"] &= table.path is None
        planned = (
            ops._planned_rows(settings, features, group.size()) if group else [[]] * len(tables)
        )
        wanted = [
            (table, self.optimizer_of(table), Share.of(group, rows) if group else None)
            for table, rows in zip(tables, planned, strict=True)
            if table.path is not None
        ]
        with mapped_tables(wanted) as files:
            for table, file in files.items():
                memory = {"memory": file.tensors, "memory_is_initialized": not file.is_new}
                settings[tables.index(table)].update(memory)
            self.engine = torch.classes.sparseloom.Embedding(
                settings, features, group.boxed() if group else None, device, self.queue_depth
            )
            self.variable: Tensor = self.engine.variable()
            self.configs = dict(zip(self.engine.table_names(), tables, strict=True))
            self.rows_by_rank = dict(zip(self.configs, planned, strict=True))
            self.files = {name: files[t] for name, t in self.configs.items() if t in files}
            for name, table in self.configs.items():
                self.engine.set_frozen(name, bool(table.frozen))
                if isinstance(table.initializer, Tensor):
                    table.initializer = None
            self._fill(n for n in self.configs if n not in self.files or self.files[n].is_new)
        if group is not None and self.files:
            self._check_that_files_agree()

    def _check_that_files_agree(self) -> None:
        """A rank that lost its peer in an update may have stayed a step behind the others."""
        assert self.group is not None
        steps: list[Any] = [None] * self.group.size()
        own = {name: self.engine.step_count(name) for name in self.files}
        torch.distributed.all_gather_object(steps, own, self.group)
        for name, file in self.files.items():
            found = [each[name] for each in steps]
            if len(set(found)) > 1 and not self.configs[name].accept_interrupted:
                raise RuntimeError(
                    f"{file.path} and the other ranks' files are at different steps: {found}. To "
                    "load a checkpoint over them, give their TableConfig accept_interrupted=True."
                )

    def _fill(self, names: Iterable[str]) -> None:
        """Runs the initializers that are functions."""
        for name in names:
            function = self.configs[name].initializer
            if callable(function) and not (weights := self.engine.table(name)).is_meta:
                _fill(weights, function)

    def optimizer_of(self, table: TableConfig) -> optim.Optimizer:
        return self.optimizer if table.optimizer is None else table.optimizer

    def is_whole(self, name: str) -> bool:
        return not (self.configs[name].dynamic or self.engine.is_sharded(name))

    def is_plain(self, name: str) -> bool:
        return self.is_whole(name) and name not in self.files

    def has_thawed_table(self) -> bool:
        return not all(table.frozen for table in self.configs.values())

    def set_frozen(self, name: str, frozen: bool) -> None:
        self.engine.set_frozen(name, frozen)
        self.configs[name].frozen = frozen

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        was_meta = self.variable.is_meta
        self.engine.to(torch.empty(0, dtype=dtype, device=device), dtype is not None)
        self.variable = self.engine.variable()
        if dtype is not None:
            self.activation_dtype = dtype
            for table in self.configs.values():
                table.dtype = dtype
        if was_meta:
            self._fill(name for name in self.configs if name not in self.files)

    def share_memory(self) -> None:
        for name, table in self.configs.items():
            if table.path is None and not table.dynamic:
                for tensor in self.engine.table_state(name).values():
                    tensor.share_memory_()

    def restart(self) -> None:
        for file in self.files.values():
            if file.lock.is_held:
                raise RuntimeError(
                    f"Embedding.reset_parameters would erase what was trained in {file.path}. "
                    "To start again, delete that file and make a new module."
                )
        self.engine.reset_parameters()
        self._fill(name for name in self.configs if name not in self.files)

    def writing(self, names: Iterable[str]) -> AbstractContextManager[None]:
        """Around a change to these tables, so that their files show if it was cut short."""
        return writing([self.files[name].lock for name in names]) if self.files else nullcontext()

    def follow_module(self) -> None:
        if follow_loaders := self.follow_loaders():
            follow_loaders()

    def group_in(self, optimizer: torch.optim.Optimizer) -> Group | None:
        """The parameter group that holds the variable."""
        groups = optimizer.param_groups
        return next((g for g in groups if any(p is self.variable for p in g["params"])), None)

    def apply_gradients(self, optimizer: torch.optim.Optimizer | None) -> None:
        """At the rate that the optimizer's schedule has reached."""
        self.follow_module()
        group = self.group_in(optimizer) if optimizer and self.loop.follows_scheduler else None
        optimizers = {name: self.optimizer_of(table) for name, table in self.configs.items()}
        factor, factor_on_gpu = 1.0 if group is None else rate_factor(group), None
        if self.variable.is_cuda:
            has_functions = any(callable(each.learning_rate) for each in optimizers.values())
            if torch.cuda.is_current_stream_capturing():
                refuse_frozen_schedule(group, has_functions)
            if isinstance(factor, Tensor) and not has_functions:
                factor, factor_on_gpu = 1.0, factor
        rates = optim._next_rates(optimizers, self._step_count, float(factor))
        self.loop.start_next_step()
        with self.writing(name for name in self.files if not self.configs[name].frozen):
            self.engine.apply_gradients(rates, factor_on_gpu)

    def _step_count(self, name: str) -> int:
        """Apart, since finding an engine's method is slow and only schedules need this one."""
        return self.engine.step_count(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tables":
        """The copy holds its tables in memory, and shares the process group."""
        other = copy.copy(self)
        other.engine = self.engine.clone()
        other.variable = other.engine.variable()
        other.features, other.optimizer = copy.deepcopy((self.features, self.optimizer), memo)
        other.configs = copy.deepcopy(self.configs, memo)
        other.files = {}
        for name in self.files:
            other.configs[name].path, other.configs[name].on_host = None, True
        other._forget_training_loop()
        return other

    def __del__(self) -> None:
        # The engine must not be the last to hold the group: torch 2.11 would wait for the group's
        # threads without releasing the GIL, which they may need.
        self.__dict__.pop("engine", None)


def _fill(weights: Tensor, initializer: Callable[[Tensor], object]) -> None:
    with torch.no_grad():
        result = initializer(weights)
        if isinstance(result, Tensor) and result is not weights:
            weights.copy_(result)
