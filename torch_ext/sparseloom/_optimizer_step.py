"""Makes the step of any torch optimizer that holds a module's variable update its tables."""

import functools
import weakref
from typing import Any

from torch._compile import _disable_dynamo
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sparseloom._schedule import Group, rate_factor
from sparseloom._tables import Tables
from sparseloom._variable import Variable, all_tables, has_gradient, tables_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@functools.cache
def watch_optimizers() -> None:
    """One hook for all of them, so it reaches the optimizer inside any wrapper."""
    register_optimizer_step_pre_hook(_before_step)


def attach(tables: Tables, optimizer: Optimizer, follows_scheduler: bool) -> None:
    if (group := tables.group_in(optimizer)) is None:
        group = optimizer.param_groups[-1]
        group["params"].append(tables.variable)
        if "param_names" in group:
            group["param_names"].append("variable")
    rate_factor(optimizer, group)  # Notes the rate before a warm-up lowers it.
    tables.attached, tables.stepped_by = weakref.ref(optimizer), None
    tables.follows_scheduler = follows_scheduler
    tables.expect_updates()


@_disable_dynamo
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    held = {
        tables: group
        for group in optimizer.param_groups
        for parameter in group["params"]
        if type(parameter) is Variable and (tables := tables_of(parameter)) is not None
    }
    for tables in all_tables():
        if not tables.expects_updates and tables not in held:
            tables.engine.note_other_step()
    if not held:
        return None

    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        # Going first means that a refused step leaves the dense parameters alone too.
        for tables, group in held.items():
            _step(tables, optimizer, group)
        return None

    waiting = dict(held)

    @_disable_dynamo
    def closure_then_step() -> Any:
        loss = closure()
        for tables, group in held.items():
            if waiting.pop(tables, None) is not None:
                _step(tables, optimizer, group)
            else:  # An optimizer such as LBFGS calls its closure again.
                tables.engine.zero_grad(True)
        return loss

    if len(args) > 1:
        return (args[0], closure_then_step, *args[2:]), kwargs
    return args, {**kwargs, "closure": closure_then_step}


def _step(tables: Tables, optimizer: Optimizer, group: Group) -> None:
    """Leaves the variable without a gradient, so that the optimizer itself passes it over."""
    # Checkpoints expect an entry for each parameter, and the same keys in a group at every step.
    optimizer.state.setdefault(tables.variable, {})
    rate_factor(optimizer, group)
    tables.stepped_by = weakref.ref(optimizer)

    # GradScaler leaves skipping and unscaling to a fused optimizer, whose hooks run regardless.
    if getattr(optimizer, "found_inf", False):
        tables.engine.zero_grad(True)
        return
    if (gradient := tables.variable.grad) is not None:
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            gradient.div_(scale.to(gradient.device))
        if group.get("maximize"):
            gradient.neg_()
    # A rank without gradients takes part in the update of the others, but only once: an optimizer
    # may call another that holds the variable, and may do so on one rank alone.
    if has_gradient(tables) or (tables.group is not None and tables.was_looked_up):
        tables.apply_gradients()
