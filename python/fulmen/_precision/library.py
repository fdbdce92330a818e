"""What compiled code asks of PyTorch in low precision."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fulmen._precision import formats
from fulmen._precision.minifloats import E4M3, E5M2, decode
from fulmen._pytorch import private


def scaled_mm(
    left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, scaling: str, is_gradient: bool, dtype: Any
) -> Tensor:
    """`left @ right.T`, for bytes of codes. The scales of blocks are in tiles, as cuBLAS takes them."""
    if left.device.type == "cpu":
        wide = _decoded(left, left_scales, scaling, is_gradient) @ _decoded(right, right_scales, scaling, False).T
        return wide.to(dtype)
    if scaling in formats.BLOCK_FORMATS:
        return _block_scaled_mm(left, right, left_scales, right_scales, scaling, dtype)
    left = left.view(torch.float8_e5m2 if is_gradient else torch.float8_e4m3fn)
    right = right.view(torch.float8_e4m3fn).t()
    if scaling == "rowwise":
        left_scales, right_scales = left_scales.view(-1, 1), right_scales.view(1, -1)
    return private.scaled_mm(left, right, left_scales, right_scales, out_dtype=dtype, use_fast_accum=not is_gradient)


def _block_scaled_mm(
    left: Tensor, right: Tensor, left_scales: Tensor, right_scales: Tensor, scaling: str, dtype: torch.dtype
) -> Tensor:
    element = torch.float8_e4m3fn if formats.FORMATS[scaling].bits == 8 else torch.float4_e2m1fn_x2
    scale, blocks = torch.float8_e8m0fnu, functional.ScalingType.BlockWise1x32
    if scaling == "nvfp4":
        scale, blocks = torch.float8_e4m3fn, functional.ScalingType.BlockWise1x16
    tiles = functional.SwizzleType.SWIZZLE_32_4_4
    operands = (left.view(element), right.view(element).t())
    scales = (left_scales.view(scale), blocks, right_scales.view(scale), blocks)
    return functional.scaled_mm(*operands, *scales, tiles, tiles, output_dtype=dtype)


def _decoded(codes: Tensor, scales: Tensor, scaling: str, is_gradient: bool) -> Tensor:
    """Lets a trace that was made for a GPU's library run on the CPU."""
    if scaling not in formats.BLOCK_FORMATS:
        return decode(codes, E5M2 if is_gradient else E4M3) * scales
    kind = formats.FORMATS[scaling]
    rows, depth, block = codes.shape[0], codes.shape[1] * 8 // kind.bits, kind.block or 0
    tiles = scales.view(-1, -(-depth // block // 4), 32, 4, 4)
    scales = tiles.permute(0, 3, 2, 1, 4).flatten(3).flatten(0, 2)[:rows, : depth // block]
    return formats.unpack(codes, scales, torch.ones((), dtype=torch.float32), scaling, block, depth, torch.float32)


def record_amax(history: Tensor, amax: Tensor) -> None:
    """Through `data`, since another call's backward may have saved the history."""
    history.data.copy_(with_latest(history, amax))


def with_latest(history: Tensor, amax: Tensor) -> Tensor:
    """An overflow is left out, or it would spoil every step that remembers it."""
    return torch.cat([torch.where(amax < torch.inf, amax, 0).view(1).to(history.dtype), history[:-1]])
