"""TPU-style embeddings: a thin module around the C++ engine."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from sparseloom import optim
from sparseloom._attach import Attachment
from sparseloom._bags import Bags, to_engine_inputs
from sparseloom._from_modules import features_like, placed_like
from sparseloom._library import ops
from sparseloom._mapped import MappedTable, Share
from sparseloom._state_dict import AnyAttribute, has_slots, state_of, take_parts
from sparseloom._table_config import (
    FeatureConfig,
    Initializer,
    TableConfig,
    engine_settings,
    feature_settings,
)

Features = Mapping[str, Tensor | Bags]


class QuantizedTable(NamedTuple):
    """A table as ``offset + scale * codes``. No element is off by more than ``scale / 2``."""

    codes: Tensor  # [rows, dim], int8
    scale: Tensor  # [rows], float32
    offset: Tensor  # [rows], float32

    def dequantize(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.offset[rows].unsqueeze(-1) + self.scale[rows].unsqueeze(-1) * self.codes[rows]


class Traffic(NamedTuple):
    """The bytes that one rank has sent to the others since the module was made."""

    ids: int
    activations: int  # the rows that others asked for
    gradients: int  # with their ids
    control: int  # counts, flags and norms


class Embedding(nn.Module):
    """Embedding tables with their optimizers, in the style of TensorFlow's ``TPUEmbedding``.

    Backward collects the activations' gradients, and ``apply_gradients`` updates the rows that they
    came from. The only parameter is the one-element ``variable``. Its gradient stands for the
    collected ones: scaling or clearing it scales or drops them.

    Args:
        features: The configuration of each input, by name.
        optimizer: For every table that names none; ``SGD()`` by default.
        process_group: Spreads the tables over its ranks, each of which then passes its own part of
            the batch. Construction, lookups, ``apply_gradients`` and ``clip_grad_norm_`` become
            collective, and gradients are averaged over the ranks.
        print_plan: Whether the group's rank 0 writes ``plan`` to standard error.
    """

    process_group: ProcessGroup | None = None
    _any_attribute = AnyAttribute()

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        optimizer: optim.Optimizer | None = None,
        *,
        process_group: ProcessGroup | None = None,
        print_plan: bool = True,
    ):
        super().__init__()
        if not isinstance(process_group, ProcessGroup | None):
            raise TypeError(
                "Embedding: process_group must be a torch.distributed group that this process "
                f"belongs to, but is {process_group!r}"
            )
        self.process_group = process_group
        for name, feature in features.items():
            if not isinstance(getattr(feature, "table", None), TableConfig):
                raise TypeError(
                    f'Embedding: feature "{name}" must be a FeatureConfig of a TableConfig'
                )
        # Copies, so that they can follow the module's state and let go of pretrained weights.
        tables = {feature.table: replace(feature.table) for feature in features.values()}
        self.features = {name: replace(f, table=tables[f.table]) for name, f in features.items()}
        self.optimizer = optim.SGD() if optimizer is None else optimizer
        self._rate_factor = 1.0
        self._activation_dtype: torch.dtype | None = None
        self._attachment: weakref.ref[Attachment] | None = None
        self._start_engine()
        self.variable = nn.Parameter(self._engine.variable().detach())
        self._engine.set_variable(self.variable)
        if print_plan and process_group is not None and process_group.rank() == 0:
            print(self.plan, file=sys.stderr)

    def _start_engine(self) -> None:
        tables = list(dict.fromkeys(feature.table for feature in self.features.values()))
        settings = [engine_settings(table, self._optimizer_of(table)) for table in tables]
        features = [feature_settings(n, f, tables.index(f.table)) for n, f in self.features.items()]
        for table, setting in zip(tables, settings, strict=True):
            # Thawed at first, so that a file's slots are initialised whatever comes.
            setting["frozen"] &= table.path is None
        group = self.process_group
        if group is not None and any(callable(table.initializer) for table in tables):
            raise ValueError(
                "Embedding: with a process group, an initializer must be an Initializer or a "
                "tensor, since a function would need the whole table on one rank"
            )
        planned = (
            ops._planned_rows(settings, features, group.size()) if group else [[]] * len(tables)
        )
        files: dict[TableConfig, MappedTable] = {}
        try:
            for table, setting, rows in zip(tables, settings, planned, strict=True):
                if table.path is not None:
                    share = Share(group.rank(), len(rows), *rows[group.rank()]) if group else None
                    file = files[table] = MappedTable(table, self._optimizer_of(table), share)
                    setting.update(memory=file.tensors, memory_is_initialized=not file.is_new)
            if len({file.path.resolve() for file in files.values()}) < len(files):
                raise ValueError("Embedding: two tables cannot be mapped to the same path")
            self._engine = torch.classes.sparseloom.Embedding(
                settings, features, group.boxed() if group else None
            )
            self.tables = dict(zip(self._engine.table_names(), tables, strict=True))
            self._rows_by_rank = dict(zip(self.tables, planned, strict=True))
            for name, table in self.tables.items():
                self._engine.set_frozen(name, bool(table.frozen))
                if callable(table.initializer) and (table not in files or files[table].is_new):
                    _fill(self.table(name), table.initializer)
                if not isinstance(table.initializer, Initializer):
                    table.initializer = None
            for file in files.values():
                file.publish()
        finally:
            for file in files.values():
                file.discard()

    def _optimizer_of(self, table: TableConfig) -> optim.Optimizer:
        return self.optimizer if table.optimizer is None else table.optimizer

    @staticmethod
    def from_modules(
        modules: Mapping[str, nn.Module] | nn.ModuleDict,
        optimizer: optim.Optimizer | None = None,
        *,
        process_group: ProcessGroup | None = None,
    ) -> "Embedding":
        """Copies ``nn.Embedding`` and ``nn.EmbeddingBag`` modules, given by the name of a feature.

        Modules that share their weight share a table, which is named after the first of them.
        """
        features = features_like(modules)
        embedding = Embedding(features, optimizer, process_group=process_group)
        return placed_like(modules, embedding)

    @_disable_dynamo
    def forward(self, features: Features) -> dict[str, Tensor]:
        """The activations of the given features, which may be any of the configured ones."""
        self._check_for_divergence()
        found = self._engine.forward(self.variable, self.training, *self._inputs(features))
        return self._in_order(found)

    @_disable_dynamo
    def enqueue(self, features: Features) -> None:
        """Checks and copies a batch, and groups its ids in the background.

        With a process group, the ids then travel until ``dequeue`` needs them.
        """
        self._engine.enqueue(self.variable, self.training, *self._inputs(features))

    @_disable_dynamo
    def dequeue(self) -> dict[str, Tensor]:
        """The activations of the oldest enqueued batch, from the tables as they are now."""
        self._check_for_divergence()
        return self._in_order(self._engine.dequeue(self.variable, self.training))

    def _inputs(self, features: Features) -> tuple[Any, Any]:
        try:
            return to_engine_inputs(features)
        except Exception as error:
            self._engine.refuse_batch(str(error))  # The other ranks are waiting for ours.
            raise

    def _check_for_divergence(self) -> None:
        if (
            DistributedDataParallel._active_ddp_module is not None
            and self.process_group is None
            and self.training
            and torch.is_grad_enabled()
            and self.variable.requires_grad
            and not all(table.frozen for table in self.tables.values())
        ):
            raise RuntimeError(
                "Embedding: DistributedDataParallel does not see the tables, so each rank would "
                "train its own. Pass process_group=torch.distributed.group.WORLD to sl.Embedding."
            )

    def _in_order(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: found[name] for name in self.features if name in found}

    @_disable_dynamo
    def apply_gradients(self) -> None:
        """One fused update of the rows that were touched.

        If a gradient is not finite, this drops them all, changes nothing and raises.
        """
        optimizers = {name: self._optimizer_of(table) for name, table in self.tables.items()}
        rates = optim._next_rates(optimizers, self._step_count, self._rate_factor)
        self._engine.apply_gradients(rates)

    def _step_count(self, name: str) -> int:
        """Apart, since finding an engine's method is slow and only schedules need this one."""
        return self._engine.step_count(name)

    @_disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the collected gradients."""
        self._engine.zero_grad(set_to_none)

    def attach(self, optimizer: torch.optim.Optimizer, follow_scheduler: bool = True) -> Attachment:
        """Makes the optimizer's ``step`` apply our gradients, and its ``zero_grad`` drop them.

        This replaces any earlier attachment, and adds ``variable`` to the optimizer if it is not
        there. With ``follow_scheduler``, each table's constant learning rate changes by the same
        factor as the optimizer's.
        """
        return Attachment(self, optimizer, follow_scheduler)

    def table(self, name: str) -> Tensor:
        """The ``[rows, dim]`` weights, writable in place. Refuses a sharded table."""
        return self._engine.table(name)

    def table_ids(self, name: str) -> Tensor:
        """The id of each row of a dynamic table."""
        return self._engine.table_ids(name)

    def is_sharded(self, name: str) -> bool:
        """Whether the table is split by rows or whole on one rank."""
        return self._engine.is_sharded(name)

    def local_shard(self, name: str) -> Tensor:
        """The rows that this rank holds, which may be all or none, writable in place."""
        return self._engine.local_shard(name)

    def local_ids(self, name: str) -> Tensor:
        """For each row of ``local_shard``, its row in the whole table, or its id if dynamic."""
        return self._engine.local_ids(name)

    @property
    def plan(self) -> str:
        """Where each table lives. Empty without a process group."""
        return self._engine.plan()

    @property
    def bytes_sent(self) -> Traffic:
        return Traffic(*self._engine.bytes_sent())

    def set_frozen(self, name: str, frozen: bool = True) -> None:
        self._engine.set_frozen(name, frozen)
        self.tables[name].frozen = frozen

    def export_int8(self, name: str) -> QuantizedTable:
        """The table for serving, with one scale and one offset for each row."""
        return QuantizedTable(*self._engine.export_int8(name))

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: {len(self.local_shard(name))} x {table.dim}"
            f"{' on this rank' if self.is_sharded(name) else ''}, {self._optimizer_of(table).name}"
            for name, table in self.tables.items()
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Embedding":
        # `fn` is opaque, so what it does to two small tensors tells what was asked for.
        narrow, wide = (
            fn(torch.empty(1, dtype=dtype, device=self.variable.device))
            for dtype in (torch.float32, torch.float64)
        )
        converts = narrow.dtype == wide.dtype
        self._engine.to(narrow, converts)
        if converts:
            self._activation_dtype = narrow.dtype
            for table in self.tables.values():
                table.dtype = narrow.dtype
        if narrow.is_cpu and narrow.is_shared():
            state = self._engine.state()
            for name, table in self.tables.items():
                if table.path is None and not table.dynamic:
                    for key in (key for key in state if key.rpartition(".")[0] == name):
                        state[key].share_memory_()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in state_of(self).items()})

    def _fqn_modifiers(self) -> dict[str, str]:
        names = ["version", *(name.partition(".")[0] for name in self.tables)]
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
        try:
            parts = take_parts(self, state_dict, prefix, missing_keys)
            self._engine.load_parts(parts, local_metadata.get("assign_to_params_buffers", False))
        except RuntimeError as error:
            error_msgs.append(str(error))
        # The variable keeps its identity, which an attached optimizer relies on.
        super()._load_from_state_dict(
            state_dict, prefix, {}, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds its tables in memory, and has no queue, gradients or attachment."""
        if self.process_group is not None:
            raise TypeError(
                "an Embedding with a process group cannot be copied or pickled; use state_dict"
            )
        detached = {"_attachment": None, "_rate_factor": 1.0}
        return {**super().__getstate__(), **detached, "_engine": self._engine.state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored = self.__dict__.pop("_engine")
        # Starting thawed gives a frozen table the slots that it had, if it had any.
        originals = self.tables
        blanks = {
            table: replace(
                table,
                initializer=table.initializer if table.dynamic else Initializer("constant"),
                frozen=table.frozen and not has_slots(stored, name, self._optimizer_of(table)),
                on_host=table.on_host or table.path is not None,
                path=None,
            )
            for name, table in originals.items()
        }
        self.features = {n: replace(f, table=blanks[f.table]) for n, f in self.features.items()}
        with torch.random.fork_rng(devices=[]):
            self._start_engine()
        self._engine.load_parts([stored], True)
        for name, table in originals.items():
            self.set_frozen(name, table.frozen)
        like = torch.empty(0, dtype=self._activation_dtype, device=self.variable.device)
        self._engine.to(like, self._activation_dtype is not None)
        self._engine.set_variable(self.variable)

    def __copy__(self) -> "Embedding":
        shallow = Embedding.__new__(Embedding)
        shallow.__dict__.update(self.__dict__)
        return shallow

    def __del__(self) -> None:
        # The engine must not be the last to hold the group: torch 2.11 would wait for the group's
        # threads without releasing the GIL, which they may need.
        if self.process_group is not None:
            self.__dict__.pop("_engine", None)


def _fill(weights: Tensor, initializer: Callable[[Tensor], object]) -> None:
    with torch.no_grad():
        result = initializer(weights)
        if isinstance(result, Tensor) and result is not weights:
            weights.copy_(result)


@_disable_dynamo
def clip_grad_norm_(
    model: nn.Module | Iterable[nn.Module], max_norm: float, norm_type: float = 2.0
) -> Tensor:
    """Clips dense gradients and merged table rows to one joint norm, which it returns."""
    modules = [model] if isinstance(model, nn.Module) else list(model)
    if not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError("clip_grad_norm_: model must be a module, since tables are not parameters")
    whole = nn.ModuleList(modules)
    engines = [module._engine for module in whole.modules() if isinstance(module, Embedding)]
    return ops._clip_grad_norm(list(whole.parameters()), engines, float(max_norm), float(norm_type))
