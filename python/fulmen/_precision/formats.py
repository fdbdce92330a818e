"""The formats of packed weights, in terms of PyTorch. `src/base/number_format.cpp` defines them."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fulmen._C import PACKING_UNIT, ElementKind, NumberFormat, ScaleKind, number_formats
from fulmen._precision.minifloats import E4M3, E8M0, Minifloat, decode, encode

_LEAST_AMAX = 2.0**-100  # Keeps a scale and its reciprocal finite.
_ELEMENTS_AT_ONCE = 1 << 22  # Bounds the temporaries.

# The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) defines.
_NORMAL_LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


def scale_for(amax: Tensor, largest: float) -> Tensor:
    # By a tensor, since on a GPU PyTorch divides by a number through its reciprocal.
    return amax.clamp(min=_LEAST_AMAX) / amax.new_full((), largest)


def _amax(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(-1, keepdim=True)


class Format:
    """Maps blocks of float32, along the last dimension, to a code for each element and a scale for each block."""

    default_block: int | None = None  # None is a whole row.
    scale_dtype = torch.int32  # The bits of a float, which `Module.half()` then leaves alone.

    def __init__(self, definition: NumberFormat) -> None:
        self.bits = definition.bits
        self.has_fixed_block = definition.block != 0
        self.block = definition.block or self.default_block
        self.element = Minifloat(definition.exponent_bits, definition.mantissa_bits)

    def factor(self, matrix: Tensor) -> Tensor | None:
        """A second level of scaling, for the whole matrix."""
        return None

    def encode(self, blocks: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def decode(self, codes: Tensor, scales: Tensor, factor: Tensor | None) -> Tensor:
        raise NotImplementedError


class _Int8(Format):
    def encode(self, blocks: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        scales = scale_for(_amax(blocks), 127)
        return (blocks / scales).round().to(torch.int8).view(torch.uint8), scales.view(torch.int32)

    def decode(self, codes: Tensor, scales: Tensor, factor: Tensor | None) -> Tensor:
        return codes.view(torch.int8) * scales.view(torch.float32)


class _Int4(Format):
    """A stored scale has a bfloat16 in its upper half, and the code for zero in its lower."""

    default_block = 128

    def encode(self, blocks: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        low, high = blocks.amin(-1, keepdim=True).clamp(max=0), blocks.amax(-1, keepdim=True).clamp(min=0)
        scales = scale_for(high / 2 - low / 2, 7.5).bfloat16().float()
        zeros = (-low / scales).round().clamp(max=15)
        codes = ((blocks / scales).round() + zeros).clamp(0, 15)
        return codes.to(torch.uint8), scales.view(torch.int32) | zeros.int()

    def decode(self, codes: Tensor, scales: Tensor, factor: Tensor | None) -> Tensor:
        return (codes - (scales & 15)) * (scales & -0x10000).view(torch.float32)


class _NF4(Format):
    default_block = 64

    def encode(self, blocks: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        scales = scale_for(_amax(blocks), 1)
        borders = blocks.new_tensor([(low + high) / 2 for low, high in itertools.pairwise(_NORMAL_LEVELS)])
        return torch.bucketize(blocks / scales, borders, out_int32=True).to(torch.uint8), scales.view(torch.int32)

    def decode(self, codes: Tensor, scales: Tensor, factor: Tensor | None) -> Tensor:
        return torch.tensor(_NORMAL_LEVELS, dtype=torch.float32, device=codes.device)[codes.int()] * scales.view(
            torch.float32
        )


class Scaled(Format):
    """Small floats under a float32 scale."""

    def encode(self, blocks: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        scales = scale_for(_amax(blocks), self.element.largest)
        return encode(blocks * (1 / scales), self.element), scales.view(torch.int32)

    def decode(self, codes: Tensor, scales: Tensor, factor: Tensor | None) -> Tensor:
        return decode(codes, self.element) * scales.view(torch.float32)


class _Microscaled(Scaled):
    scale_dtype = torch.uint8

    def encode(self, blocks: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        scales = encode(_amax(blocks) * 2.0 ** -math.floor(math.log2(self.element.largest)), E8M0)
        return encode(blocks * (1 / decode(scales, E8M0)), self.element), scales

    def decode(self, codes: Tensor, scales: Tensor, factor: Tensor | None) -> Tensor:
        return decode(codes, self.element) * decode(scales, E8M0)


class _TwoLevel(Scaled):
    scale_dtype = torch.uint8

    def factor(self, matrix: Tensor) -> Tensor:
        return scale_for(torch.maximum(matrix.amax(), -matrix.amin()).float(), self.element.largest * E4M3.largest)

    def encode(self, blocks: Tensor, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        assert factor is not None
        scales = encode(_amax(blocks) / blocks.new_full((), self.element.largest) / factor, E4M3)
        steps = decode(scales, E4M3) * factor
        return encode(blocks / torch.where(steps == 0, 1, steps), self.element), scales

    def decode(self, codes: Tensor, scales: Tensor, factor: Tensor | None) -> Tensor:
        assert factor is not None
        return decode(codes, self.element) * (decode(scales, E4M3) * factor)


_CLASSES = {
    (ElementKind.INTEGER, ScaleKind.FLOAT32): _Int8,
    (ElementKind.OFFSET_INTEGER, ScaleKind.FLOAT32): _Int4,
    (ElementKind.NORMAL_FLOAT, ScaleKind.FLOAT32): _NF4,
    (ElementKind.FLOAT, ScaleKind.FLOAT32): Scaled,
    (ElementKind.FLOAT, ScaleKind.POWER_OF_TWO): _Microscaled,
    (ElementKind.FLOAT, ScaleKind.TWO_LEVEL): _TwoLevel,
}
FORMATS: dict[str, Format] = {each.name: _CLASSES[each.element, each.scale](each) for each in number_formats()}
BLOCK_FORMATS = [name for name, each in FORMATS.items() if each.has_fixed_block]


class Packed(NamedTuple):
    codes: Tensor
    scales: Tensor
    factor: Tensor | None  # The bits of a float32.


def padded_depth(depth: int) -> int:
    return depth + -depth % PACKING_UNIT


def _in_blocks(matrix: Tensor, block: int) -> Tensor:
    return pad(matrix, (0, -matrix.shape[1] % block)).unflatten(1, (-1, block))


def _regrouped(items: Tensor, bits: int, new_bits: int) -> Tensor:
    """The same stream of bits in each row, lowest first, cut into items of another width."""
    if bits == new_bits:
        return items
    total = math.lcm(bits, new_bits)
    parts = items.unflatten(1, (-1, total // bits)).unbind(2)
    words = sum(((part if total == 8 else part.int()) << bits * i for i, part in enumerate(parts[1:], 1)), parts[0])
    cut = [(words >> shift & (1 << new_bits) - 1).to(torch.uint8) for shift in range(0, total, new_bits)]
    return torch.stack(cut, 2).flatten(1)


def _pieces(matrix: Tensor, depth: int) -> tuple[Tensor, ...]:
    return (matrix,) if matrix.is_meta else matrix.split(max(_ELEMENTS_AT_ONCE // depth, 1))


def pack(matrix: Tensor, name: str, block: int) -> Packed:
    kind, depth = FORMATS[name], padded_depth(matrix.shape[1])
    factor = kind.factor(matrix)
    codes, scales = [], []
    for rows in _pieces(matrix, depth):
        encoded, scaled = kind.encode(
            _in_blocks(pad(rows.float().contiguous(), (0, depth - rows.shape[1])), block), factor
        )
        codes.append(_regrouped(encoded.flatten(1)[:, :depth], kind.bits, 8))
        scales.append(scaled.squeeze(2))
    return Packed(torch.cat(codes), torch.cat(scales), None if factor is None else factor.view(torch.int32))


def unpack(
    codes: Tensor, scales: Tensor, factor: Tensor | None, name: str, block: int, depth: int, dtype: torch.dtype
) -> Tensor:
    kind = FORMATS[name]
    factor = None if factor is None else factor.view(torch.float32)
    result = codes.new_empty(codes.shape[0], depth, dtype=dtype)
    for rows, own_codes, own_scales in zip(*(_pieces(x, depth) for x in (result, codes, scales)), strict=True):
        blocks = _in_blocks(_regrouped(own_codes, 8, kind.bits), block)
        rows.copy_(kind.decode(blocks, own_scales.unsqueeze(2), factor).flatten(1)[:, :depth])
    return result
