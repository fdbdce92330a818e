"""Fulmen's own operators, `torch.ops.fulmen`, as PyTorch runs them. `src/ops/precision` compiles them."""

from typing import Any

import torch
from torch import Tensor

from fulmen._precision import formats, library
from fulmen._precision.minifloats import E4M3, E5M2, decode, encode


def rounded(matrix: Tensor, scaling: str, is_gradient: bool = False, amax: Tensor | None = None) -> Tensor:
    """What a product sees of a matrix whose rows run along its depth."""
    if matrix.numel() == 0:
        return matrix
    if scaling in formats.BLOCK_FORMATS:
        block = formats.FORMATS[scaling].block or 0
        return formats.unpack(*formats.pack(matrix, scaling, block), scaling, block, matrix.shape[1], matrix.dtype)
    wide, element = matrix.float(), E5M2 if is_gradient else E4M3
    if amax is None:
        amax = wide.abs().amax(1 if scaling == "rowwise" else (0, 1), keepdim=True)
    scale = formats.scale_for(amax.float(), element.largest)
    scaled = torch.where(wide.isfinite(), wide * (1 / scale), torch.nan)
    return (decode(encode(scaled, element), element) * scale).to(matrix.dtype)


def _scaled_product(
    left: Tensor,
    right: Tensor,
    left_dim: int,
    right_dim: int,
    scaling: str,
    is_native: bool,
    is_gradient: bool,
    left_amax: Tensor | None,
    right_amax: Tensor | None,
    history: Tensor | None,
    is_first: bool,
) -> Tensor:
    """Sums over one dimension of each of two matrices, after rounding both.

    Args:
        scaling: "tensorwise", "rowwise", or the name of a block format.
        is_native: whether compiled code uses the tensor cores for that format.
        is_gradient: whether `left` is one, and so has E5M2 for FP8.
        history: the amaxes of the result's earlier gradients, which backward scales by and adds to.
        is_first: whether that may be empty, so that backward must be ready to use the gradient's own.
    """
    left = rounded(left.movedim(left_dim, 1), scaling, is_gradient, left_amax)
    return left @ rounded(right.movedim(right_dim, 1), scaling, False, right_amax).T


def _keep_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.others = inputs[2:]


def _scaled_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *dims, scaling, is_native, _, left_amax, right_amax, history, is_first = ctx.others
    earlier = None
    if history is not None:
        amax, earlier = grad.detach().abs().amax().float(), history.amax().float()
        earlier = torch.where(earlier > 0, earlier, amax if is_first else 1.0)
        library.record_amax(history, amax)
    operands, amaxes = ctx.saved_tensors, (left_amax, right_amax)
    gradients: list[Tensor | None] = [None] * (2 + len(ctx.others))
    for side, other in ((0, 1), (1, 0)):
        if ctx.needs_input_grad[side]:
            settings = (other, 1 - dims[other], scaling, is_native, True, earlier, amaxes[other], None, False)
            gradients[side] = scaled_product(grad, operands[other], *settings).movedim(1, dims[side])
    return tuple(gradients)


def _scaled_packed_product(
    x: Tensor, weight: Tensor, codes: Tensor, scales: Tensor, factor: Tensor | None, scaling: str, is_native: bool
) -> Tensor:
    """Rounds `x` and multiplies it by a packed weight, which is given both unpacked and as it is stored."""
    return rounded(x, scaling) @ weight.T


def _scaled_packed_product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grad @ ctx.saved_tensors[1], *[None] * (1 + len(ctx.others))


def _remark(x: Tensor, layer: str, text: str) -> Tensor:
    """Leaves a line in the first traces, for `explain`."""
    return x.new_empty(0, dtype=torch.bool)


_LIBRARY = torch.library.Library("fulmen", "DEF")


def _define(name: str, function: Any, backward: Any = None) -> Any:
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    if backward is not None:
        torch.library.register_autograd(f"fulmen::{name}", backward, setup_context=_keep_arguments, lib=_LIBRARY)
    return getattr(torch.ops.fulmen, name).default


unpack = _define("unpack", formats.unpack)
scaled_product = _define("scaled_product", _scaled_product, _scaled_product_backward)
scaled_packed_product = _define("scaled_packed_product", _scaled_packed_product, _scaled_packed_product_backward)
remark = _define("remark", _remark)
