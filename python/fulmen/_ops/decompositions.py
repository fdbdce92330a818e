"""Decompositions that replace PyTorch's, which is missing or does something else for proxies than in eager."""

from typing import Any

import torch

from fulmen._ops.attention import masked_encoder_layer, multi_head_attention
from fulmen._pytorch import private


def _running_maximum(peak: torch.Tensor, other: torch.Tensor, *, out: torch.Tensor) -> Any:
    """As AMSGrad keeps one."""
    is_plain = out is peak and other.dtype == peak.dtype and not (peak.requires_grad or other.requires_grad)
    return peak.clamp_min_(other) if is_plain and other.shape == peak.shape else NotImplemented


def _max_pool1d(source: torch.Tensor, *options: Any) -> Any:
    """Without gradients the CPU has a kernel of its own, whose result is contiguous."""
    pooled = torch.ops.aten.max_pool1d_with_indices(source, *options)[0]
    return pooled if source.is_cuda or pooled.requires_grad else pooled.contiguous()


def _one_hot(labels: torch.Tensor, num_classes: int = -1) -> Any:
    """For proxies, PyTorch's own form takes any label and keeps their layout."""
    if labels.dtype != torch.int64 or num_classes <= 0:
        return private.composite_kernel(torch.ops.aten.one_hot.default)(labels, num_classes)
    classes = torch.arange(num_classes, device=labels.device)
    checked = classes.gather(0, labels.reshape(-1))
    return (checked.view(*labels.shape, 1) == classes).long()


DECOMPOSITIONS: dict[str, Any] = {
    "aten::_native_multi_head_attention": multi_head_attention,
    "aten::_transformer_encoder_layer_fwd": masked_encoder_layer,
    "aten::max_pool1d": _max_pool1d,
    "aten::maximum.out": _running_maximum,
    "aten::one_hot": _one_hot,
}
