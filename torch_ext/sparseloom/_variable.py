"""An ``Embedding``'s one parameter, through which torch's tools reach the rows' gradients.

While gradients wait in the engine, the variable's own is a tiny known number, and whatever scales
that number scales them (see csrc/embedding/gradients.h). Python sees it as a ``RowGradients``,
which asks the engine for all that needs the rows themselves. So a loop that does not clip pays
nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _foreach_supported_types as _foreach_types_of_optimizers
from torch.utils import _foreach_utils
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.hooks import RemovableHandle

from sparseloom._tables import NEEDS_GROUP, Tables

_plain_grad: Any = Tensor.grad
_tables_by_variable: WeakValueDictionary[int, Tables] = WeakValueDictionary()

_CANNOT_EDIT = (
    "Embedding: variable.grad stands for the gradients of the tables' rows, which can be scaled, "
    "clamped in place or cleared, but not changed by {}. Leave the variable out of that."
)


class Variable(nn.Parameter):
    @property
    def grad(self) -> Tensor | None:
        number = _plain_grad.__get__(self)
        if number is None or (tables := tables_of(self)) is None:
            return number
        return RowGradients.of(number, tables)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        tables = tables_of(self)
        is_multiple = isinstance(value, RowGradients) and value.tables is tables
        if tables is not None and not (is_multiple and has_gradient(tables)):
            if value is not None and _plain(value).any():
                raise RuntimeError(_CANNOT_EDIT.format("assigning another tensor"))
            tables.engine.zero_grad(True)
        _plain_grad.__set__(self, _plain(value))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        def only_watching(gradient: Tensor) -> None:
            result = hook(gradient)
            if result is not None and result is not gradient:
                raise RuntimeError(_CANNOT_EDIT.format("a hook"))

        return super().register_hook(only_watching)


def bind(parameter: Tensor, tables: Tables) -> None:
    """Makes ``parameter`` the tables' variable. It stays the object that an optimizer may hold."""
    tables.engine.set_variable(parameter)
    tables.variable = parameter
    if type(parameter) is nn.Parameter:
        parameter.__class__ = Variable
    _tables_by_variable[id(parameter)] = tables


def tables_of(variable: Tensor) -> Tables | None:
    tables = _tables_by_variable.get(id(variable))
    return tables if tables is not None and tables.variable is variable else None


def all_tables() -> list[Tables]:
    found = (reference() for reference in _tables_by_variable.valuerefs())
    return [tables for tables in found if tables is not None]


def has_gradient(tables: Tables) -> bool:
    return _plain_grad.__get__(tables.variable) is not None


class RowGradients(Tensor):
    """``variable.grad``, a view of it, or a multiple."""

    number: Tensor
    tables: Tables

    @staticmethod
    def of(number: Tensor, tables: Tables) -> "RowGradients":
        gradients = number.as_subclass(RowGradients)
        gradients.number, gradients.tables = number, tables
        return gradients

    def is_view(self) -> bool:
        current = _plain_grad.__get__(self.tables.variable)
        return current is not None and current.data_ptr() == self.number.data_ptr()

    def norm_of_rows(self, order: float = 2.0) -> Tensor:
        """In the shape of the number."""
        if not has_gradient(self.tables):
            return self.number.abs()
        norm = self.tables.engine.gradient_norm(order).to(self.number)
        if self.is_view():
            return norm.view_as(self.number)
        current = _plain_grad.__get__(self.tables.variable).to(self.number).view_as(self.number)
        return norm * (self.number / current).abs()

    def clamp_rows(self, min: float | None = None, max: float | None = None) -> None:
        if not self.is_view():
            raise RuntimeError(_CANNOT_EDIT.format("clamping a copy"))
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
        name, kwargs = func.__name__.removeprefix("_foreach_"), kwargs or {}
        if name == "__get__" and func.__self__ is not Tensor.data:
            return func(args[0].number)
        if name == "__set__" and func.__self__ is Tensor.data and isinstance(args[0], cls):
            args[0].tables.variable.grad = args[1]
            return None
        found = _rows_in((args, kwargs))
        if name in _NORMS:
            order = args[1] if len(args) > 1 else kwargs.get("ord", kwargs.get("p"))
            return _on_norms(func, args, kwargs, 2.0 if order in (None, "fro") else float(order))
        if name in _SQUARES or (name == "mul" and len(found) == 2 and args[0] is found[0]):
            return _on_norms(func, args, kwargs, 2.0)
        if name in _EDITS and _rows_in(args[0]):
            return _edit(func, _EDITS[name], args, kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            for rows in found:  # A GradScaler may skip any number of the first steps.
                rows.tables.expect_updates()
        elif getattr(func, "__module__", None) == "torch.distributed.distributed_c10d":
            _refuse_without_group(found, kwargs.get("group"))
        elif name.strip("_") not in _MULTIPLES:
            return _on_numbers(func, found, args, kwargs)
        result = func(*_plain(args), **_plain(kwargs))
        is_multiple = isinstance(result, Tensor) and result.numel() == 1
        return RowGradients.of(result, found[0].tables) if is_multiple else result


# Or clipping would take the dense gradients one at a time, and optimizers their parameters.
_foreach_utils._foreach_supported_types.append(RowGradients)
_foreach_types_of_optimizers.append(Variable)

# These name torch's functions, and their foreach forms too.
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm"}
_SQUARES = {"pow", "__pow__", "square", "dot", "cat", "stack"}  # in a norm that is written out
_MULTIPLES = {"mul", "rmul", "div", "truediv", "neg", "clone", "to", "cpu", "float", "double"}
_EDITS: dict[str, Callable[..., None]] = {
    "clamp_": RowGradients.clamp_rows,
    "clip_": RowGradients.clamp_rows,
    "clamp_min_": lambda rows, min: rows.clamp_rows(min=min),
    "clamp_max_": lambda rows, max: rows.clamp_rows(max=max),
    "zero_": RowGradients.drop_rows,
}


def _plain(tree: Any) -> Any:
    return tree_map_only(RowGradients, lambda rows: rows.number, tree)


def _rows_in(tree: Any) -> list[RowGradients]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, RowGradients)]


def _on_norms(func: Any, args: Sequence[Any], kwargs: dict[str, Any], order: float) -> Any:
    """The norm of a single number is that number, so the rows' norm can stand in for the rows."""
    args, kwargs = tree_map_only(RowGradients, lambda r: r.norm_of_rows(order), (args, kwargs))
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


def _on_numbers(
    func: Any, found: list[RowGradients], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Any other function may read the number, but not change it."""
    before = [(rows.number, rows.number._version, rows.number.clone()) for rows in found]
    result = func(*_plain(args), **_plain(kwargs))
    if any(number._version != version for number, version, _ in before):
        for number, _, value in before:
            number.copy_(value)
        raise RuntimeError(_CANNOT_EDIT.format(func.__name__))
    is_view = type(result) is Tensor and result.data_ptr() == found[0].number.data_ptr()
    return RowGradients.of(result, found[0].tables) if is_view else result


def _refuse_without_group(found: list[RowGradients], group: Any) -> None:
    if any(r.tables.group is None for r in found) and torch.distributed.get_world_size(group) > 1:
        raise RuntimeError(NEEDS_GROUP.format("A collective on variable.grad"))
