"""Attention, in terms of the kernels that PyTorch ships."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

aten = torch.ops.aten

# In multiplications. cuDNN is the fastest, but takes tens of milliseconds to plan for each new shape.
_LEAST_WORK_FOR_A_NEW_PLAN = 2**31
_BIAS_ALIGNMENT = 8


def _is_short_and_changing(query: Tensor, key: Tensor) -> bool:
    work: Any = query.numel() * key.shape[-2]
    return isinstance(work, torch.SymInt) and work.node.estimate() < _LEAST_WORK_FOR_A_NEW_PLAN


def cudnn_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float) -> Any:
    """Attention for which PyTorch chose cuDNN, on operands that may be laid out and grouped otherwise than it saw."""
    problem = cuda.SDPAParams(query, key, value, None, 0.0, is_causal, query.shape[1] != key.shape[1])
    if _is_short_and_changing(query, key) or not cuda.can_use_cudnn_attention(problem):
        return NotImplemented
    for_backward = query.requires_grad or key.requires_grad or value.requires_grad
    kernel = aten._scaled_dot_product_cudnn_attention
    return kernel(query, key, value, None, for_backward, 0.0, is_causal, scale=scale)[0]


def _aligned(bias: Tensor, query: Tensor, length: int) -> Tensor:
    distinct = bias[
        tuple(slice(1) if isinstance(step, int) and step == 0 else slice(None) for step in bias.stride()[:-1])
    ]
    padding = (length + _BIAS_ALIGNMENT - 1) // _BIAS_ALIGNMENT * _BIAS_ALIGNMENT - length
    padded = F.pad(distinct.expand(*distinct.shape[:-1], length), (0, padding))
    return padded[..., :length].expand(*query.shape[:-1], length)


def attention_without_planning(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    """Takes the place of a call of cuDNN that PyTorch chose. It gives the first of that call's nine results."""
    if dropout_p != 0 or (bias is not None and bias.requires_grad) or not _is_short_and_changing(query, key):
        return NotImplemented
    problem = cuda.SDPAParams(query, key, value, bias, 0.0, is_causal, query.shape[1] != key.shape[1])
    if bias is None and query.shape[-1] % 8 == 0 and cuda.can_use_flash_attention(problem):
        results = aten._scaled_dot_product_flash_attention(query, key, value, 0.0, is_causal, scale=scale)
    elif cuda.can_use_efficient_attention(problem):
        bias = None if bias is None else _aligned(bias, query, key.shape[-2])
        kernel = aten._scaled_dot_product_efficient_attention
        results = kernel(query, key, value, bias, compute_log_sumexp, 0.0, is_causal, scale=scale)
    else:
        return NotImplemented
    return results[0], *[None] * 8


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    *options: Any,
) -> Any:
    """The inference fast path of `nn.MultiheadAttention`, opened up so that what surrounds attention can fuse."""
    if need_weights or mask is not None or query is not key or key is not value or query.numel() == 0:
        return NotImplemented
    batch, length, _ = query.shape
    q, k, v = F.linear(query, qkv_weight, qkv_bias).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, length, embed_dim)
    return F.linear(mixed, out_weight, out_bias), None


def masked_encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Any:
    """The inference fast path of `nn.TransformerEncoderLayer`, whose meta kernel takes no mask."""
    qkv_weight, qkv_bias, out_weight, out_bias, uses_gelu, norms_first, eps, *rest = arguments
    norm1, norm2, up, down, (mask, mask_type) = rest[:2], rest[2:4], rest[4:6], rest[6:8], (*rest[8:], None, None)[:2]
    if mask is None or mask_type not in (1, 2) or x.numel() == 0:
        return NotImplemented
    batch, length, _ = x.shape
    if mask.shape != ((batch, length) if mask_type == 1 else (batch, heads, length, length)):
        return NotImplemented
    hidden = mask.bool()[:, None, None] if mask_type == 1 else mask.bool()

    def attend(x: Tensor) -> Tensor:
        q, k, v = F.linear(x, qkv_weight, qkv_bias).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        weights = (q @ k.mT * (width // heads) ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1)
        return F.linear((weights @ v).transpose(1, 2).reshape(batch, length, width), out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        x = F.linear(x, *up)
        return F.linear(F.gelu(x, approximate="tanh" if x.is_cuda else "none") if uses_gelu else x.relu(), *down)

    for block, (gain, bias) in ((attend, norm1), (feed_forward, norm2)):
        normalize = functools.partial(F.layer_norm, normalized_shape=(width,), weight=gain, bias=bias, eps=eps)
        x = block(normalize(x)) + x if norms_first else normalize(block(x) + x)
    return x
