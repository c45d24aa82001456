"""Lets patterns and matrices pass through torch.export and a DataLoader."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from sparseloom._csr import CSR
from sparseloom._pattern import Pattern, Shape
from sparseloom._torch_private import default_collate_fn_map, pytree

Fields = tuple[tuple[str, ...], Any]  # the names of the children, and what else tells kinds apart


def _register(cls: type, fields_of: Callable[[Any], Fields], rebuild: Any) -> None:
    def flatten(node: Any) -> tuple[list[Any], Any]:
        names, context = fields_of(node)
        return [getattr(node, name) for name in names], context

    def flatten_with_keys(node: Any) -> tuple[list[Any], Any]:
        names, context = fields_of(node)
        return [(pytree.GetAttrKey(name), getattr(node, name)) for name in names], context

    def unflatten(children: Iterable[Any], context: Any) -> Any:
        return rebuild(context, *children)

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"sparseloom.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


def _fields_of_pattern(pattern: Pattern) -> Fields:
    """A program that is exported for one list of edges must serve another, which may repeat one."""
    order = () if pattern._edge_order is None else ("_edge_order",)
    return ("_crow", "_col", "_shape", *order), pattern._is_from_coordinates() or None


def _rebuild_pattern(
    may_repeat: bool | None, crow: Tensor, col: Tensor, shape: Shape, order: Tensor | None = None
) -> Pattern:
    pattern = Pattern._from_stored(crow, col, shape, order)
    pattern._may_repeat = bool(may_repeat)
    return pattern


_register(Pattern, _fields_of_pattern, _rebuild_pattern)
_register(CSR, lambda _: (("_pattern", "_values"), None), lambda _, *parts: CSR._wrap(*parts))

# A DataLoader's default collation stacks matrices into a batch, as it does tensors.
default_collate_fn_map[CSR] = lambda matrices, **_: CSR.stack(matrices)
