"""Lets patterns and matrices pass through torch.export and a DataLoader."""

from collections.abc import Iterable
from typing import Any

from sparseloom._csr import CSR
from sparseloom._pattern import Pattern
from sparseloom._torch_private import default_collate_fn_map, pytree


def _register(cls: type, names: tuple[str, ...], rebuild: Any) -> None:
    def flatten_with_keys(node: Any) -> tuple[list[Any], None]:
        return [(pytree.GetAttrKey(name), getattr(node, name)) for name in names], None

    def unflatten(children: Iterable[Any], _context: None) -> Any:
        return rebuild(*children)

    pytree.register_pytree_node(
        cls,
        lambda node: ([getattr(node, name) for name in names], None),
        unflatten,
        serialized_type_name=f"sparseloom.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )


_register(Pattern, ("_crow", "_col", "_shape"), Pattern._from_stored)
_register(CSR, ("_pattern", "_values"), CSR._wrap)

# A DataLoader's default collation stacks matrices into a batch, as it does tensors.
default_collate_fn_map[CSR] = lambda matrices, **_: CSR.stack(matrices)
