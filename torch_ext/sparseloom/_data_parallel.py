"""How an ``Embedding`` lives inside ``DistributedDataParallel``."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from sparseloom._table_module import TableModule
from sparseloom._tables import NEEDS_GROUP


@functools.cache
def watch_wrappers() -> None:
    """A module cannot see what wraps it, so this sees the wrapper take hold of its model."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not isinstance(parent, DistributedDataParallel) or name != "module" or child is None:
        return
    if found := list(_tables_in(child)):
        parent.parameters_to_ignore.update(key for key, table in found if table.is_on_host)
        parent.register_forward_pre_hook(functools.partial(_before_forward, found))


def _tables_in(model: nn.Module) -> Iterator[tuple[str, TableModule]]:
    for path, module in model.named_modules():
        if isinstance(module, TableModule):
            yield f"{path}.weight", module


@_disable_dynamo
def _before_forward(
    found: list[tuple[str, TableModule]], wrapper: DistributedDataParallel, _inputs: Any
) -> None:
    # Like parameters, whole tables are broadcast as the wrapper is made, and not at each step.
    if not wrapper.parameters_to_ignore.issuperset(keys := [key for key, _ in found]):
        wrapper.parameters_to_ignore.update(keys)
        wrapper._assign_modules_buffers()
    if wrapper.process_group.size() > 1 and torch.is_grad_enabled():
        for _, table in found:
            if table.trains_alone:
                raise RuntimeError(NEEDS_GROUP.format("DistributedDataParallel"))
