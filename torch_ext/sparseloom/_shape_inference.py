"""What only Python can tell torch about our ops: sizes that depend on data, and vmap rules."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import sparseloom._library  # noqa: F401  (defines the ops)
from sparseloom._torch_private import check_when_known

_PLAN_BLOCK_ENTRIES = 64
_PLAN_BLOCK_WORDS = 4


def _unknown_size() -> int:
    return torch.library.get_ctx().new_dynamic_size()  # type: ignore[return-value]


def _positions(like: Tensor, *sizes: int | torch.SymInt) -> Tensor:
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


@torch.library.register_fake("sparseloom::_product_pattern")
def _product_pattern(
    crow: Tensor,
    col: Tensor,
    shape: Sequence[int],
    b_crow: Tensor,
    b_col: Tensor,
    b_shape: Sequence[int],
) -> tuple[Tensor, ...]:
    dtype = torch.promote_types(col.dtype, b_col.dtype)
    return crow.new_empty(crow.shape, dtype=dtype), col.new_empty(_unknown_size(), dtype=dtype)


@torch.library.register_fake("sparseloom::_band")
def _band(ranges: Tensor) -> tuple[Tensor, ...]:
    return _positions(ranges, ranges.numel() // 2 + 1), _positions(ranges, _unknown_size())


@torch.library.register_fake("sparseloom::_self_loops")
def _self_loops(crow: Tensor, col: Tensor, shape: Sequence[int]) -> tuple[Tensor, ...]:
    nnz = _unknown_size()
    sizes = crow.shape[0], nnz, nnz, torch.sym_min(shape[0], shape[1])
    return tuple(_positions(col, size) for size in sizes)


@torch.library.register_vmap("sparseloom::_check_unmasked")
def _check_unmasked(_info: object, dims: tuple[int], values: Tensor) -> tuple[Tensor, None]:
    return torch.ops.sparseloom._check_unmasked(values.movedim(dims[0], -1)), None


@torch.library.register_vmap("sparseloom::_attention")
def _attention(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    """The examples share the pattern, so they are just more heads."""
    crow, col, shape, *operands, scale, keep_scale = arguments
    if dims[0] is not None or dims[1] is not None:
        raise ValueError("attention: vmap cannot map over patterns; use a batched pattern")

    def as_heads(operand: Tensor | None, dim: int | None, first_head: int) -> Tensor | None:
        if operand is None:
            return None
        if dim is None:
            operand, dim = operand.expand(info.batch_size, *operand.shape), 0
        return operand.movedim(dim, first_head).contiguous()

    dense = len(shape) - 1
    moved = map(as_heads, operands, dims[3:], (dense, dense, dense, 1, 1))
    results = torch.ops.sparseloom._attention(crow, col, shape, *moved, scale, keep_scale)
    return results, [dense, dense + 1]
