"""Decompositions for symbolic sizes, of the composite operators whose own would pin them."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _broadcast(first: Any, second: Any) -> Any:
    if type(second) is int and second == 1:
        return first
    return second if (type(first) is int and first == 1) or (first != second and first == 1) else first


def _matmul(left: Tensor, right: Tensor) -> Any:
    if min(left.ndim, right.ndim) == 0 or max(left.ndim, right.ndim) <= 2:
        return NotImplemented
    if right.ndim <= 2:
        rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
        return aten._unsafe_view(rows @ right, (*left.shape[:-1], *right.shape[1:]))
    matrices = (left if left.ndim > 1 else left.unsqueeze(0), right)
    pairs = itertools.zip_longest(*(reversed(matrix.shape[:-2]) for matrix in matrices), fillvalue=1)
    batch = [_broadcast(*pair) for pair in pairs][::-1]
    stacks = [m.expand(*batch, *m.shape[-2:]).reshape(math.prod(batch), *m.shape[-2:]) for m in matrices]
    return aten._unsafe_view(torch.bmm(*stacks), (*batch, *left.shape[-2:-1], right.shape[-1]))


def _upsample(name: str, image: Tensor, sizes: Any, *options: Any) -> Any:
    *flags, scales = options
    if (sizes is None) == (scales is None) or len(sizes or scales) != image.ndim - 2:
        return NotImplemented
    if sizes is None:
        pairs = zip(image.shape[2:], scales, strict=True)
        sizes = [size * int(scale) if scale.is_integer() else math.floor(size * scale) for size, scale in pairs]
    return getattr(aten, name).default(image, sizes, *flags, *(scales or ()))


def symbolic_decomposition(target: str) -> Callable[..., Any] | None:
    name, _, overload = target.removeprefix("aten::").partition(".")
    if overload == "vec" and name.startswith(("upsample_", "_upsample_")):
        return functools.partial(_upsample, name)
    return _matmul if target == "aten::matmul" else None
