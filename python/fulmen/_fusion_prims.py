"""`fusion` in the bodies of kernels: the primitives that only the fuser makes, in terms of PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def pieces(x: Tensor, dims: Sequence[int], outer: int, inner: int, padding: Any) -> Tensor:
    kept = x.ndim - len(dims)
    flat = x.movedim(tuple(dims), tuple(range(kept, x.ndim))).flatten(kept)
    tail = flat.new_full((*flat.shape[:-1], outer * inner - flat.shape[-1]), padding)
    place = dims[-1] + 1 - len(dims)
    return torch.cat([flat, tail], -1).unflatten(-1, (outer, inner)).movedim((-2, -1), (place, place + 1))


def placed(source: Tensor, strides: Sequence[int], offset: int) -> Tensor:
    return source


def commit(destination: Tensor, source: Tensor) -> Tensor:
    return destination.copy_(source)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
