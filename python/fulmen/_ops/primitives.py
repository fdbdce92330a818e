"""The primitives in terms of PyTorch, for when no kernel is generated. Every public name here is one."""

import builtins as _builtins
from collections.abc import Callable as _Callable
from collections.abc import Sequence as _Sequence
from typing import Any as _Any

import torch as _torch
from torch import Tensor as _Tensor
from torch.nn import grad as _grad

from fulmen._autograd.formulas import composable_vjp, jvp  # noqa: F401
from fulmen._autograd.formulas import dense_vjp as vjp  # noqa: F401
from fulmen._ops.collectives import agree, all_gather, all_reduce, reduce_scatter, wait  # noqa: F401
from fulmen._ops.flash_stages import (  # noqa: F401
    flash_backward,
    flash_blind_queries,
    flash_classify_tiles,
    flash_forward,
    flash_nonfinite_keys,
    flash_order_tasks,
    flash_pack_kept,
    flash_portable_backward,
    flash_portable_forward,
    flash_prepare,
    flash_query_gradients,
)
from fulmen._ops.philox import philox, reserve_philox  # noqa: F401
from fulmen._ops.prepared import (  # noqa: F401
    commit,
    pieces,
    placed,
    reduce_segments,
    sort_lookups,
    sum_chunks,
    sum_rows,
)
from fulmen._ops.prepared import extreme_value as _extreme_value
from fulmen._ops.scored_attention import attention, attention_backward, element  # noqa: F401
from fulmen._ops.vmap import dense_vmap as vmap  # noqa: F401
from fulmen._precision import formats as _formats
from fulmen._precision import library as _library
from fulmen._precision import minifloats as _minifloats
from fulmen._pytorch import private as _private
from fulmen._pytorch.settings import rounds_float32_matmuls as _rounds_float32_matmuls
from fulmen._pytorch.tensors import restride as _restride

_HALVES = (_torch.float16, _torch.bfloat16)


def _tensors(*operands: _Any) -> list[_Tensor]:
    """The operands in their math type, numbers included."""
    like = next(x for x in operands if isinstance(x, _Tensor))
    dtype = _torch.float32 if like.dtype in _HALVES else like.dtype
    return [
        x.to(dtype) if isinstance(x, _Tensor) else _torch.full((), x, dtype=dtype, device=like.device) for x in operands
    ]


def _elementwise(function: _Callable[..., _Tensor]) -> _Callable[..., _Tensor]:
    def primitive(*operands: _Any) -> _Tensor:
        result = function(*_tensors(*operands))
        like = next(x for x in operands if isinstance(x, _Tensor))
        return result if result.dtype == _torch.bool else result.to(like.dtype)

    return primitive


for _name in """
    neg abs sign bitwise_not floor ceil trunc round exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc
    sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh add sub mul fmod pow atan2 copysign
    maximum minimum bitwise_and bitwise_or bitwise_xor eq ne lt le gt ge
""".split():  # noqa: SIM905
    globals()[_name] = _elementwise(getattr(_torch, _name))

div = _elementwise(lambda a, b: _torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"))
rough_sigmoid = _elementwise(_torch.sigmoid)
rough_erf_plus_one = _elementwise(lambda x: _torch.erfc(-x))


def where(condition: _Tensor, a: _Any, b: _Any) -> _Tensor:
    first, second = _tensors(a, b)
    return _torch.where(condition, first, second).to((a if isinstance(a, _Tensor) else b).dtype)


def convert(x: _Tensor, dtype: _torch.dtype) -> _Tensor:
    return (x.real if x.is_complex() and not dtype.is_complex else x).to(dtype, copy=True)


def copy(x: _Tensor, strides: _Sequence[int]) -> _Tensor:
    return _restride(x, strides)


class _Overwrite(_torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Any, old: _Tensor, new: _Tensor) -> _Tensor:
        return new.clone()

    @staticmethod
    def backward(ctx: _Any, *grads: _Tensor) -> tuple[_Tensor, None]:
        return grads[0], None


overwrite = _Overwrite.apply


relayout = copy


def check_index(index: _Tensor, size: int, error: str) -> _Tensor:
    if ((index < 0) | (index >= size)).any():
        raise getattr(_builtins, error)(f"an index is out of range for size {size}")
    return index.clone()


reshape = _Tensor.reshape
permute = _Tensor.permute
expand = _Tensor.expand
cat = _torch.cat
gather = _torch.gather


def detach(x: _Tensor, with_own_version: bool = False) -> _Tensor:
    return x.data if with_own_version else x.detach()


def leaf(x: _Tensor, anchor: _Tensor) -> _Tensor:
    return x.detach().requires_grad_()


def slice(x: _Tensor, dim: int, start: int, length: int, step: int) -> _Tensor:
    return x[(_builtins.slice(None),) * dim + (_builtins.slice(start, start + length * step, step),)]


def full(sizes: _Sequence[int], number: _Any, dtype: _torch.dtype, device: _torch.device) -> _Tensor:
    return _torch.full(sizes, number, dtype=dtype, device=device)


def iota(length: int, device: _torch.device) -> _Tensor:
    return _torch.arange(length, device=device)


def write(destination: _Tensor, source: _Tensor) -> None:
    destination.copy_(source)


def gradients(roots: _Any, cotangents: _Any, targets: _Any, earlier: _Any, keeps_graph: bool) -> _Any:
    found = _torch.autograd.grad(roots, targets, cotangents, keeps_graph, materialize_grads=True)
    totals = [new.clone() if old is None else old + new for old, new in zip(earlier, found, strict=True)]
    return totals[0] if len(totals) == 1 else totals


def keep(tensors: _Sequence[_Tensor]) -> None:
    """Only has them computed, for the errors that this may raise."""


def begin_backward(saved: _Sequence[_Tensor]) -> None:
    """Only keeps fusion from joining what comes before and after, as does `end_backward`."""


def end_backward(gradients: _Sequence[_Tensor]) -> None:
    pass


def write_view(base: _Tensor, source: _Tensor, strides: _Sequence[int], offset: int) -> _Tensor:
    base.as_strided(source.shape, strides, base.storage_offset() + offset).copy_(source)
    return base


def update_view(base: _Tensor, source: _Tensor, strides: _Sequence[int], offset: int) -> _Tensor:
    result = base.clone()
    write_view(result.detach(), source.detach(), strides, offset)
    return result


def after(x: _Tensor, earlier: _Sequence[_Tensor]) -> _Tensor:
    return x


def update_slice(base: _Tensor, source: _Tensor, dim: int, start: int, step: int) -> _Tensor:
    if _private.is_functorch_wrapper(source):  # A batch does not fit into a base that all examples share.
        return base.slice_scatter(source, dim, start, start + source.shape[dim] * step, step)
    result = base.clone()
    slice(result, dim, start, source.shape[dim], step).copy_(source)
    return result


def sum(x: _Tensor, dims: _Sequence[int]) -> _Tensor:
    return x.sum(list(dims), dtype=x.dtype)


def prod(x: _Tensor, dims: _Sequence[int]) -> _Tensor:
    for dim in reversed(dims):
        x = x.prod(dim, dtype=x.dtype)
    return x


def _padded_if_empty(x: _Tensor, dims: _Sequence[int], with_lowest: bool) -> _Tensor:
    """PyTorch refuses the extreme of no elements, so each empty dimension gets one that any other would beat."""
    if all(x.shape[dim] for dim in dims):
        return x
    return x.new_full(
        [1 if dim in dims else size for dim, size in enumerate(x.shape)], _extreme_value(x.dtype, with_lowest)
    )


def amax(x: _Tensor, dims: _Sequence[int]) -> _Tensor:
    return _padded_if_empty(x, dims, with_lowest=True).amax(list(dims))


def amin(x: _Tensor, dims: _Sequence[int]) -> _Tensor:
    return _padded_if_empty(x, dims, with_lowest=False).amin(list(dims))


def prefix_scan(x: _Tensor, dim: int, reduction: str, is_reversed: bool) -> _Tensor:
    if is_reversed:
        return prefix_scan(x.flip(dim), dim, reduction, False).flip(dim)
    if reduction == "logsumexp":
        return x.logcumsumexp(dim)
    return (x.cumsum if reduction == "sum" else x.cumprod)(dim, dtype=x.dtype)


def scatter_reduce(base: _Tensor, dim: int, index: _Tensor, source: _Tensor, reduction: str) -> _Tensor:
    if reduction == "sum":
        return base.scatter_add(dim, index, source)
    return base.scatter_reduce(dim, index, source, reduction)


scatter_into = scatter_reduce  # Only a kernel works in place.


def normalize_batch(x: _Tensor, weight: _Tensor | None, bias: _Tensor | None, eps: float) -> tuple[_Tensor, ...]:
    variance, mean = _torch.var_mean(_tensors(x.detach())[0], [0, *range(2, x.ndim)], correction=0, keepdim=True)
    return _torch.nn.functional.batch_norm(x, None, None, weight, bias, True, 0.0, eps), mean, variance


def normalize_groups(x: _Tensor, weight: _Tensor | None, bias: _Tensor | None, eps: float, groups: int) -> _Tensor:
    return _torch.empty_like(x).copy_(_torch.nn.functional.group_norm(x, groups, weight, bias, eps))


def encode_float(x: _Tensor, exponent_bits: int, mantissa_bits: int) -> _Tensor:
    return _minifloats.encode(x, _minifloats.Minifloat(exponent_bits, mantissa_bits))


def decode_float(codes: _Tensor, exponent_bits: int, mantissa_bits: int) -> _Tensor:
    return _minifloats.decode(codes, _minifloats.Minifloat(exponent_bits, mantissa_bits))


def transpose_codes(codes: _Tensor) -> _Tensor:
    return codes.t().clone(memory_format=_torch.contiguous_format)


def matmul(
    a: _Tensor,
    b: _Tensor,
    bias: _Tensor | None = None,
    *,
    transposed: bool = False,
    grouped: bool = False,
    **rest: _Any,
) -> _Any:
    if "exact" in rest:
        return exact_bmm(a, b)
    if "scaling" in rest:
        return scaled_mm(a, b, *(rest[name] for name in ("scale_a", "scale_b", "scaling", "is_gradient", "out_dtype")))
    if grouped or "scale_a" in rest:
        return (_torch.ops.aten._grouped_mm if grouped else _private.scaled_mm)(a, b, bias=bias, **rest)
    if transposed:
        return _torch.nn.functional.linear(a, b, bias)
    return a @ b if bias is None else (_torch.addmm if b.ndim == 2 else _torch.baddbmm)(bias, a, b, **rest)


def _product(left: _Tensor, right: _Tensor, bias: _Tensor | None, sizes: _Sequence[int]) -> _Tensor:
    product: _Tensor = _private.reshape_in_own_right(left @ right if bias is None else bias.addmm(left, right), sizes)
    return product


def exact_bmm(a: _Tensor, b: _Tensor) -> _Tensor:
    """With all of float32's digits, even if the program lets its own matmuls use TF32."""
    return _torch.bmm(a.double(), b.double()).float() if _rounds_float32_matmuls(a.is_cuda) else _torch.bmm(a, b)


def mm_add(left: _Tensor, right: _Tensor, bias: _Tensor | None, addend: _Tensor) -> _Tensor:
    return _product(left, right, bias, addend.shape).add_(addend)


def sum_of_matmuls(
    lefts: _Sequence[_Tensor], rights: _Sequence[_Tensor], bias: _Tensor | None, dtype: _torch.dtype
) -> _Tensor:
    total = _torch.cat(list(lefts), 1).float() @ _torch.cat(list(rights)).float()
    return (total if bias is None else total + bias).to(dtype)


def matmul_in_parts(a: _Tensor, b: _Tensor, parts: int) -> _Tensor:
    depth = -(-len(b) // (64 * parts)) * 64
    starts = range(0, parts * depth, depth)
    return _torch.stack([a[:, k : k + depth].float() @ b[k : k + depth].float() for k in starts])


def mm_gelu(
    left: _Tensor, right: _Tensor, bias: _Tensor | None, sizes: _Sequence[int], input_sizes: _Sequence[int] | None
) -> _Any:
    if left.is_cuda and bias is not None and input_sizes is None:
        return _private.reshape_in_own_right(_private.addmm_activation(bias, left, right, use_gelu=True), sizes)
    product = _product(left, right, bias, sizes if input_sizes is None else input_sizes)
    result = _torch.nn.functional.gelu(product.view(sizes), approximate="tanh")
    return result if input_sizes is None else (result, product)


scaled_mm = _library.scaled_mm


def record_amax(history: _Tensor, amax: _Tensor, earlier: _Tensor) -> None:
    """`earlier` is only there to be computed first."""
    _library.record_amax(history, amax)


def _planes(image: _Tensor) -> _Tensor:
    return image.movedim(-1, 1).float()


def _image(planes: _Tensor, dtype: _torch.dtype) -> _Tensor:
    return planes.movedim(1, -1).to(dtype, memory_format=_torch.contiguous_format, copy=True)


def unfold_pixels(
    x: _Tensor, window: _Any, stride: _Any, padding: _Any, dilation: _Any, sizes: _Sequence[int]
) -> _Tensor:
    patches = _torch.nn.functional.unfold(x.movedim(-1, 1), window, dilation, padding, stride)
    return patches.mT.reshape(sizes).contiguous()


def depthwise(x: _Tensor, taps: _Tensor, stride: _Any, padding: _Any, dilation: _Any, sizes: _Sequence[int]) -> _Tensor:
    weight = taps.movedim(-1, 0)[:, None]
    return _image(_torch.conv2d(_planes(x), weight, None, stride, padding, dilation, sizes[-1]), x.dtype)


def depthwise_input_gradient(
    cotangent: _Tensor, taps: _Tensor, stride: _Any, padding: _Any, dilation: _Any, sizes: _Sequence[int]
) -> _Tensor:
    planes, weight = (sizes[0], sizes[3], sizes[1], sizes[2]), taps.movedim(-1, 0)[:, None]
    gradient = _grad.conv2d_input(planes, weight, _planes(cotangent), stride, padding, dilation, sizes[3])
    return _image(gradient, cotangent.dtype)


def depthwise_tap_gradients(
    x: _Tensor, cotangent: _Tensor, stride: _Any, padding: _Any, dilation: _Any, sizes: _Sequence[int]
) -> _Tensor:
    """The first part is the whole."""
    weight, parts = (sizes[3], 1, sizes[1], sizes[2]), x.new_zeros(sizes, dtype=_torch.float32)
    gradient = _grad.conv2d_weight(_planes(x), weight, _planes(cotangent), stride, padding, dilation, sizes[3])
    parts[0] = gradient[:, 0].movedim(0, -1)
    return parts


def packed_linear(
    codes: _Tensor,
    scales: _Tensor,
    factor: _Tensor | None,
    name: str,
    block: int,
    depth: int,
    x: _Tensor,
    bias: _Tensor | None,
) -> _Tensor:
    weight = _formats.unpack(codes, scales, factor, name, block, depth, x.dtype)
    product = _torch.nn.functional.linear(x.float(), weight.float())
    return (product if bias is None else product + bias).to(x.dtype)


def constant(tensor: _Tensor) -> _Tensor:
    return tensor.detach()
