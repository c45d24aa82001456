"""TPU-style embeddings: a thin module around the C++ engine."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from sparseloom import _optimizer_step, optim
from sparseloom._bags import Bags, to_engine_inputs
from sparseloom._embedding_state import EmbeddingState
from sparseloom._from_modules import features_like, placement_of
from sparseloom._library import ops
from sparseloom._table_config import FeatureConfig, TableConfig
from sparseloom._tables import Tables
from sparseloom._to_torch import PlainEmbedding
from sparseloom._torch_private import disable_dynamo

Batch = TypeVar("Batch")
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


class Embedding(EmbeddingState):
    """Embedding tables with their optimizers, in the style of TensorFlow's ``TPUEmbedding``.

    Backward collects the activations' gradients. The step of any optimizer that holds the
    one-element ``variable``, or ``apply_gradients``, updates the rows that they came from. Each
    table is a submodule, whose ``weight`` is a buffer.

    Args:
        features: The configuration of each input, by name.
        optimizer: For every table that names none; ``SGD()`` by default.
        queue_depth: How many batches may be enqueued at once, and how far ``prefetch`` reads ahead.
        process_group: Spreads the tables over its ranks, each of which then passes its own part of
            the batch. Construction, lookups, clipping and updates become collective, and gradients
            are averaged over the ranks.
        print_plan: Whether the group's rank 0 writes ``plan`` to standard error.
    """

    def __init__(
        self,
        features: Mapping[str, FeatureConfig],
        optimizer: optim.Optimizer | None = None,
        *,
        queue_depth: int = 1,
        process_group: ProcessGroup | None = None,
        print_plan: bool = True,
    ):
        super().__init__()
        if not isinstance(process_group, ProcessGroup | None):
            raise TypeError(
                "Embedding: process_group must be a torch.distributed group that this process "
                f"belongs to, but is {process_group!r}"
            )
        if not isinstance(queue_depth, int):
            raise TypeError(f"Embedding: queue_depth must be an integer, but is {queue_depth!r}")
        for name, feature in features.items():
            if not isinstance(getattr(feature, "table", None), TableConfig):
                raise TypeError(
                    f'Embedding: feature "{name}" must be a FeatureConfig of a TableConfig'
                )
        optimizer = optim.SGD() if optimizer is None else optimizer
        device = torch.get_default_device()
        self._hold(Tables(features, optimizer, process_group, device, queue_depth))
        self._renew_variable(requires_grad=True)
        if print_plan and process_group is not None and process_group.rank() == 0:
            print(self.plan, file=sys.stderr)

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
        device, dtype = placement_of(modules)
        with device:
            return Embedding(features, optimizer, process_group=process_group).to(dtype=dtype)

    @property
    def features(self) -> dict[str, FeatureConfig]:
        return self._tables.features

    @property
    def tables(self) -> dict[str, TableConfig]:
        return self._tables.configs

    @property
    def optimizer(self) -> optim.Optimizer:
        return self._tables.optimizer

    @property
    def process_group(self) -> ProcessGroup | None:
        return self._tables.group

    @disable_dynamo
    def forward(self, features: Features) -> dict[str, Tensor]:
        """The activations of the given features, which may be any of the configured ones."""
        engine, training = self._start_lookup()
        return self._in_order(engine.forward(training, *self._inputs(features, training)))

    def prefetch(
        self, loader: Iterable[Batch], features: Callable[[Batch], Features] | None = None
    ) -> Iterator[tuple[Batch, dict[str, Tensor]]]:
        """Each of the loader's batches with its activations, while the next ones are prepared.

        ``features`` picks the ids out of a batch, if that holds more. The batches wait in the
        iterator, not in the module's queue, so a loop may be left or nested at any point.
        """
        prepared = ((each, self._prepare(features(each) if features else each)) for each in loader)
        waiting = deque(islice(prepared, self._tables.queue_depth))
        while waiting:
            batch, pending = waiting.popleft()
            activations = self._finish(pending)
            waiting.extend(islice(prepared, 1))
            yield batch, activations

    @disable_dynamo
    def _prepare(self, features: Any) -> Any:
        engine, training = self._start_lookup()
        return engine.prefetch(training, *self._inputs(features, training))

    @disable_dynamo
    def _finish(self, pending: Any) -> dict[str, Tensor]:
        engine, training = self._start_lookup()
        return self._in_order(engine.finish(training, pending))

    @disable_dynamo
    def enqueue(self, features: Features) -> None:
        """Checks and copies a batch, and groups its ids in the background.

        With a process group, the ids then travel until ``dequeue`` needs them.
        """
        engine, training = self._start_lookup()
        engine.enqueue(training, *self._inputs(features, training))

    @disable_dynamo
    def dequeue(self) -> dict[str, Tensor]:
        """The activations of the oldest enqueued batch, from the tables as they are now."""
        engine, training = self._start_lookup()
        return self._in_order(engine.dequeue(training))

    def clear_queue(self) -> None:
        """Drops the enqueued batches."""
        self._tables.engine.clear_queue()

    def _inputs(self, features: Features, training: bool) -> tuple[Any, Any]:
        try:
            return to_engine_inputs(features, self._rows_are_bags)
        except Exception as error:
            self._tables.engine.refuse_batch(training, str(error))  # The other ranks wait for ours.
            raise

    def _in_order(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: found[name] for name in self._tables.features if name in found}

    @disable_dynamo
    def apply_gradients(self) -> None:
        """One fused update of the rows that were touched, if no optimizer has made it yet.

        If a gradient is not finite, this drops them all, changes nothing and raises.
        """
        _optimizer_step.apply_by_hand(self._tables)

    @disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the collected gradients."""
        self._tables.engine.zero_grad(set_to_none)
        super().zero_grad(set_to_none)

    def attach(self, optimizer: torch.optim.Optimizer, follow_scheduler: bool = True) -> None:
        """Adds ``variable`` to the optimizer unless it is there, so that it steps the tables.

        Unless ``follow_scheduler`` is false, each table's constant learning rate is the peak of the
        optimizer's schedule. That is also so without this call.
        """
        self._follow_loaders()
        _optimizer_step.attach(self._tables, optimizer, follow_scheduler)

    def reset_parameters(self) -> None:
        """Starts the tables again under new seeds. Pretrained weights are not kept."""
        self._follow_loaders()
        self._tables.restart()

    def table(self, name: str) -> Tensor:
        """The ``[rows, dim]`` weights, writable in place. Refuses a sharded table."""
        return self._engine.table(name)

    def table_ids(self, name: str) -> Tensor:
        """The id of each row of a dynamic table."""
        return self._engine.table_ids(name)

    def is_sharded(self, name: str) -> bool:
        """Whether the table is split by rows or whole on one rank."""
        return self._tables.engine.is_sharded(name)

    def local_shard(self, name: str) -> Tensor:
        """The rows that this rank holds, which may be all or none, writable in place."""
        return self._engine.local_shard(name)

    def local_ids(self, name: str) -> Tensor:
        """For each row of ``local_shard``, its row in the whole table, or its id if dynamic."""
        return self._engine.local_ids(name)

    @property
    def plan(self) -> str:
        """Where each table lives. Empty without a process group."""
        return self._tables.engine.plan()

    @property
    def bytes_sent(self) -> Traffic:
        return Traffic(*self._tables.engine.bytes_sent())

    def set_frozen(self, name: str, frozen: bool = True) -> None:
        self._follow_loaders()
        self._tables.set_frozen(name, frozen)
        self._follow_engine()

    def export_int8(self, name: str) -> QuantizedTable:
        """The table for serving, with one scale and one offset for each row."""
        return QuantizedTable(*self._engine.export_int8(name))

    def to_torch(self) -> nn.Module:
        """A copy in torch's own operators, for ``torch.export`` and ONNX. Refuses sharded tables.

        It takes the same inputs, and bags as ``(ids, offsets)`` or ``(ids, offsets, weights)``.
        """
        self._follow_loaders()
        return PlainEmbedding(self._tables).train(self.training)

    def extra_repr(self) -> str:
        return f"features={list(self.features)}"


@disable_dynamo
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
