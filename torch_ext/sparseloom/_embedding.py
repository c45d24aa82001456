"""TPU-style embeddings: a thin module around the C++ engine."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from sparseloom import optim
from sparseloom._attach import Attachment
from sparseloom._bags import Bags, to_engine_inputs
from sparseloom._library import ops
from sparseloom._mapped import MappedTable
from sparseloom._table_config import FeatureConfig, Initializer, TableConfig, engine_settings

Features = Mapping[str, Tensor | Bags]

# Without this, torch.compile would merge two equal deposits into one.
_library = torch.library.Library("sparseloom", "FRAGMENT")
_library._register_effectful_op(
    "sparseloom::_deposit_gradient", torch._library.effects.EffectType.ORDERED
)


def tpu_embedding_activations(
    embedding_variable: Tensor, sliced_activations: Tensor, table_id: int, lookup_id: int
) -> Tensor:
    """A copy of ``sliced_activations``, whose gradient backward leaves for ``take_gradients``."""
    return ops.tpu_embedding_activations(
        embedding_variable, sliced_activations, table_id, lookup_id
    )


@_disable_dynamo
def take_gradients(variable: Tensor) -> dict[tuple[int, int], Tensor]:
    """Returns and clears what backward collected for a variable, by ``(table_id, lookup_id)``."""
    keys, gradients = ops._take_gradients(variable)
    return {(keys[2 * i], keys[2 * i + 1]): gradient for i, gradient in enumerate(gradients)}


class QuantizedTable(NamedTuple):
    """A table as ``offset + scale * codes``. No element is off by more than ``scale / 2``."""

    codes: Tensor  # [rows, dim], int8
    scale: Tensor  # [rows], float32
    offset: Tensor  # [rows], float32

    def dequantize(self, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.offset[rows].unsqueeze(-1) + self.scale[rows].unsqueeze(-1) * self.codes[rows]


class Embedding(nn.Module):
    """Embedding tables with their optimizers, in the style of TensorFlow's ``TPUEmbedding``.

    Backward collects the activations' gradients, and ``apply_gradients`` updates the rows that they
    came from. The only parameter is the one-element ``variable``. Its gradient stands for the
    collected ones: scaling or clearing it scales or drops them.

    Args:
        features: The configuration of each input, by name.
        optimizer: For every table that names none; ``SGD()`` by default.
    """

    def __init__(
        self, features: Mapping[str, FeatureConfig], optimizer: optim.Optimizer | None = None
    ):
        super().__init__()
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
        self._attachment: Attachment | None = None
        self._start_engine()
        self.variable = nn.Parameter(self._engine.variable().detach())
        self._engine.set_variable(self.variable)

    def _start_engine(self) -> None:
        tables = list(dict.fromkeys(feature.table for feature in self.features.values()))
        settings = [engine_settings(table, self._optimizer_of(table)) for table in tables]
        features = [
            (name, tables.index(feature.table), feature.max_sequence_length, bool(feature.pooled))
            for name, feature in self.features.items()
        ]
        files: dict[TableConfig, MappedTable] = {}
        try:
            for table, setting in zip(tables, settings, strict=True):
                if table.path is not None:
                    file = files[table] = MappedTable(table, self._optimizer_of(table))
                    # Thawed at first, so that the file's slots are initialised whatever comes.
                    setting.update(
                        memory=file.tensors, memory_is_initialized=not file.is_new, frozen=False
                    )
            if len({file.path.resolve() for file in files.values()}) < len(files):
                raise ValueError("Embedding: two tables cannot be mapped to the same path")
            self._engine = torch.classes.sparseloom.Embedding(settings, features)
            self.tables = dict(zip(self._engine.table_names(), tables, strict=True))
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
        modules: Mapping[str, nn.Module] | nn.ModuleDict, optimizer: optim.Optimizer | None = None
    ) -> "Embedding":
        """Copies ``nn.Embedding`` and ``nn.EmbeddingBag`` modules, given by the name of a feature.

        Modules that share their weight share a table, which is named after the first of them.
        """
        tables: dict[Tensor, TableConfig] = {}
        features: dict[str, FeatureConfig] = {}
        for name, module in modules.items():
            table = _table_like(name, module)
            assert isinstance(table.initializer, Tensor)
            shared = tables.setdefault(table.initializer, table)
            pooled = isinstance(module, nn.EmbeddingBag)
            others = [f for f in features.values() if f.table is shared and f.pooled]
            if shared.padding_id != table.padding_id or (
                pooled and others and shared.combiner != table.combiner
            ):
                raise ValueError(
                    f'from_modules: "{name}" shares its weight with "{shared.name}", '
                    "but differs in mode or padding_idx"
                )
            shared.combiner = table.combiner if pooled else shared.combiner
            features[name] = FeatureConfig(shared, pooled=pooled)
        embedding = Embedding(features, optimizer)
        return embedding.to(next(iter(tables)).device) if tables else embedding

    @_disable_dynamo
    def forward(self, features: Features) -> dict[str, Tensor]:
        """The activations of the given features, which may be any of the configured ones."""
        found = self._engine.forward(self.variable, self.training, *to_engine_inputs(features))
        return self._in_order(found)

    @_disable_dynamo
    def enqueue(self, features: Features) -> None:
        """Checks and copies a batch, and groups its ids in the background."""
        self._engine.enqueue(self.variable, self.training, *to_engine_inputs(features))

    @_disable_dynamo
    def dequeue(self) -> dict[str, Tensor]:
        """The activations of the oldest enqueued batch, from the tables as they are now."""
        return self._in_order(self._engine.dequeue(self.variable, self.training))

    def _in_order(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: found[name] for name in self.features if name in found}

    @_disable_dynamo
    def apply_gradients(self) -> None:
        """One fused update of the rows that were touched.

        If a gradient is not finite, this drops them all, changes nothing and raises.
        """
        step_count = self._engine.step_count
        rates = [
            self._optimizer_of(table)._rate(partial(step_count, name), self._rate_factor)
            for name, table in self.tables.items()
        ]
        self._engine.apply_gradients(rates)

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
        if self._attachment is not None:
            self._attachment.remove()
        self._attachment = Attachment(self, optimizer, follow_scheduler)
        return self._attachment

    def table(self, name: str) -> Tensor:
        """The ``[rows, dim]`` weights, writable in place."""
        return self._engine.table(name)

    def table_ids(self, name: str) -> Tensor:
        """The id of each row of a dynamic table."""
        return self._engine.table_ids(name)

    def set_frozen(self, name: str, frozen: bool = True) -> None:
        self._engine.set_frozen(name, frozen)
        self.tables[name].frozen = frozen

    def export_int8(self, name: str) -> QuantizedTable:
        """The table for serving, with one scale and one offset for each row."""
        return QuantizedTable(*self._engine.export_int8(name))

    def extra_repr(self) -> str:
        return "\n".join(
            f"{name}: {len(self.table(name))} x {table.dim}, {self._optimizer_of(table).name}"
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
        destination.update({prefix + key: value for key, value in self._engine.state().items()})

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
        state = self._engine.state()
        for key in state:
            if prefix + key in state_dict:
                state[key] = state_dict.pop(prefix + key)
            else:
                missing_keys.append(prefix + key)
        try:
            self._engine.load_state(state, local_metadata.get("assign_to_params_buffers", False))
        except RuntimeError as error:
            error_msgs.append(str(error))
        # The variable keeps its identity, which an attached optimizer relies on.
        super()._load_from_state_dict(
            state_dict, prefix, {}, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds its tables in memory, and has no queue, gradients or attachment."""
        return {**super().__getstate__(), "_engine": self._engine.state(), "_attachment": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        stored = self.__dict__.pop("_engine")
        # Starting thawed gives a frozen table the slots that it had, if it had any.
        originals = self.tables
        blanks = {
            table: replace(
                table,
                initializer=table.initializer if table.dynamic else Initializer("constant"),
                frozen=table.frozen
                and not any(
                    f"{name}.{s}" in stored for s in self._optimizer_of(table)._slot_is_rowwise
                ),
                on_host=table.on_host or table.path is not None,
                path=None,
            )
            for name, table in originals.items()
        }
        self.features = {n: replace(f, table=blanks[f.table]) for n, f in self.features.items()}
        with torch.random.fork_rng(devices=[]):
            self._start_engine()
        self._engine.load_state(stored, True)
        for name, table in originals.items():
            self.set_frozen(name, table.frozen)
        like = torch.empty(0, dtype=self._activation_dtype, device=self.variable.device)
        self._engine.to(like, self._activation_dtype is not None)
        self._engine.set_variable(self.variable)

    def __copy__(self) -> "Embedding":
        shallow = Embedding.__new__(Embedding)
        shallow.__dict__.update(self.__dict__)
        return shallow


def _fill(weights: Tensor, initializer: Callable[[Tensor], object]) -> None:
    with torch.no_grad():
        result = initializer(weights)
        if isinstance(result, Tensor) and result is not weights:
            weights.copy_(result)


def _table_like(name: str, module: nn.Module) -> TableConfig:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        raise TypeError(
            f'from_modules: "{name}" must be an nn.Embedding or nn.EmbeddingBag, '
            f"but is {type(module).__name__}"
        )
    mode = getattr(module, "mode", "mean")
    if mode == "max" or module.max_norm is not None or module.scale_grad_by_freq:
        raise ValueError(
            f'from_modules: "{name}" uses mode="max", max_norm or scale_grad_by_freq, '
            "which sl.Embedding does not have"
        )
    return TableConfig(
        module.num_embeddings,
        module.embedding_dim,
        combiner=mode,
        name=name,
        initializer=module.weight,
        dtype=module.weight.dtype,
        frozen=not module.weight.requires_grad,
        padding_id=module.padding_idx,
    )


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
