"""Makes a torch optimizer drive an Embedding's updates."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch._compile import _disable_dynamo

if TYPE_CHECKING:
    from sparseloom._embedding import Embedding

# Not every scheduler sets "initial_lr". In the parameter group, this is saved with the optimizer.
_RATE_AT_START = "lr_when_attached"


class Attachment:
    """The step hooks of one optimizer. ``remove()`` undoes ``Embedding.attach``."""

    def __init__(self, embedding: "Embedding", optimizer: torch.optim.Optimizer, follows: bool):
        if (earlier := _attachment_of(embedding)) is not None:
            earlier.remove()
        self._embedding = embedding
        self._follows_scheduler = follows
        # zero_grad and GradScaler reach the collected gradients through the variable.
        if (group := self._group_of(optimizer)) is None:
            group = optimizer.param_groups[-1]
            group["params"].append(embedding.variable)
            if "param_names" in group:
                group["param_names"].append("variable")
        self._rate_at_start = group.setdefault(_RATE_AT_START, float(group.get("lr", 0)))
        self._waits_for_closure = False
        self._hooks = (
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        )
        # The hooks keep this alive. A cycle would hold the tables until a garbage collection.
        embedding._attachment = weakref.ref(self)
        embedding._rate_factor = 1.0
        embedding._engine.expect_cleared_gradients(True)

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
        if _attachment_of(self._embedding) is self:
            self._embedding._attachment = None
            self._embedding._rate_factor = 1.0
            self._embedding._engine.expect_cleared_gradients(False)

    def _group_of(self, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        variable = self._embedding.variable
        groups = optimizer.param_groups
        return next((g for g in groups if any(p is variable for p in g["params"])), None)

    def _before_step(
        self, optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._waits_for_closure = closure is not None
        if closure is None:
            # Going first means that a refused step leaves the dense parameters alone too.
            self._apply(optimizer)
            return None

        def closure_then_update() -> Any:
            loss = closure()
            if self._waits_for_closure:
                self._waits_for_closure = False
                self._apply(optimizer)
            return loss

        return args[:1], {**kwargs, "closure": closure_then_update}

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        # An optimizer that calls its closure again, such as LBFGS, leaves gradients behind.
        self._embedding.zero_grad()

    @_disable_dynamo
    def _apply(self, optimizer: torch.optim.Optimizer) -> None:
        embedding = self._embedding
        # GradScaler leaves skipping and unscaling to a fused optimizer, whose hooks run regardless.
        if getattr(optimizer, "found_inf", False):
            embedding.zero_grad()
            return
        scale, gradient = getattr(optimizer, "grad_scale", None), embedding.variable.grad
        if scale is not None and gradient is not None:
            gradient.div_(scale.to(gradient.device))
        group = self._group_of(optimizer)
        if self._follows_scheduler and group is not None and "lr" in group:
            at_start = group.setdefault(_RATE_AT_START, self._rate_at_start)
            initial = float(group.get("initial_lr", at_start))
            embedding._rate_factor = float(group["lr"]) / initial if initial > 0 else 1.0
        embedding.apply_gradients()


def _attachment_of(embedding: "Embedding") -> Attachment | None:
    return None if embedding._attachment is None else embedding._attachment()
