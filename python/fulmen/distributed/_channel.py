"""The collectives that traces start and wait for, on flat buckets of tensors."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen import _C
from fulmen._ops.collectives import channels
from fulmen.distributed._agreement import Agreement
from fulmen.distributed._backends import default_device

UNLIMITED = 1 << 60
_numbers = itertools.count()


def own_span(size: int, rank: int, ranks: int) -> tuple[int, int]:
    """Where a rank's part starts, and its length, as `torch.chunk` and DTensor divide."""
    chunk = -(-size // ranks)
    start = min(size, rank * chunk)
    return start, min(chunk, size - start)


def _resized(shape: Sequence[int], dim: int, length: int) -> list[int]:
    return [*shape[:dim], length, *shape[dim + 1 :]]


def _padded(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return torch.cat([x, x.new_zeros(_resized(x.shape, dim, missing))], dim) if missing else x


def _pieces(flat: Tensor, shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    """Views of the last dimension."""
    pieces = flat.split_with_sizes([math.prod(shape) for shape in shapes], -1)
    return [piece.view([*flat.shape[:-1], *shape]) for piece, shape in zip(pieces, shapes, strict=True)]


def under_way(buffer: Tensor, work: Any, unpack: Callable[[Tensor], list[Tensor]], *in_use: Tensor) -> Tensor:
    vars(buffer)["_fulmen_collective"] = work, unpack, in_use
    return buffer


class Channel:
    """A process group, as one kind of parallelism uses it. Data parallelism averages where tensor parallelism adds."""

    def __init__(self, kind: str, group: Any, *, averages: bool, bucket_bytes: int = 0, window_bytes: int = 0) -> None:
        self.name = f"{kind}{next(_numbers)}"
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.bucket_bytes = bucket_bytes
        self.agreement = Agreement(group)
        self.gpu = default_device(group)  # Where the CPU's tensors must go to be sent, if anywhere.
        self._scale = 1 / self.size if averages else 1
        _C.define_group(self.name, self.rank, self.size, bucket_bytes, window_bytes)
        channels[self.name] = self

    def global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self.group, rank)

    def agree(self, summary: str, elements: int) -> None:
        subject = "the collectives that they would run, so they took different paths or have different shapes"
        self.agreement.require(f"{summary}, of weight {elements}", subject)

    def _pack(self, tensors: Sequence[Tensor], scale: float) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
        unpack = functools.partial(_pieces, shapes=[x.shape for x in tensors])
        flat = tensors[0].new_empty(sum(x.numel() for x in tensors))
        for x, piece in zip(tensors, unpack(flat), strict=True):
            piece.copy_(x) if scale == 1 else torch.mul(x, scale, out=piece)
        return flat, unpack

    def all_reduce(self, tensors: Sequence[Tensor]) -> Tensor:
        flat, unpack = self._pack(tensors, self._scale)
        return under_way(flat, dist.all_reduce(flat, group=self.group, async_op=True), unpack)

    def all_gather(self, tensors: Sequence[Tensor], dims: Sequence[int], sizes: Sequence[int]) -> Tensor:
        parts = [_padded(x, dim, -(-size // self.size)) for x, dim, size in zip(tensors, dims, sizes, strict=True)]
        shapes = [part.shape for part in parts]
        mine = torch.cat([part.reshape(-1) for part in parts]) if len(parts) > 1 else parts[0].contiguous().view(-1)
        flat = mine.new_empty(self.size * mine.numel())

        def unpack(flat: Tensor) -> list[Tensor]:
            pieces = _pieces(flat.view(self.size, flat.numel() // self.size), shapes)
            return [
                piece.movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, size).contiguous()
                for piece, dim, size in zip(pieces, dims, sizes, strict=True)
            ]

        return under_way(flat, dist.all_gather_into_tensor(flat, mine, self.group, async_op=True), unpack, mine)

    def reduce_scatter(self, tensors: Sequence[Tensor], dims: Sequence[int], sizes: Sequence[int]) -> Tensor:
        chunks = [-(-size // self.size) for size in sizes]
        shapes = [_resized(x.shape, dim, chunk) for x, dim, chunk in zip(tensors, dims, chunks, strict=True)]
        rows = tensors[0].new_empty(self.size, sum(map(math.prod, shapes)))
        for x, dim, chunk, piece in zip(tensors, dims, chunks, _pieces(rows, shapes), strict=True):
            by_rank = _padded(x, dim, chunk * self.size).unflatten(dim, (self.size, chunk)).movedim(dim, 0)
            torch.mul(by_rank, self._scale, out=piece)
        mine = rows.new_empty(rows.shape[1])

        def unpack(mine: Tensor) -> list[Tensor]:
            return [
                piece.narrow(dim, 0, own_span(size, self.rank, self.size)[1]).contiguous()
                for piece, dim, size in zip(_pieces(mine, shapes), dims, sizes, strict=True)
            ]

        work = dist.reduce_scatter_tensor(mine, rows.view(-1), group=self.group, async_op=True)
        return under_way(mine, work, unpack, rows)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """In place, from that rank of the group."""
        if tensor.is_meta:
            return
        carrier = tensor.detach().contiguous()
        if self.gpu is not None and not carrier.is_cuda:
            carrier = carrier.to(self.gpu)
        dist.broadcast(carrier.view(-1).view(torch.uint8), self.global_rank(source), self.group)
        if carrier.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(carrier)
