"""Marks on dimensions, and forms of PyTorch's functions that keep symbolic numbers symbolic."""

import math
from collections.abc import Callable
from typing import Any

import torch

from fulmen._pytorch.private import TensorBase
from fulmen._pytorch.trees import leaves

SYMBOLIC_TYPES: Any = (torch.SymInt, torch.SymFloat, torch.SymBool)
MARKS = "_fulmen_size_marks"
STATIC = (1, 0)  # An empty range.

_MOST_ELEMENTS_OF_A_LITERAL = 64


def size_marks(tensor: torch.Tensor) -> list[tuple[int, int, int | None]]:
    """Each marked dimension, with its least and greatest size. torch.compile's marks count too."""
    attributes = vars(tensor)
    if not attributes:
        return []
    marks: dict[int, Any] = dict.fromkeys(attributes.get("_dynamo_static_indices", ()), STATIC)
    for name in ("_dynamo_dynamic_indices", "_dynamo_weak_dynamic_indices"):
        marks |= dict.fromkeys(attributes.get(name, ()), (2, None))
    return [(dim, *bounds) for dim, bounds in (marks | attributes.get(MARKS, {})).items()]


def _select_first(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """PyTorch's indexing pins an integer index, but `select` does not."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(
        type(item) is int or item is None or item is ... or isinstance(item, slice | torch.SymInt) for item in items
    ):
        return tensor, index
    taken = [item for item in items if item is not None]
    skipped = tensor.ndim - len(taken)
    for position in reversed(range(len(taken))):
        if isinstance(taken[position], torch.SymInt):
            is_after_ellipsis = any(item is ... for item in taken[:position])
            tensor = tensor.select(position + skipped * is_after_ellipsis, taken[position])
    return tensor, tuple(item for item in items if not isinstance(item, torch.SymInt))


def _get_item(tensor: torch.Tensor, index: Any) -> Any:
    return TensorBase.__getitem__(*_select_first(tensor, index))


def _set_item(tensor: torch.Tensor, index: Any, value: Any) -> Any:
    tensor, index = _select_first(tensor, index)
    if isinstance(value, SYMBOLIC_TYPES):
        value = torch.full((), value, dtype=tensor.dtype, device=tensor.device)
    return TensorBase.__setitem__(tensor, index, value)


def _literal(original: Callable[..., Any]) -> Callable[..., Any]:
    def build(data: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
        if isinstance(data, list | tuple):
            return torch.stack([build(item, dtype, device) for item in data])
        return torch.full((), data, dtype=dtype, device=device)

    def form(data: Any, *args: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Any:
        numbers = leaves(data)
        are_plain = all(type(number) in (int, float) or isinstance(number, SYMBOLIC_TYPES) for number in numbers)
        if args or any(kwargs.values()) or not are_plain or len(numbers) > _MOST_ELEMENTS_OF_A_LITERAL:
            keywords = {name: value for name, value in (("dtype", dtype), ("device", device)) if value is not None}
            return original(data, *args, **keywords, **kwargs)
        is_real = any(isinstance(number, float | torch.SymFloat) for number in numbers)
        return build(data, dtype or (torch.get_default_dtype() if is_real else torch.int64), device)

    return form


def _new_tensor(tensor: torch.Tensor, data: Any, *, dtype: Any = None, device: Any = None, **kwargs: Any) -> Any:
    return _literal(torch.tensor)(data, dtype=dtype or tensor.dtype, device=device or tensor.device, **kwargs)


# The tracer calls these in place of their keys when an argument is a symbolic number.
SYMBOLIC_FORMS: dict[Any, Callable[..., Any]] = {
    TensorBase.__getitem__: _get_item,
    TensorBase.__setitem__: _set_item,
    TensorBase.new_tensor: _new_tensor,
    torch.tensor: _literal(torch.tensor),
    torch.as_tensor: _literal(torch.as_tensor),
}


def _numel(size: torch.Size) -> int:
    return math.prod(size)


LOOKASIDES: dict[Any, Callable[..., Any]] = {torch.Size.numel: _numel}
