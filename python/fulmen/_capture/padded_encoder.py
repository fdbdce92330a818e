"""`nn.TransformerEncoder` in inference, which drops padding by way of a nested tensor.

The stand-in masks the padding instead, and leaves zeros there as the nested tensor does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._lookasides.tables import resumable
from fulmen._pytorch import private


def _would_nest(encoder: Any, source: Tensor, padding: Any) -> bool:
    """A layer of another class, or one with hooks, is to see the nested tensor itself."""
    if not getattr(encoder, "use_nested_tensor", False) or any(layer.training for layer in encoder.layers):
        return False
    if not torch.backends.mha.get_fastpath_enabled() or torch.is_autocast_enabled():
        return False
    if source.dim() != 3 or source.is_nested or padding.shape != source.shape[:2]:
        return False
    operands = source, *encoder.layers.parameters()
    if torch.overrides.has_torch_function(operands) or not (padding.dtype == torch.bool or padding.is_floating_point()):
        return False
    if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
        return False
    is_plain = all(type(layer).forward is nn.TransformerEncoderLayer.forward for layer in encoder.layers)
    return is_plain and not any(map(private.has_forward_hooks, encoder.layers.modules()))


@resumable
def _forward(
    self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = None
) -> Any:
    if src_key_padding_mask is None or mask is not None or not _would_nest(self, src, src_key_padding_mask):
        return nn.TransformerEncoder.forward(self, src, mask, src_key_padding_mask, is_causal)
    padding = src_key_padding_mask.bool()
    dropped = torch.arange(src.shape[1], device=padding.device) >= (~padding).sum(1, keepdim=True)
    if getattr(self, "mask_check", True):  # Padding that is not all at the end is then only masked.
        dropped = dropped & (dropped == padding).all()
    else:
        padding = dropped
    if src.is_cpu:  # A GPU would have to wait for the answer.
        private.assert_async(~dropped.all(), "every position of every sequence is padding")
    output = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=is_causal is True, src_key_padding_mask=padding)
    output = output.masked_fill(dropped[..., None], 0)
    return output if self.norm is None else self.norm(output)


LOOKASIDES: dict[Any, Callable[..., Any]] = {nn.TransformerEncoder.forward: _forward}
