"""Mixed precision for one function."""

import functools as _functools
from collections.abc import Callable as _Callable
from typing import Any as _Any

import torch as _torch

from fulmen._precision import mixed as _mixed

__all__ = ["autocast"]


def autocast(func: _Callable[..., _Any], dtype: _torch.dtype) -> _Callable[..., _Any]:
    """`func` as under `torch.autocast`, on every device. `fulmen.plugins.Autocast` also has overrides."""
    if not callable(func):
        raise TypeError(f"autocast takes a function or a module, not {type(func).__name__}")
    _mixed.checked_dtype(dtype)

    @_functools.wraps(func, updated=())
    def in_mixed_precision(*args: _Any, **kwargs: _Any) -> _Any:
        with _mixed.in_precision(dtype):
            return func(*args, **kwargs)

    return in_mixed_precision
