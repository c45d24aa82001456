"""How far below its peak a torch optimizer's learning rate stands."""

import gc
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR

Group = dict[str, Any]

# The highest rate seen, where no scheduler states it. In the group, it is saved with the optimizer.
_HIGHEST_RATE = "lr_when_attached"

_cyclic_peaks: WeakKeyDictionary[Optimizer, list[float]] = WeakKeyDictionary()


def rate_factor(optimizer: Optimizer, group: Group) -> float:
    """The group's rate over the peak of its schedule, so from 0 to 1."""
    if group.get("lr") is None:  # Some optimizers choose their own.
        return 1.0
    rate = float(group["lr"])
    peak = _stated_peak(optimizer, group)
    if peak is None:
        peak = max(float(group.get("initial_lr", 0)), group.get(_HIGHEST_RATE, 0.0), rate)
        if _may_be_warming_up(optimizer, group):
            peak = max(peak, float(optimizer.defaults.get("lr") or 0))
    return min(rate / peak, 1.0) if peak > 0 else 0.0


def note_rate(group: Group) -> None:
    """Also under a scheduler, so that a checkpoint finds the same keys in the group at any step."""
    if group.get("lr") is not None:
        group[_HIGHEST_RATE] = max(float(group["lr"]), group.get(_HIGHEST_RATE, 0.0))


def _may_be_warming_up(optimizer: Optimizer, group: Group) -> bool:
    """By hand, and so presumably towards the rate that the optimizer was made with."""
    is_new_high = "initial_lr" not in group and group["lr"] > group.get(_HIGHEST_RATE, -1)
    return is_new_high and all(each.get("lr") == group["lr"] for each in optimizer.param_groups)


def _stated_peak(optimizer: Optimizer, group: Group) -> float | None:
    """Of the schedulers that take their initial rate for their lowest."""
    if "max_lr" in group:
        return float(group["max_lr"])
    if "initial_lr" not in group:
        return None
    if optimizer not in _cyclic_peaks:
        _cyclic_peaks[optimizer] = _find_cyclic_peaks(optimizer)
    peaks = zip(optimizer.param_groups, _cyclic_peaks[optimizer], strict=False)
    return next((peak for each, peak in peaks if each is group), None)


def _find_cyclic_peaks(optimizer: Optimizer) -> list[float]:
    # CyclicLR keeps them to itself, and nothing leads from an optimizer to its scheduler.
    for each in gc.get_objects():
        is_cyclic = CyclicLR in type(each).__mro__ and hasattr(each, "max_lrs")
        if is_cyclic and each.optimizer.param_groups is optimizer.param_groups:
            return [float(rate) for rate in each.max_lrs]
    return []
