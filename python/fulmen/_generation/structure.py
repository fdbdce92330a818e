"""Takes a model's arguments apart into tensors and the rest, and puts them together again around other tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.utils import ModelOutput

_CONSTANTS = (type(None), bool, int, float, str, type, torch.dtype, torch.device)
_LAYERS = ("CacheLayerMixin", "LinearAttentionCacheLayerMixin")
_OBJECTS = (cache_utils.Cache, *(getattr(cache_utils, name) for name in _LAYERS if hasattr(cache_utils, name)))
_BOOKKEEPING = "_is_user_defined"  # No model reads it, and it would cost a compilation.


class Unfit(Exception):
    """Some argument of the model cannot live in fixed buffers."""


class Withheld:
    """Stands for an argument that grows, or is on another device. A step that uses it raises, and so is refused."""


class Leaf(NamedTuple):
    place: int


class Node(NamedTuple):
    kind: type
    names: tuple[Any, ...]
    children: tuple[Any, ...]


def flatten(item: Any, tensors: list[torch.Tensor]) -> Any:
    """Appends the tensors of `item`, and gives its structure, which is hashable."""
    if isinstance(item, _CONSTANTS):
        return item
    if isinstance(item, torch.Tensor):
        tensors.append(item)
        return Leaf(len(tensors) - 1)
    if type(item) in (list, tuple):
        return Node(type(item), (), tuple(flatten(child, tensors) for child in item))
    if isinstance(item, _OBJECTS):
        members = {name: member for name, member in vars(item).items() if name != _BOOKKEEPING}
    elif type(item) is dict or isinstance(item, ModelOutput):
        members = dict(item.items())
    else:
        raise Unfit(f"the model is given a {type(item).__name__}")
    return Node(type(item), tuple(members), tuple(flatten(member, tensors) for member in members.values()))


def rebuild(structure: Any, tensors: Sequence[torch.Tensor]) -> Any:
    if type(structure) is Leaf:
        return tensors[structure.place]
    if type(structure) is not Node:
        return structure
    kind, names, children = structure
    items = [rebuild(child, tensors) for child in children]
    if kind is list or kind is tuple:
        return kind(items)
    members = dict(zip(names, items, strict=True))
    if kind is dict:
        return members
    if issubclass(kind, ModelOutput):
        return kind(**members)
    made: Any = object.__new__(kind)
    vars(made).update(members)
    return made
