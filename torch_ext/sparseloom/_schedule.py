"""How far below its peak a torch optimizer's learning rate stands."""

from typing import Any

Group = dict[str, Any]

# The highest rate that a group has had. In the group, it is saved with the optimizer.
_HIGHEST_RATE = "lr_when_attached"


def note_rate(group: Group) -> None:
    if group.get("lr") is not None:
        group[_HIGHEST_RATE] = max(float(group["lr"]), group.get(_HIGHEST_RATE, 0.0))


def rate_factor(group: Group) -> float:
    """The group's rate over the peak of its schedule, so from 0 to 1."""
    if group.get("lr") is None:  # Some optimizers choose their own.
        return 1.0
    rate = float(group["lr"])
    highest = max(float(group.get("initial_lr", 0)), group.get(_HIGHEST_RATE, 0.0), rate)
    peak = float(group["max_lr"]) if "max_lr" in group else highest
    return min(rate / peak, 1.0) if peak > 0 else 0.0
