"""The gradient of an ``Embedding``'s variable, through which torch's tools reach the rows'.

While gradients wait in the engine, the variable's own is a tiny known number, and whatever scales
that number scales them (see csrc/embedding/update/gradients.h). Python sees it as a
``RowGradients``, which asks the engine for all that needs the rows themselves. So a loop that does
not clip pays nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sparseloom._tables import NEEDS_GROUP, Tables
from sparseloom._torch_private import (
    FOREACH_PREFIX,
    UNSCALE_OP,
    allow_foreach_on_gradients,
    tree_leaves,
    tree_map_only,
    version_of,
)

CANNOT_EDIT = (
    "Embedding: variable.grad stands for the gradients of the tables' rows, which can be scaled, "
    "clamped in place or cleared, but not changed by {}. Leave the variable out of that."
)

plain_grad: Any = Tensor.grad


class RowGradients(Tensor):
    """``variable.grad``, or what some steps towards a norm have made of it.

    Attributes:
        number: What those steps have made of the tiny number.
        at_order: What they make of the rows' norm of some order, in its place. The norm of a single
            number is that number, so a norm of this order over the result is the right one.
        is_scaled: Whether the steps have only scaled it.
        is_magnitude: Whether one of them was ``abs``.
    """

    tables: Tables
    number: Tensor
    at_order: Callable[[float], Tensor]
    is_scaled: bool
    is_magnitude: bool
    source: Tensor  # the variable's gradient that it came from, at `source_version`
    source_version: int

    @staticmethod
    def of(number: Tensor, tables: Tables) -> "RowGradients":
        def at_order(order: float) -> Tensor:
            if plain_grad.__get__(tables.variable) is not number:
                return number
            return tables.engine.gradient_norm(order).to(number).view_as(number)

        rows = number.as_subclass(RowGradients)
        rows.tables, rows.number, rows.at_order = tables, number, at_order
        rows.is_scaled, rows.is_magnitude = True, False
        rows.source, rows.source_version = number, version_of(number)
        return rows

    def derive(self, number: Tensor, at_order: Callable[[float], Tensor]) -> "RowGradients":
        rows = number.as_subclass(RowGradients)
        rows.__dict__.update(self.__dict__, number=number, at_order=at_order)
        rows.source_version = version_of(self.source) if self.is_view() else self.source_version
        return rows

    def is_view(self) -> bool:
        is_current = plain_grad.__get__(self.tables.variable) is self.source
        return is_current and self.number.data_ptr() == self.source.data_ptr()

    def is_multiple_of(self, variable: Tensor) -> bool:
        """Of the gradient that it has now."""
        if not self.is_scaled or plain_grad.__get__(variable) is not self.source:
            return False
        return self.is_view() or version_of(self.source) == self.source_version

    def clamp_rows(self, min: float | None = None, max: float | None = None) -> None:
        if not self.is_view():
            raise RuntimeError(CANNOT_EDIT.format("clamping a copy"))
        low, high = -math.inf if min is None else min, math.inf if max is None else max
        self.tables.engine.clamp_gradients(float(low), float(high))

    def drop_rows(self) -> None:
        if self.is_view():
            self.tables.engine.zero_grad(True)
        self.number.zero_()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__.removeprefix(FOREACH_PREFIX), kwargs or {}
        if name == "__get__" and func.__self__ is not Tensor.data:
            return func(args[0].number)
        if name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], cls):
            args[0].tables.variable.grad = args[1]
            return None
        found = _rows_in((args, kwargs))
        if (order := _order_of(name, found, args, kwargs)) is not None:
            return _at_order(func, args, kwargs, order)
        if name in _EDITS and _rows_in(args[0]):
            return _edit(func, _EDITS[name], args, kwargs)
        if name.endswith("_") and name[:-1] in _SCALINGS and _rows_in(args[0]):
            return _scale(func, args, kwargs)
        if name == UNSCALE_OP:
            for rows in found:
                rows.tables.engine.expect_updates()  # It may skip any number of the first steps.
                rows.tables.loop.found_inf, rows.tables.loop.is_scaled = args[1], False
        elif getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            _refuse_without_group(found, kwargs.get("group"))
        else:
            return _read(func, name.strip("_"), found, args, kwargs)
        return func(*plain(args), **plain(kwargs))


# Or clipping would take the dense gradients one at a time.
allow_foreach_on_gradients(RowGradients)

# These name torch's functions, and their foreach forms too.
_SCALINGS = {"mul", "rmul", "div", "truediv", "neg", "clone", "to", "cpu", "float", "double"}
_TOWARDS_A_NORM = {"abs", "cat", "stack"}
_EDITS: dict[str, Callable[..., None]] = {
    "clamp_": RowGradients.clamp_rows,
    "clip_": RowGradients.clamp_rows,
    "clamp_min_": lambda rows, min: rows.clamp_rows(min=min),
    "clamp_max_": lambda rows, max: rows.clamp_rows(max=max),
    "zero_": RowGradients.drop_rows,
}


def plain(tree: Any) -> Any:
    return tree_map_only(RowGradients, lambda rows: rows.number, tree)


def _rows_in(tree: Any) -> list[RowGradients]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, RowGradients)]


def _order_of(
    name: str, found: list[RowGradients], args: Sequence[Any], kwargs: dict[str, Any]
) -> float | None:
    """Of the norm that a function takes, or that it is the deciding step of."""
    second = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
    if name in ("norm", "linalg_norm", "linalg_vector_norm"):
        return 2.0 if second in (None, "fro") else float(second)
    if name in ("pow", "__pow__") and isinstance(second, int | float) and second > 0:
        return second
    if name in ("square", "dot") or (name == "mul" and len(found) == 2 and args[0] is found[0]):
        return 2.0
    if found[0].is_magnitude:
        return {"sum": 1.0, "max": math.inf, "amax": math.inf}.get(name)
    return None


def _at_order(func: Any, args: Sequence[Any], kwargs: dict[str, Any], order: float) -> Any:
    args, kwargs = tree_map_only(RowGradients, lambda rows: rows.at_order(order), (args, kwargs))
    return func(*args, **kwargs)


def _edit(
    func: Any, on_rows: Callable[..., None], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    targets, *rest = args
    for rows in _rows_in(targets):
        on_rows(rows, *rest, **kwargs)
    if dense := [each for each in tree_leaves(targets) if not isinstance(each, RowGradients)]:
        func(dense, *rest, **kwargs)
    return targets


def _scale(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In place. The engine follows the variable's own gradient, but not a copy."""
    target, *rest = args
    func(*plain(args), **plain(kwargs))
    if isinstance(target, RowGradients) and not target.is_view():
        before = target.at_order
        target.at_order = lambda order: func(before(order).clone(), *plain(rest), **kwargs)
    return target


def _read(
    func: Any, name: str, found: list[RowGradients], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Any other function may read the number, but not change it."""
    before = [(rows.number, version_of(rows.number), rows.number.clone()) for rows in found]
    result = func(*plain(args), **plain(kwargs))
    if any(version_of(number) != version for number, version, _ in before):
        for number, _, value in before:
            number.copy_(value)
        raise RuntimeError(CANNOT_EDIT.format(func.__name__))
    first = found[0]
    if type(result) is not Tensor or any(result is each for each in args):
        return result
    is_scaled = name in _SCALINGS or result.data_ptr() == first.number.data_ptr()
    if not is_scaled and name not in _TOWARDS_A_NORM:
        return result
    rows = first.derive(result, lambda order: _at_order(func, args, kwargs, order))
    rows.is_scaled = first.is_scaled and is_scaled
    rows.is_magnitude = name == "abs" or (first.is_magnitude and is_scaled)
    return rows


def _refuse_without_group(found: list[RowGradients], group: Any) -> None:
    if any(r.tables.group is None for r in found) and torch.distributed.get_world_size(group) > 1:
        raise RuntimeError(NEEDS_GROUP.format("A collective on variable.grad"))
