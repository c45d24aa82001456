"""An ``Embedding``'s one parameter, which leads optimizers and clipping to its tables."""

from collections.abc import Callable
from weakref import WeakValueDictionary

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sparseloom._row_gradients import CANNOT_EDIT, RowGradients, plain, plain_grad
from sparseloom._schedule import Group
from sparseloom._tables import Tables
from sparseloom._torch_private import allow_foreach_on_parameters

_tables_by_variable: WeakValueDictionary[int, Tables] = WeakValueDictionary()


class Variable(nn.Parameter):
    @property
    def grad(self) -> Tensor | None:
        number = plain_grad.__get__(self)
        if number is None or (tables := tables_of(self)) is None:
            return number
        return RowGradients.of(number, tables)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        tables = tables_of(self)
        is_multiple = isinstance(value, RowGradients) and value.is_multiple_of(self)
        if tables is not None and not is_multiple:
            if value is not None and plain(value).any():
                raise RuntimeError(CANNOT_EDIT.format("assigning another tensor"))
            tables.engine.zero_grad(True)
        plain_grad.__set__(self, plain(value))

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        def only_watching(gradient: Tensor) -> None:
            result = hook(gradient)
            if result is not None and result is not gradient:
                raise RuntimeError(CANNOT_EDIT.format("a hook"))

        return super().register_hook(only_watching)


# Or an optimizer would take the parameters of its group one at a time.
allow_foreach_on_parameters(Variable)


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


def tables_in(group: Group) -> list[Tables]:
    """Those whose variables a parameter group holds."""
    found = (tables_of(each) for each in group["params"] if type(each) is Variable)
    return [tables for tables in found if tables is not None]


def all_tables() -> list[Tables]:
    found = (reference() for reference in _tables_by_variable.valuerefs())
    return [tables for tables in found if tables is not None]


def has_gradient(tables: Tables) -> bool:
    return plain_grad.__get__(tables.variable) is not None
