"""Timing a callable."""

import time as _time
from collections.abc import Callable as _Callable
from typing import Any as _Any

import torch as _torch

__all__ = ["benchmark_n"]


def benchmark_n(
    n: int, fn: _Callable[..., _Any], /, *args: _Any, device: str | _torch.device = "cuda:0", **kwargs: _Any
) -> float:
    """The mean milliseconds of `n` calls, after one that is not timed. It waits for `device`, if that is a GPU."""
    if type(n) is not int or n < 1:
        raise ValueError(f"n must be a positive integer, not {n!r}")
    is_gpu = _torch.device(device).type == "cuda"

    def now() -> float:
        if is_gpu and _torch.cuda.is_initialized():
            _torch.cuda.synchronize(device)
        return _time.perf_counter()

    fn(*args, **kwargs)
    start = now()
    for _ in range(n):
        fn(*args, **kwargs)
    return (now() - start) * 1e3 / n
