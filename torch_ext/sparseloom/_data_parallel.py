"""How an ``Embedding`` lives inside ``DistributedDataParallel`` and FSDP."""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from sparseloom._table_module import TableModule
from sparseloom._tables import NEEDS_GROUP, Tables
from sparseloom._torch_private import disable_dynamo, list_buffers_again, running_data_parallel

_tables_by_wrapper: weakref.WeakKeyDictionary[nn.Module, list[TableModule]] = (
    weakref.WeakKeyDictionary()
)


def check_wrappers(tables: Tables, is_under_fsdp: bool, variable: Tensor | None) -> None:
    """Before a lookup that trains. ``variable`` is the one that the module now shows."""
    if is_under_fsdp and (variable is not tables.variable or tables.group is None):
        raise RuntimeError(
            "Embedding: FSDP does not reach the tables, which shard themselves. Pass "
            "process_group=torch.distributed.group.WORLD to sl.Embedding, and "
            "ignored_params={embedding.variable} to fully_shard."
        )
    if tables.group is None and (wrapper := running_data_parallel()):
        _refuse_several_ranks(wrapper)


def _refuse_several_ranks(wrapper: DistributedDataParallel) -> None:
    if wrapper.process_group.size() > 1:
        raise RuntimeError(NEEDS_GROUP.format("DistributedDataParallel"))


@functools.cache
def watch_wrappers() -> None:
    """A module cannot see what wraps it, so this sees the wrapper take hold of its model."""
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    is_wrapping = isinstance(parent, DistributedDataParallel) and name == "module"
    if is_wrapping and child is not None and (found := _tables_in(child)):
        wrapper: Any = parent
        wrapper.parameters_to_ignore.update(key for key in found if found[key].is_on_host)
        wrapper.register_forward_pre_hook(_before_forward)


def _tables_in(model: nn.Module) -> dict[str, TableModule]:
    """By the names of their buffers."""
    modules = model.named_modules()
    return {f"{path}.weight": each for path, each in modules if isinstance(each, TableModule)}


@disable_dynamo
def _before_forward(wrapper: DistributedDataParallel, _inputs: Any) -> None:
    if wrapper not in _tables_by_wrapper:
        # Like parameters, whole tables are broadcast as the wrapper is made, and not at each step.
        found = _tables_in(wrapper.module)
        wrapper.parameters_to_ignore.update(found)
        list_buffers_again(wrapper)
        _tables_by_wrapper[wrapper] = list(found.values())
    # With `prefetch`, the lookup itself is outside the wrapper.
    if torch.is_grad_enabled() and any(each.trains_alone for each in _tables_by_wrapper[wrapper]):
        _refuse_several_ranks(wrapper)
