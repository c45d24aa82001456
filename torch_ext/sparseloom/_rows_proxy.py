"""The buffer of a table that is sharded or dynamic."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sparseloom._state_dict import load_state, state_of
from sparseloom._tables import Tables


class RowsProxy(Tensor):
    """In Python, the rows that this rank holds now. In C++, an empty tensor.

    So a moving average follows a shard, while the broadcast of a model's buffers, which wrappers
    do in C++, cannot overwrite it. Nor does this hold on to memory that a table has outgrown.
    """

    tables: Tables
    table_name: str

    @staticmethod
    def of(tables: Tables, name: str) -> "RowsProxy":
        proxy = tables.engine.local_shard(name).new_empty(0).as_subclass(RowsProxy)
        proxy.tables, proxy.table_name = tables, name
        return proxy

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if name == "detach" or (name == "__get__" and func.__self__ is Tensor.data):
            return args[0]
        proxies = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        first = proxies[0]
        if name == "__set__" or getattr(func, "__module__", "") == _COLLECTIVES:
            raise RuntimeError(
                f'Embedding: the weight of table "{first.table_name}" cannot be replaced or '
                "communicated, since it is sharded or dynamic. Use load_state_dict."
            )
        dynamic = [each for each in proxies if each.tables.configs[each.table_name].dynamic]
        if name == "copy_" and len(dynamic) == 2 and first.table_name == dynamic[1].table_name:
            load_state(first.tables, state_of(dynamic[1].tables, first.table_name))
            return first
        writes = name.endswith("_") and not name.endswith("__")
        targets = tree_leaves(args[0]) if writes else []
        if any(each is target for each in dynamic for target in targets):
            raise RuntimeError(
                f'Embedding: table "{dynamic[0].table_name}" is dynamic, so its rows change their '
                "ids, and cannot be averaged or written as a buffer. AveragedModel with "
                "use_buffers=False keeps the latest rows, and a hashed table can be averaged."
            )
        rows = {id(each): each.tables.engine.local_shard(each.table_name) for each in proxies}
        args, kwargs = tree_map_only(cls, lambda each: rows[id(each)], (args, kwargs))
        result = func(*args, **kwargs)
        return first if result is rows[id(first)] else result


_COLLECTIVES = "torch.distributed.distributed_c10d"
