"""`fusion` in the bodies of kernels: the primitives that only the fuser makes, in terms of PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_CHUNK = 64  # `kLookupsOfChunk` in the extension.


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


def sum_rows(
    summands: Tensor, order: Tensor, bounds: Tensor, chunk_sums: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """The sums of the chunks of sorted lookups that have one index or else, given those, of each row's lookups."""
    ordered = summands[order].float()
    if chunk_sums is None:
        chunks, indices = (x[: len(x) // _CHUNK * _CHUNK].unflatten(0, (-1, _CHUNK)) for x in (ordered, bounds))
        return torch.where(indices[:, :1] == indices[:, -1:], chunks.sum(1), 0)
    rows = torch.repeat_interleave(bounds.diff())
    sums = ordered.new_zeros(len(bounds) - 1, summands.shape[1]).index_add_(0, rows, ordered[: len(rows)])
    return (sums if addend is None else sums + addend).to(summands.dtype)
