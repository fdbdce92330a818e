"""The stages of flash attention in terms of PyTorch, which skips no tiles and so leaves their tables blank."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._ops.scored_attention import Subtrace, attention, attention_backward, tabulate

Grid = Sequence[int]  # Batches, heads, heads of keys, queries, keys, and the batches and heads of the mask.
Tables = Sequence[tuple[Sequence[int], torch.dtype, torch.device]]


def _blank(grid: Grid, *, tables: Tables, **_: Any) -> Any:
    made = [torch.zeros(sizes, dtype=dtype, device=device) for sizes, dtype, device in tables]
    return made[0] if len(made) == 1 else made


flash_classify_tiles = flash_order_tasks = flash_nonfinite_keys = flash_prepare = _blank


def flash_blind_queries(grid: Grid, *, mask: Subtrace, tables: Tables) -> Tensor:
    rows = _blank(grid, tables=tables)
    return ~tabulate(mask, rows[..., None].expand(*rows.shape, grid[4])).any(-1)


def _operands(given: dict[str, Any]) -> list[Any]:
    return [given.get(name) for name in ("queries", "keys", "values", "scale", "score", "mask")]


def flash_forward(grid: Grid, *, gives_lse: bool = False, **given: Any) -> Any:
    return attention(*_operands(given), spreads_nans="nonfinite" in given, gives_lse=gives_lse)


def flash_backward(grid: Grid, *, sums: Tensor, gradient: Tensor, **given: Any) -> Sequence[Tensor]:
    saved = [gradient, given["lse"], gradient, given.get("lse_gradient")]  # The output itself is computed again.
    of_queries, *others = attention_backward(*_operands(given), *saved, spreads_nans="nonfinite" in given)
    sums[: of_queries.numel()] = of_queries.flatten()
    return others


def flash_query_gradients(grid: Grid, *, sums: Tensor, after: Tensor, **_: Any) -> Tensor:
    sizes = (grid[0], grid[1], grid[3], after.shape[-1])
    return sums[: math.prod(sizes)].view(sizes).to(after.dtype)
