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


def _soft_cross_entropy(
    scores: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignored: Any = -100, smoothing: float = 0.0
) -> Any:
    """For targets that are probabilities. With class labels, PyTorch's own decomposition serves."""
    if not target.is_floating_point() or scores.ndim < 2 or ignored >= 0 or not 0 <= smoothing <= 1:
        return NotImplemented
    classes = scores.shape[1]
    if target.shape != scores.shape or classes == 0 or (weight is not None and weight.shape != (classes,)):
        return NotImplemented
    if smoothing > 0:
        target = target * (1 - smoothing) + smoothing / classes
    terms = scores.log_softmax(1, dtype=scores.dtype) * target
    if weight is not None:
        terms = terms * weight.view(classes, *[1] * (scores.ndim - 2))
    if reduction == 0:
        return -terms.sum(1)
    return -terms.sum() / math.prod((scores.shape[0], *scores.shape[2:])) if reduction == 1 else -terms.sum()


def _unflatten(source: Tensor, dim: int, sizes: Any) -> Any:
    if not sizes or not -source.ndim <= dim < source.ndim:
        return NotImplemented
    dim %= source.ndim
    given = [size for size in sizes if size >= 0 or size != -1]
    if any(size < 0 for size in given) or len(given) < len(sizes) - 1:
        return NotImplemented
    if len(given) < len(sizes):
        if math.prod(given) == 0:
            return NotImplemented
        sizes = [size if size >= 0 else source.shape[dim] // math.prod(given) for size in sizes]
    if math.prod(sizes) != source.shape[dim]:
        return NotImplemented
    return source.view(*source.shape[:dim], *sizes, *source.shape[dim + 1 :])


_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "aten::matmul": _matmul,
    "aten::cross_entropy_loss": _soft_cross_entropy,
    "aten::unflatten.int": _unflatten,
}


def symbolic_decomposition(target: str) -> Callable[..., Any] | None:
    name, _, overload = target.removeprefix("aten::").partition(".")
    if overload == "vec" and name.startswith(("upsample_", "_upsample_")):
        return functools.partial(_upsample, name)
    return _DECOMPOSITIONS.get(target)
