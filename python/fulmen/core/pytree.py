"""Nested containers, as PyTorch walks them."""

from collections.abc import Iterable
from typing import Any

from fulmen._pytorch.private import pytree as _pytree

__all__ = ["tree_flatten", "tree_map", "tree_unflatten"]

tree_flatten = _pytree.tree_flatten
tree_map = _pytree.tree_map


def tree_unflatten(values: Iterable[Any], spec: Any) -> Any:
    return spec.unflatten(list(values))
