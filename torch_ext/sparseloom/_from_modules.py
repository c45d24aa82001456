"""The configuration that stands for ``nn.Embedding`` and ``nn.EmbeddingBag`` modules."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from sparseloom._table_config import FeatureConfig, TableConfig

Modules = Mapping[str, nn.Module] | nn.ModuleDict


def features_like(modules: Modules) -> dict[str, FeatureConfig]:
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
        features[name] = FeatureConfig(shared, pooled=pooled, rows_are_bags=pooled)
    return features


def placement_of(modules: Modules) -> tuple[torch.device, torch.dtype | None]:
    """The modules' device. If all have one 16-bit dtype, the activations must have it too."""
    weights = [weight for module in modules.values() for weight in module.parameters()]
    if not weights:
        return torch.get_default_device(), None
    dtype = weights[0].dtype
    is_narrow = dtype.itemsize == 2 and all(weight.dtype == dtype for weight in weights)
    return weights[0].device, dtype if is_narrow else None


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
    padding = module.padding_idx
    reads_padding = isinstance(module, nn.Embedding) and padding is not None
    if reads_padding and not module.weight.is_meta and module.weight[padding].any():
        raise ValueError(
            f'from_modules: the padding row of "{name}" is not zero, but sl.Embedding would read '
            "it as zeros. Zero it first, or set padding_idx to None."
        )
    return TableConfig(
        module.num_embeddings,
        module.embedding_dim,
        combiner=mode,
        name=name,
        initializer=module.weight,
        dtype=module.weight.dtype,
        frozen=not module.weight.requires_grad,
        padding_id=padding,
    )
