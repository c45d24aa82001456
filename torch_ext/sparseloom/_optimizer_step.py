"""Makes the step of any torch optimizer that holds a module's variable update its tables."""

import functools
import weakref
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from sparseloom._observers import observe_torch
from sparseloom._schedule import Group, note_rate
from sparseloom._tables import Tables
from sparseloom._torch_private import disable_dynamo
from sparseloom._variable import all_tables, has_gradient, tables_in

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_last_hooks: weakref.WeakKeyDictionary[Optimizer, RemovableHandle] = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    """One hook for all of them, so it reaches the optimizer inside any wrapper."""
    register_optimizer_step_pre_hook(_before_any_step)
    observe_torch()


def attach(tables: Tables, optimizer: Optimizer, follows_scheduler: bool) -> None:
    if (group := tables.group_in(optimizer)) is None:
        group = optimizer.param_groups[-1]
        group["params"].append(tables.variable)
        if "param_names" in group:
            group["param_names"].append("variable")
    note_rate(group)  # Before a warm-up lowers it.
    loop = tables.loop
    loop.attached, loop.leader = weakref.ref(optimizer), None
    loop.follows_scheduler = follows_scheduler
    tables.engine.expect_updates()


def apply_by_hand(tables: Tables) -> None:
    loop = tables.loop
    if loop.found_inf is not None and loop.found_inf.item():  # The scaler has skipped this step.
        tables.engine.zero_grad(True)
    if not has_gradient(tables) and tables.group is None:
        tables.engine.expect_updates()
        return
    if loop.is_scaled and has_gradient(tables):
        raise RuntimeError(
            "Embedding.apply_gradients: a GradScaler has not unscaled these gradients. Give the "
            "variable to the optimizer, and let scaler.step update the tables."
        )
    leader = loop.leader or loop.attached
    tables.apply_gradients(leader() if leader else None)


def _held_by(optimizer: Optimizer) -> dict[Tables, Group]:
    return {tables: group for group in optimizer.param_groups for tables in tables_in(group)}


@disable_dynamo
def _before_any_step(optimizer: Optimizer, *_: Any) -> None:
    held = _held_by(optimizer)
    for tables in all_tables():
        if tables not in held and has_gradient(tables):
            tables.engine.note_other_step()
    # The update comes after the optimizer's own hooks, which may clip.
    if (hook := _last_hooks.pop(optimizer, None)) is not None:
        hook.remove()
    if held:
        _last_hooks[optimizer] = optimizer.register_step_pre_hook(_before_step)


@disable_dynamo
def _before_step(
    optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments | None:
    held = _held_by(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        # Going first means that a refused step leaves the dense parameters alone too.
        for tables, group in held.items():
            _step(tables, optimizer, group)
        return None

    waiting = dict(held)

    @disable_dynamo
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
    optimizer.state.setdefault(tables.variable, {})  # Checkpoints expect one for each parameter.
    loop, reference = tables.loop, weakref.ref(optimizer)
    if loop.was_evaluated and not loop.was_looked_up:
        loop.was_evaluated = False
        raise RuntimeError(
            "Embedding: this step would leave the tables out, since they were looked up in eval "
            "mode. Call train() on the model. To keep them as they are, freeze them or use no_grad."
        )

    # GradScaler leaves skipping and unscaling to a fused optimizer, whose hooks run regardless.
    if getattr(optimizer, "found_inf", False):
        tables.engine.zero_grad(True)
        return
    if (gradient := tables.variable.grad) is not None:
        if (scale := getattr(optimizer, "grad_scale", None)) is not None:
            gradient.div_(scale.to(gradient.device))
        if group.get("maximize"):
            gradient.neg_()

    was_looked_up = loop.was_looked_up
    if tables.group is None:
        updates = has_gradient(tables)
    else:
        # A rank without gradients joins the update of the others. But an optimizer may call
        # another that holds the variable, and may do so on one rank alone.
        updates = was_looked_up or loop.updated_by in (None, reference)
    if updates:
        tables.apply_gradients(optimizer)
        loop.updated_by = reference
    note_rate(group)
    if not was_looked_up:  # The loop applies the gradients itself, before this step.
        loop.leader = reference
