"""Attention, in terms of the kernels that PyTorch ships."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda


def cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`scaled_dot_product_attention` on cuDNN.

    With a mask or dropout, PyTorch's choice stands: kernels differ on rows that are all masked, and in what they draw.
    """
    if not query.is_cuda or attn_mask is not None or dropout_p != 0:
        return NotImplemented
    if not cuda.can_use_cudnn_attention(cuda.SDPAParams(query, key, value, None, 0.0, is_causal, enable_gqa)):
        return NotImplemented
    for_backward = query.requires_grad or key.requires_grad or value.requires_grad
    kernel = torch.ops.aten._scaled_dot_product_cudnn_attention
    return kernel(query, key, value, None, for_backward, 0.0, is_causal, scale=scale)[0]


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
