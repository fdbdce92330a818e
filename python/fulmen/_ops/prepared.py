"""The primitives that the passes before fusion bring in, so that their traces too can be executed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def extreme_value(dtype: torch.dtype, is_lowest: bool) -> float:
    if dtype.is_floating_point:
        return -torch.inf if is_lowest else torch.inf
    if dtype == torch.bool:
        return not is_lowest
    return torch.iinfo(dtype).min if is_lowest else torch.iinfo(dtype).max


def pieces(x: Tensor, dims: Sequence[int], outer: int, inner: int, padding: float) -> Tensor:
    first = dims[-1] + 1 - len(dims)
    rows = x.movedim(list(dims), list(range(-len(dims), 0))).flatten(-len(dims))
    filler = rows.new_full((*rows.shape[:-1], outer * inner - rows.shape[-1]), padding)
    return (
        torch.cat((rows, filler), -1).unflatten(-1, (outer, inner)).movedim((-2, -1), (first, first + 1)).contiguous()
    )


class Placement(NamedTuple):
    source: Tensor
    strides: Sequence[int]
    offset: int


def placed(
    source: Tensor, strides: Sequence[int], at: Tensor | int, size: int = 0, stride: int = 1, into: Tensor | None = None
) -> Placement:
    """The source is copied, since it may lie in the destination."""
    return Placement(source.clone(), strides, int(at) * stride)


def commit(destination: Tensor, placement: Placement) -> Tensor:
    source, strides, offset = placement
    destination.as_strided(source.shape, strides, destination.storage_offset() + offset).copy_(source)
    return destination


def sort_lookups(indices: Tensor, rows: int, padding: int) -> tuple[Tensor, ...]:
    keys = indices.int() if padding < 0 else indices.int().masked_fill(indices == padding, rows)
    keys, order = keys.sort(stable=True)
    return keys, order, torch.searchsorted(keys, torch.arange(rows + 1, dtype=keys.dtype, device=keys.device))


def reduce_segments(
    source: Tensor, dim: int, begins: Tensor, ends: Tensor, reduction: str, likely_length: int, order: Tensor | None
) -> Tensor:
    lengths = (ends - begins).clamp(min=0)
    rows = torch.repeat_interleave(lengths)
    positions = torch.arange(len(rows), device=rows.device) + (begins - lengths.cumsum(0) + lengths)[rows]
    slices = source.movedim(dim, -1)[..., positions if order is None else order[positions]]
    identity = 0 if reduction == "sum" else extreme_value(source.dtype, is_lowest=reduction == "amax")
    result = source.new_full((*slices.shape[:-1], len(begins)), identity)
    return result.scatter_reduce(-1, rows.expand_as(slices), slices, reduction).movedim(-1, dim).contiguous()


def sum_chunks(summands: Tensor, order: Tensor, keys: Tensor, *, length: int) -> Tensor:
    chunks = len(order) // length
    return summands[order[: chunks * length]].unflatten(0, (chunks, length)).sum(1, dtype=torch.float32)


def sum_rows(summands: Tensor, order: Tensor, starts: Tensor, chunk_sums: Tensor, addend: Tensor | None) -> Tensor:
    """Does without the sums of chunks. Padding goes into a last row, which is dropped."""
    rows = torch.searchsorted(starts, torch.arange(len(order), device=order.device), right=True) - 1
    sums = chunk_sums.new_zeros(len(starts), summands.shape[1]).index_put_((rows,), summands[order].float(), True)
    gradient = sums[:-1].to(summands.dtype)
    return gradient if addend is None else gradient + addend
