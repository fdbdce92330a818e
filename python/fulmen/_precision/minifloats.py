"""Small floating-point types in terms of PyTorch. Generated kernels give the same bits."""

from typing import NamedTuple

import torch
from torch import Tensor


class Minifloat(NamedTuple):
    exponent_bits: int
    mantissa_bits: int

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def largest(self) -> float:
        if self in _DTYPES:
            return torch.finfo(_DTYPES[self]).max
        return (2 - 2.0**-self.mantissa_bits) * 2.0 ** (self.bias + 1)


E4M3, E5M2, E8M0, E8M23 = Minifloat(4, 3), Minifloat(5, 2), Minifloat(8, 0), Minifloat(8, 23)

_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2}


def encode(x: Tensor, kind: Minifloat) -> Tensor:
    """The byte for each float32, rounded to nearest even and saturated. E8M0 takes the exponent as it is."""
    if kind == E8M0:
        return (x.view(torch.int32) >> 23).to(torch.uint8)
    if kind in _DTYPES:
        return x.clamp(-kind.largest, kind.largest).to(_DTYPES[kind]).view(torch.uint8)
    size = x.abs().nan_to_num(kind.largest).clamp(max=kind.largest)
    exponent = ((size.view(torch.int32) >> 23) - 127).clamp(min=1 - kind.bias)
    steps = (size / _power_of_two(exponent - kind.mantissa_bits)).round().int()
    code = steps + (exponent + kind.bias - 1 << kind.mantissa_bits)
    return (code | x.signbit().int() << sum(kind)).to(torch.uint8)


def decode(codes: Tensor, kind: Minifloat) -> Tensor:
    if kind == E8M23:
        return codes.view(torch.float32).clone()
    if kind in _DTYPES:
        return codes.view(_DTYPES[kind]).float()
    wide = codes.int()
    if kind == E8M0:
        return torch.where(wide == 255, torch.nan, (wide << 23).clamp(min=1 << 22).view(torch.float32))
    size = wide & (1 << sum(kind)) - 1
    exponent = (size >> kind.mantissa_bits).clamp(min=1)
    value = (size - (exponent - 1 << kind.mantissa_bits)) * _power_of_two(exponent - kind.bias - kind.mantissa_bits)
    return torch.where(wide == size, value, -value)


def _power_of_two(exponent: Tensor) -> Tensor:
    return (exponent + 127 << 23).view(torch.float32)
