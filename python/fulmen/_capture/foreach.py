"""PyTorch's operators on lists of tensors, as loops over ordinary ones that can be fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private

_OTHER_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}
_KEYWORDS = ("alpha", "value", "ord", "dtype", "non_blocking")


def _single_form(name: str) -> Callable[..., Any] | None:
    stem = name.removesuffix("_")
    if name == "norm":
        return torch.linalg.vector_norm
    single = getattr(Tensor if name != stem else torch, name.replace(stem, _OTHER_NAMES.get(stem, stem)), None)
    if single is None or stem not in ("addcmul", "addcdiv"):
        return single
    return lambda x, first, second, value=1: single(x, first, second, value=value)


def _as_loop(original: Callable[..., Any], single: Callable[..., Any], in_place: bool) -> Callable[..., Any]:
    def loop(*args: Any, **kwargs: Any) -> Any:
        lengths = {len(arg) for arg in args if isinstance(arg, list | tuple)}
        # A tensor with dimensions holds a number for each item, or is an error.
        is_usual = not any(isinstance(arg, Tensor) and arg.ndim > 0 for arg in args)
        if len(lengths) != 1 or 0 in lengths or not is_usual or not all(name in _KEYWORDS for name in kwargs):
            return original(*args, **kwargs)
        count = lengths.pop()
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        results = tuple([single(*row, **kwargs) for row in zip(*columns, strict=True)])
        return args[0] if in_place else results

    return loop


def _group_by_device_and_dtype(lists: Sequence[Sequence[Any]], with_indices: bool = False) -> dict[Any, Any]:
    if not lists or not lists[0] or any(len(items) not in (0, len(lists[0])) for items in lists):
        raise RuntimeError("the lists of tensors must have one length, which is not 0")
    groups: dict[Any, Any] = {}
    for index, first in enumerate(lists[0]):
        key = first.device, first.dtype
        if key not in groups:
            groups[key] = [[] for _ in lists], []
        members, indices = groups[key]
        for kept, items in zip(members, lists, strict=True):
            if items:
                kept.append(items[index])
        if with_indices:
            indices.append(index)
    return groups


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for gradient in gradients:
        found_inf.masked_fill_(gradient.isfinite().logical_not().any(), 1)
        if gradient.itemsize < inverse_scale.itemsize:  # `mul_` would round the scale to a half type on a GPU.
            gradient.copy_(gradient.float() * inverse_scale.reshape(()))
        else:
            gradient.mul_(inverse_scale.reshape(()))


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    private.group_by_device_and_dtype: _group_by_device_and_dtype,
    private.unscale_gradients: _unscale,
    **{
        operator: _as_loop(operator, single, name.endswith("_"))
        for name, operator in private.foreach_operators.items()
        if (single := _single_form(name)) is not None
    },
}
