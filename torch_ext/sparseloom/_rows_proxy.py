"""A table's weight, where a plain tensor could be misused."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from sparseloom._state_dict import load_state, state_of
from sparseloom._tables import Tables
from sparseloom._torch_private import disable_dynamo, tree_leaves, tree_map_only

CANNOT_REPLACE = (
    'Embedding: the weight of table "{}" cannot be replaced or communicated, since it is sharded, '
    "dynamic or mapped. Use load_state_dict."
)


class RowsProxy(Tensor):
    """In Python, the rows that this rank holds now. In C++, an empty tensor.

    So a moving average follows a shard, while the broadcast of a model's buffers, which wrappers
    do in C++, cannot overwrite it. It holds no memory that a table has outgrown, and sees writes.

    It is the buffer of a table that is sharded, dynamic or mapped. In training it is also any
    table's ``weight`` attribute, which stands where a parameter stood, and refuses a gradient.
    """

    tables: Tables
    table_name: str
    refuses_gradient: bool

    @staticmethod
    def of(tables: Tables, name: str, refuses_gradient: bool = False) -> "RowsProxy":
        proxy = tables.engine.local_shard(name).new_empty(0).as_subclass(RowsProxy)
        proxy.tables, proxy.table_name, proxy.refuses_gradient = tables, name, refuses_gradient
        return proxy

    def rows(self) -> Tensor:
        return self.tables.engine.local_shard(self.table_name)

    def _rows_to_read(self) -> Tensor:
        tables, rows = self.tables, self.rows()
        is_frozen = tables.configs[self.table_name].frozen or not tables.variable.requires_grad
        if self.refuses_gradient and not is_frozen:
            rows.requires_grad_().register_hook(functools.partial(_refuse, self.table_name))
        return rows

    def is_dynamic(self) -> bool:
        return self.tables.configs[self.table_name].dynamic

    @classmethod
    @disable_dynamo
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        first = _proxies_in((args, kwargs))[0]
        tables, table = first.tables, first.table_name
        attribute = func.__self__ if name in ("__get__", "__set__") else None
        if name == "detach" or (name == "__get__" and attribute is Tensor.data):
            return RowsProxy.of(tables, table)
        if name == "requires_grad_" or (name == "__set__" and attribute is Tensor.requires_grad):
            tables.set_frozen(table, not (*args, kwargs.get("requires_grad", True))[1])
            return first
        if name == "__set__" and attribute is Tensor.data:
            if tables.is_plain(table):
                return load_state(tables, {f"{table}.weight": args[1]})
            if _is_copy(args[1], first.rows()):
                return None  # FSDP moves buffers so. A table goes only where its module does.
        if name == "__set__" or getattr(func, "__module__", "") == _COLLECTIVES:
            raise RuntimeError(CANNOT_REPLACE.format(table))
        if name == "copy_" and args[0] is first and (state := first._state_to_copy(args[1])):
            load_state(tables, state)
            return first
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        for target in _proxies_in(args[0] if args else kwargs) if writes else ():
            target._prepare_write()
        rows_of = cls.rows if writes else cls._rows_to_read
        rows = rows_of(first)
        args, kwargs = tree_map_only(
            cls, lambda p: rows if p is first else rows_of(p), (args, kwargs)
        )
        result = func(*args, **kwargs)
        return first if result is rows else result

    def _state_to_copy(self, source: Any) -> dict[str, Any] | None:
        """Where a copy must be a load: rows with their ids, or into a file."""
        tables, name = self.tables, self.table_name
        if isinstance(source, RowsProxy) and self.is_dynamic() and source.is_dynamic():
            return state_of(source.tables, name) if source.table_name == name else None
        if name in tables.files and tables.group is None:
            rows = source.rows() if isinstance(source, RowsProxy) else source
            return {f"{name}.weight": rows.expand_as(self.rows())}
        return None

    def _prepare_write(self) -> None:
        name = self.table_name
        if self.is_dynamic():
            raise RuntimeError(
                f'Embedding: table "{name}" is dynamic, so its rows change their ids, and cannot '
                "be averaged or written as a buffer. AveragedModel with use_buffers=False keeps "
                "the latest rows, and a hashed table can be averaged."
            )
        if (file := self.tables.files.get(name)) is not None:
            if not file.is_new and not file.lock.is_held and self.tables.engine.step_count(name):
                raise RuntimeError(
                    f"Embedding: this would overwrite the rows that were trained in {file.path}. "
                    f'Leave table "{name}" out of the initialisation, or write to local_shard.'
                )
            file.lock.acquire()


_COLLECTIVES = "torch.distributed.distributed_c10d"


def _refuse(table: str, _gradient: Tensor) -> NoReturn:
    raise RuntimeError(
        f'Embedding: the loss uses the weight of table "{table}", but only a lookup gives its rows '
        "gradients. Look the ids up, or use weight.detach() if the table is a constant there."
    )


def _proxies_in(tree: Any) -> list[RowsProxy]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, RowsProxy)]


def _is_copy(tensor: Tensor, rows: Tensor) -> bool:
    return tensor.dtype == rows.dtype and torch.equal(tensor.to(rows.device), rows)
