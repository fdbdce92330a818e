"""`prims.attention` and its gradients in terms of PyTorch. They store the scores, which no kernel does."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Subtrace = Sequence[Any]  # A function of single elements, and then what it captures.


def element(tensor: Tensor, indices: Sequence[Tensor | int]) -> Tensor:
    return tensor[tuple(indices)]


def tabulate(subtrace: Subtrace, scores: Tensor, *leading: Tensor) -> Tensor:
    function, *captures = subtrace
    lines = (torch.arange(size, device=scores.device) for size in scores.shape)
    indices = [line.view(-1, *[1] * (scores.ndim - 1 - dim)) for dim, line in enumerate(lines)]
    captures = [torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None) for x in captures]
    table: Tensor = function(*leading, *indices, *captures)
    return table.to(scores.device).expand(scores.shape)


def attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    score: Subtrace | None,
    mask: Subtrace | None,
    *,
    dropout: float = 0.0,
    spreads_nans: bool = False,
    fill: float = -torch.inf,
    has_padding: bool = False,
    is_written_out: bool = False,
    gives_nan_if_blind: bool = False,
    sinks: Tensor | None = None,
    kept: Tensor | None = None,
    kept_scale: float = 1.0,
    gives_lse: bool = False,
    rows: Tensor | None = None,
) -> Any:
    if rows is not None:
        keys, values = (x.gather(0, rows[:, None, :, None].expand(-1, *x.shape[1:])) for x in (keys, values))
    wide = torch.promote_types(queries.dtype, torch.float32)
    group = queries.shape[1] // max(keys.shape[1], 1)
    keys, values = (x.to(wide).repeat_interleave(group, 1) for x in (keys, values))
    scores = queries.to(wide) @ keys.mT * scale
    if score is not None:
        scores = tabulate(score, scores, scores)
    if mask is not None:
        hidden = scores + fill if spreads_nans else -torch.inf
        scores = torch.where(tabulate(mask, scores), scores, hidden)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide)], -1)
    is_blind = scores.isneginf().all(-1, keepdim=True) & (not gives_nan_if_blind)
    scores = scores.masked_fill(is_blind, 0)
    weights = F.dropout(scores.softmax(-1).masked_fill(is_blind, 0)[..., : keys.shape[2]], dropout)
    output = ((weights if kept is None else weights * (kept != 0) * kept_scale) @ values).to(queries.dtype)
    if not gives_lse:
        return output
    lse = scores.logsumexp(-1).masked_fill(is_blind[..., 0], -torch.inf if queries.is_cuda else 0)
    if not is_written_out or score is None:
        return output, lse
    top = scores.amax(-1).detach()
    return output, torch.stack([(scores - top[..., None]).logsumexp(-1), top])


def attention_backward(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    score: Subtrace | None,
    mask: Subtrace | None,
    output: Tensor,
    lse: Tensor,
    output_gradient: Tensor,
    lse_gradient: Tensor | None,
    *,
    differentiated: Sequence[int] = (),
    **options: Any,
) -> tuple[Tensor, ...]:
    def forward(queries: Tensor, keys: Tensor, values: Tensor, *captures: Tensor) -> Any:
        replaced = dict(zip(differentiated, captures, strict=True))
        function = score and [replaced.get(place - 1, x) for place, x in enumerate(score)]
        return attention(queries, keys, values, scale, function, mask, gives_lse=True, **options)

    captures = [score[1 + place] for place in differentiated] if score else []
    pullback = torch.func.vjp(forward, queries, keys, values, *captures)[1]
    gradients = pullback((output_gradient, torch.zeros_like(lse) if lse_gradient is None else lse_gradient))
    return *gradients[:3], *(x.float() for x in gradients[3:])
