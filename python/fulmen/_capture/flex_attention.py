"""A stand-in for `flex_attention`. It computes what PyTorch's does, in a form that becomes one attention op."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._ops import vmap

_MODULE = "torch.nn.attention.flex_attention"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_CHECKED_OPTIONS = ("BACKEND", "OUTPUT_LOGSUMEXP", "OUTPUT_MAX")


def _has_usual_heads(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    operands = (query, key, value)
    if any(x.ndim != 4 or x.dtype != query.dtype or x.device != query.device or x.numel() == 0 for x in operands):
        return False
    if not query.is_cuda and any(x.requires_grad for x in operands):
        return False
    heads_fit = query.shape[1] % key.shape[1] == 0 if enable_gqa else query.shape[1] == key.shape[1]
    sizes_fit = key.shape[:3] == value.shape[:3] and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
    return query.dtype in _DTYPES and heads_fit and sizes_fit


def _has_usual_mask(flex: Any, block_mask: Any, query: Tensor, key: Tensor) -> bool:
    """Without a function, a mask is only its blocks, which PyTorch heeds under `torch.compile` and not otherwise."""
    return block_mask is None or (
        block_mask.mask_mod is not flex.noop_mask
        and tuple(block_mask.shape[-2:]) == (query.shape[2], key.shape[2])
        and block_mask.kv_num_blocks.device == query.device
    )


def _tabulate(function: Callable[..., Tensor], scores: Tensor, takes_scores: bool) -> Tensor:
    leading = (scores,) if takes_scores else ()
    for dim in reversed(range(4)):
        function = torch.vmap(function, (0,) * len(leading) + tuple(0 if each == dim else None for each in range(4)))
    positions = [torch.arange(size, device=scores.device) for size in scores.shape]
    vmap.push_indexing_mode()
    try:
        return function(*leading, *positions)
    finally:
        vmap.pop_indexing_mode()


def _laid_out_like(output: Tensor, query: Tensor) -> Tensor:
    order = [*sorted(range(3), key=lambda dim: -query.stride()[dim]), 3]
    dense = output.permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute([order.index(dim) for dim in range(4)])


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    **more: Any,
) -> Any:
    flex = sys.modules[_MODULE]
    wanted = more.get("return_aux")
    if (
        any(name != "return_aux" for name in more)
        or (wanted is not None and (return_lse or wanted.max_scores))
        or any(name in _CHECKED_OPTIONS for name in kernel_options or ())
        or not _has_usual_heads(query, key, value, enable_gqa)
        or not _has_usual_mask(flex, block_mask, query, key)
    ):
        options = (score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options)
        return flex.flex_attention(query, key, value, *options, **more)

    torch.are_deterministic_algorithms_enabled()  # The choice of kernels depends on it, so it must be guarded.
    device = query.device.type
    if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    with torch.autocast(device, enabled=False):
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(wide) @ key.to(wide).mT * (1 / math.sqrt(query.shape[3]) if scale is None else scale)
        changed = scores if score_mod is None else _tabulate(score_mod, scores, True).to(wide)
        if block_mask is not None:
            changed = torch.where(_tabulate(block_mask.mask_mod, scores, False), changed, -math.inf)
        output = _laid_out_like(torch.ops.aten._safe_softmax(changed, -1).to(query.dtype) @ value, query)
    if wanted is not None:
        return output, flex.AuxOutput(changed.logsumexp(-1) if wanted.lse else None, None)
    return (output, changed.logsumexp(-1)) if return_lse else output


def is_compiled_flex_attention(wrapper: Any) -> bool:
    """That runs PyTorch's own kernel, which goes by a mask's blocks as well as its function."""
    return getattr(wrapper.__wrapped__, "__module__", None) == _MODULE and wrapper.__name__ == "flex_attention"


def flex_lookasides() -> dict[Any, Callable[..., Any]]:
    flex = sys.modules.get(_MODULE)
    return {flex.flex_attention: _flex_attention} if flex else {}
