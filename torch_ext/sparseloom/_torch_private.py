"""The private names of torch that the package uses, so that a new torch has one file to break.

Apart from these, its modules override only the methods of ``nn.Module`` that move, save and load.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch import Tensor, nn
from torch._compile import _disable_dynamo as disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.optim import optimizer
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data._utils.collate import default_collate_fn_map

__all__ = ["default_collate_fn_map", "disable_dynamo", "pytree", "tree_leaves", "tree_map_only"]

check_when_known = torch._check
no_torch_function: Any = torch._C._disabled_torch_function_impl
UNSCALE_OP = "_amp_foreach_non_finite_check_and_unscale_"
FOREACH_PREFIX = "_foreach_"
SUBMODULES_KEY = "_modules"


def is_transforming() -> bool:
    """Whether a transform of ``torch.func`` is in progress."""
    return torch._C._are_functorch_transforms_active()


def version_of(tensor: Tensor) -> int:
    """How often it has been changed in place."""
    return tensor._version


# A module's own dictionaries, where an entry can change without the module's checks and hooks.
def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def submodules_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def is_under_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__


def running_data_parallel() -> Any:
    """The wrapper whose forward is in progress, if there is one."""
    return DistributedDataParallel._active_ddp_module


def list_buffers_again(wrapper: Any) -> None:
    wrapper._assign_modules_buffers()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def allow_foreach_on_gradients(kind: type[Tensor]) -> None:
    _foreach_utils._foreach_supported_types.append(kind)


def allow_foreach_on_parameters(kind: type[nn.Parameter]) -> None:
    optimizer._foreach_supported_types.append(kind)


def register_ordered_effect(library: torch.library.Library, op: str) -> None:
    library._register_effectful_op(op, torch._library.effects.EffectType.ORDERED)


def sharded_tensor_module() -> Any:
    """Slow to import."""
    from torch.distributed._shard import sharded_tensor

    return sharded_tensor


def sharded_tensor_from(shards: list[Any], metadata: Any, group: Any) -> Any:
    """It does not communicate."""
    kind = sharded_tensor_module().ShardedTensor
    return kind._init_from_local_shards_and_global_metadata(shards, metadata, group)


def keep_the_order_of_matmul() -> None:
    """Dynamo hands both ``A @ X`` and ``X @ A`` over as ``X.matmul(A)``, since its table of
    reflected operators lacks this one.

    This adds it, and has the tracing start again. Doing so at import would load Dynamo, which takes
    seconds.
    """
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.builtin import BUILTIN_TO_TENSOR_RFN_MAP as reflected

    if operator.matmul not in reflected:
        reflected.update(dict.fromkeys([operator.matmul, operator.imatmul], Tensor.__rmatmul__))
        InstructionTranslator.current_tx().speculation_log.clear()
        raise RestartAnalysis


# As torch.compiler.assume_constant_result does: Dynamo calls the function, and does not trace it.
keep_the_order_of_matmul._dynamo_marked_constant = True  # type: ignore[attr-defined]
