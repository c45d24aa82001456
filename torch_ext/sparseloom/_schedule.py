"""How far below its peak a torch optimizer's learning rate stands."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

Group = dict[str, Any]

# The highest rate that a group has had. In the group, it is saved with the optimizer.
_HIGHEST_RATE = "lr_when_attached"


def _is_on_gpu(rate: object) -> TypeGuard[Tensor]:
    """Such a rate is only read there, so that nothing waits and a CUDA graph follows it."""
    return isinstance(rate, Tensor) and rate.is_cuda


def note_rate(group: Group) -> None:
    rate, highest = group.get("lr"), group.get(_HIGHEST_RATE, 0.0)
    if _is_on_gpu(rate):
        if not _is_on_gpu(highest):
            highest = group[_HIGHEST_RATE] = torch.full_like(rate, float(highest))
        highest.clamp_(min=rate)
    elif rate is not None:
        group[_HIGHEST_RATE] = max(float(rate), float(highest))


def rate_factor(group: Group) -> float | Tensor:
    """The group's rate over the peak of its schedule, so from 0 to 1."""
    if (rate := group.get("lr")) is None:  # Some optimizers choose their own.
        return 1.0
    earlier = group.get("initial_lr", 0.0), group.get(_HIGHEST_RATE, 0.0)
    if _is_on_gpu(rate):
        highest = rate.clamp(min=earlier[0]).clamp(min=earlier[1])
        return (rate / group.get("max_lr", highest)).nan_to_num(0, 0).clamp(max=1)
    peak = float(group["max_lr"]) if "max_lr" in group else max(map(float, (rate, *earlier)))
    return min(float(rate) / peak, 1.0) if peak > 0 else 0.0


def refuse_frozen_schedule(group: Group | None, has_functions: bool) -> None:
    """For a step that is being captured."""
    if has_functions or (group and "initial_lr" in group and not _is_on_gpu(group["lr"])):
        raise RuntimeError(
            "Embedding: a CUDA graph would replay this learning rate whatever the schedule says. "
            "Give the tables constant rates, and the scheduler's optimizer an lr that is a tensor "
            "on the GPU."
        )
