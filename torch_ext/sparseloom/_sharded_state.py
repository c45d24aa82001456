"""One rank's rows in a state dict, which must not pass for the whole table."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from sparseloom._tables import Tables
from sparseloom._torch_private import sharded_tensor_from, sharded_tensor_module

# A checkpoint is read chunk by chunk, so this bounds what a rank reads beyond its own rows.
_CHUNK_ELEMENTS = 2**22
_ONLY_A_PART = (
    "this state dict has only one rank's rows of a table. Save it with "
    'torch.distributed.checkpoint, or give the table placement="replicated".'
)


def sharded_tensor(tables: Tables, name: str, rows: Tensor) -> Tensor:
    """Shares the memory of ``rows``, which are this rank's. It does not communicate."""
    st = sharded_tensor_module()
    group, table = tables.group, tables.configs[name]
    assert group is not None
    step = max(_CHUNK_ELEMENTS // table.dim, 1)
    everyones, ours = [], []
    for rank, (first, end) in enumerate(tables.rows_by_rank[name]):
        placement = f"rank:{dist.get_global_rank(group, rank)}/{rows.device}"
        for start in range(first, end, step):
            sizes = [min(step, end - start), *rows.shape[1:]]
            everyones.append(st.ShardMetadata([start, 0][: rows.dim()], sizes, placement))
            if rank == group.rank():
                # DLPack gives the view a storage of its own size, which is saved without a copy.
                chunk = from_dlpack(rows.narrow(0, start - first, sizes[0]))
                ours.append(st.Shard(chunk, everyones[-1]))
    size = torch.Size([table.vocabulary_size, *rows.shape[1:]])
    metadata = st.ShardedTensorMetadata(everyones, size, st.TensorProperties(dtype=rows.dtype))
    tensor = sharded_tensor_from(ours, metadata, group)
    if group.size() > 1:
        tensor.__class__ = _sharded_rows_class()
    return tensor


@functools.cache
def _sharded_rows_class() -> Any:
    """Made when first needed, since its base is slow to import."""
    base: Any = sharded_tensor_module().ShardedTensor

    def kept(result: Any) -> Any:
        if type(result) is base:
            result.__class__ = ShardedRows
        return result

    class ShardedRows(base):  # type: ignore[misc]
        """Says what to do when pickle or safetensors takes it, or a copy, for a whole table."""

        @classmethod
        def __torch_function__(
            cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            try:
                return kept(super().__torch_function__(func, types, args, kwargs))
            except RuntimeError as error:
                raise RuntimeError(_ONLY_A_PART) from error

        def cpu(self, *args: Any, **kwargs: Any) -> Any:
            return kept(super().cpu(*args, **kwargs))

        def to(self, *args: Any, **kwargs: Any) -> Any:
            return kept(super().to(*args, **kwargs))

        def __reduce_ex__(self, protocol: Any) -> NoReturn:
            raise TypeError(_ONLY_A_PART)

    return ShardedRows


class OneRanksPart:
    """The same refusal for a dynamic table's buckets, from a state dict's metadata."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "OneRanksPart":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(_ONLY_A_PART)
