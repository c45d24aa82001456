"""What only Python can tell torch about our ops: sizes that depend on data, and a vmap rule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import sparseloom._library  # noqa: F401  (defines the ops)
from sparseloom._torch_private import check_when_known

_PLAN_BLOCK_ENTRIES = 64
_PLAN_BLOCK_WORDS = 4


def _unknown_size() -> int:
    return torch.library.get_ctx().new_dynamic_size()  # type: ignore[return-value]


def _positions(like: Tensor, *sizes: int) -> Tensor:
    return like.new_empty(sizes, dtype=torch.int64)


@torch.library.register_fake("sparseloom::_union")
def _union(
    crow: Tensor, col: Tensor, shape: Sequence[int], b_crow: Tensor, b_col: Tensor, op: str
) -> tuple[Tensor, ...]:
    most_entries = col.shape[0] + b_col.shape[0]
    dtype = torch.promote_types(col.dtype, b_col.dtype)
    if dtype == torch.int32:
        check_when_known(
            most_entries < 2**31, lambda: f"{op}: a union this large needs int64 indices"
        )
    blocks = (most_entries + _PLAN_BLOCK_ENTRIES - 1) // _PLAN_BLOCK_ENTRIES
    return (
        crow.new_empty(crow.shape, dtype=dtype),
        col.new_empty(_unknown_size(), dtype=dtype),
        _positions(col, blocks, _PLAN_BLOCK_WORDS),
    )


@torch.library.register_fake("sparseloom::_intersection")
def _intersection(
    crow: Tensor, col: Tensor, shape: Sequence[int], b_crow: Tensor, b_col: Tensor, op: str
) -> tuple[Tensor, ...]:
    nnz = _unknown_size()
    return (
        crow.new_empty(crow.shape),
        col.new_empty(nnz),
        _positions(col, nnz),
        _positions(col, nnz),
    )


@torch.library.register_fake("sparseloom::_coalesce")
def _coalesce(indices: Tensor, shape: Sequence[int], op: str, argument: str) -> tuple[Tensor, ...]:
    nnz = _unknown_size()
    return (
        indices.new_empty(math.prod([*shape[:-1]]) + 1),
        indices.new_empty(nnz),
        _positions(indices, indices.shape[1]),
        _positions(indices, nnz + 1),
    )


@torch.library.register_vmap("sparseloom::_check_unmasked")
def _check_unmasked(_info: object, dims: tuple[int], values: Tensor) -> tuple[Tensor, None]:
    return torch.ops.sparseloom._check_unmasked(values.movedim(dims[0], -1)), None
