"""The primitives that communicate. A trace names its channel, which `fulmen.distributed` made."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

channels: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()


def agree(channel: str, summary: str, elements: int) -> None:
    channels[channel].agree(summary, elements)


def all_reduce(tensors: Sequence[Tensor], channel: str) -> Any:
    return channels[channel].all_reduce(tensors)


def all_gather(tensors: Sequence[Tensor], channel: str, dims: Sequence[int], sizes: Sequence[int]) -> Any:
    return channels[channel].all_gather(tensors, dims, sizes)


def reduce_scatter(tensors: Sequence[Tensor], channel: str, dims: Sequence[int], sizes: Sequence[int]) -> Any:
    return channels[channel].reduce_scatter(tensors, dims, sizes)


def wait_for_all(buffer: Tensor) -> Any:
    work, unpack, _ = vars(buffer).pop("_fulmen_collective")
    if work is not None:
        work.wait()
    return unpack(buffer)


def wait(buffer: Tensor) -> Any:
    results = wait_for_all(buffer)
    return results[0] if len(results) == 1 else results


def refresh(state: Any) -> None:
    """Compiled code calls this among its guards, before it reads what `state.refresh()` brings up to date."""
    state.refresh()
