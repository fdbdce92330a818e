"""Indexing by an integer tensor with no dimensions, without reading its value as PyTorch does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch.private import TensorBase


def _takes_a_dimension(item: Any) -> bool:
    return not (item is None or item is ... or isinstance(item, bool))


def _split(x: Tensor, index: Any) -> tuple[list[Tensor | None], tuple[Any, ...]] | None:
    """Indices that keep only the chosen place of the first such dimension, and those to apply to that part."""
    items = index if isinstance(index, tuple) else (index,)
    if any(isinstance(item, Tensor) and item.dtype not in (torch.int32, torch.int64) for item in items):
        return None
    dim = 0
    for at, item in enumerate(items):
        if isinstance(item, Tensor) and item.ndim == 0:
            return [*[None] * dim, item.reshape(1)], (*items[:at], 0, *items[at + 1 :])
        dim += x.ndim - sum(map(_takes_a_dimension, items)) if item is ... else _takes_a_dimension(item)
    return None


def _get_item(x: Tensor, index: Any) -> Tensor:
    if (found := _split(x, index)) is None:
        return x[index]
    return _get_item(torch.ops.aten.index(x, found[0]), found[1])


def _set_item(x: Tensor, index: Any, value: Any) -> None:
    if (found := _split(x, index)) is None:
        x[index] = value
        return
    part = torch.ops.aten.index(x, found[0])
    _set_item(part, found[1], value)
    torch.ops.aten.index_put_(x, found[0], part)


FORMS: dict[Any, Callable[..., Any]] = {TensorBase.__getitem__: _get_item, TensorBase.__setitem__: _set_item}
