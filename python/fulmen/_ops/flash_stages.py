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


flash_classify_tiles = flash_order_tasks = flash_nonfinite_keys = flash_pack_kept = flash_prepare = _blank


def flash_blind_queries(grid: Grid, *, mask: Subtrace, tables: Tables) -> Tensor:
    rows = _blank(grid, tables=tables)
    return ~tabulate(mask, rows[..., None].expand(*rows.shape, grid[4])).any(-1)


def _operands(given: dict[str, Any]) -> list[Any]:
    return [given.get(name) for name in ("queries", "keys", "values", "scale", "score", "mask")]


def _options(grid: Grid, given: dict[str, Any]) -> dict[str, Any]:
    scores = given["queries"].new_empty(()).expand(grid[0], grid[1], grid[3], grid[4])
    options: dict[str, Any] = {name: given[name] for name in ("gives_nan_if_blind", "kept_scale") if name in given}
    for name, like in {"sinks": scores[..., :1], "kept": scores}.items():
        options[name] = tabulate(given[name], like) if name in given else None
    return {**options, "spreads_nans": "adds_fill" in given, "is_written_out": "has_split_lse" in given}


def flash_forward(grid: Grid, *, gives_lse: bool = False, **given: Any) -> Any:
    return attention(*_operands(given), **_options(grid, given), gives_lse=gives_lse)


flash_portable_forward = flash_forward


def _gradients(grid: Grid, given: dict[str, Any]) -> Sequence[Tensor]:
    """Also fills the totals, which the derivative captures after all else, with the gradients of what they are for."""
    places = given.get("differentiated", [])
    saved = [given["gradient"], given["lse"], given["gradient"], given.get("lse_gradient")]  # The output is not read.
    gradients = attention_backward(*_operands(given), *saved, differentiated=places, **_options(grid, given))
    for total, gradient in zip(given["derive"][-len(places) :] if places else [], gradients[3:], strict=True):
        total.copy_(gradient)
    return gradients[:3]


def flash_backward(grid: Grid, *, sums: Tensor, **given: Any) -> Sequence[Tensor]:
    of_queries, *others = _gradients(grid, given)
    sums[: of_queries.numel()] = of_queries.flatten()
    return others


def flash_portable_backward(grid: Grid, *, sums: Tensor | None = None, **given: Any) -> Sequence[Tensor]:
    gradients = _gradients(grid, given)
    if sums is None:
        return gradients
    sums.copy_(gradients[0].float() / given["scale"])
    return gradients[1:]


def flash_query_gradients(grid: Grid, *, sums: Tensor, after: Tensor, **_: Any) -> Tensor:
    sizes = (grid[0], grid[1], grid[3], after.shape[-1])
    return sums[: math.prod(sizes)].view(sizes).to(after.dtype)
