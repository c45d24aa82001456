"""Lets tables hear of three calls that torch has no hooks for. Each call's result is unchanged."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR

from sparseloom._row_gradients import plain_grad
from sparseloom._schedule import note_rate
from sparseloom._tables import Tables
from sparseloom._torch_private import after_backward, disable_dynamo, tree_leaves, version_of
from sparseloom._variable import all_tables, tables_in


def observe_torch() -> None:
    _after(Optimizer, "add_param_group", _note_group)
    _after(CyclicLR, "__init__", _note_peaks)
    _after(GradScaler, "scale", _note_scaled_losses)


def _after(owner: type, name: str, observer: Callable[[Any, Any], None]) -> None:
    method, observer = getattr(owner, name), disable_dynamo(observer)

    @functools.wraps(method)
    def observed(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        observer(self, result)
        return result

    setattr(owner, name, observed)


def _note_group(optimizer: Optimizer, _result: None) -> None:
    """Its rate is the peak of a warm-up that lowers it before the first step."""
    for tables in all_tables():
        tables.follow_module()  # A loader may have given it another variable.
    group = optimizer.param_groups[-1]
    for tables in tables_in(group):
        note_rate(group)
        tables.loop.leader = weakref.ref(optimizer)


def _note_peaks(scheduler: CyclicLR, _result: None) -> None:
    """Under the key that ``OneCycleLR`` uses."""
    for group, peak in zip(scheduler.optimizer.param_groups, scheduler.max_lrs, strict=True):
        if tables_in(group):
            group["max_lr"] = float(peak)


def _note_scaled_losses(scaler: GradScaler, losses: Any) -> None:
    for loss in tree_leaves(losses) if scaler.is_enabled() else ():
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.register_hook(_note_what_backward_reaches)


def _note_what_backward_reaches(_gradient: Tensor) -> None:
    before = {tables: _version_of_gradient(tables) for tables in all_tables()}

    def afterwards() -> None:
        for tables, version in before.items():
            if _version_of_gradient(tables) != version:
                tables.loop.is_scaled = True

    after_backward(afterwards)


def _version_of_gradient(tables: Tables) -> int | None:
    gradient = plain_grad.__get__(tables.variable)
    return None if gradient is None else version_of(gradient)
