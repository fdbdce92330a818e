"""Scopes that the tracer only simulates: inference mode, autocast's nesting, and the profiler's ranges.

If a piece ends inside one, its epilogue enters it for real, and a later piece leaves it for real.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import record_function

from fulmen._lookasides.intrinsics import enter_profiled_block, leave_profiled_block, untraceable
from fulmen._pytorch.modes import autocast_dtype, set_modes
from fulmen._pytorch.private import C, set_grad_enabled


def open_scope(scope: object, enter: Callable[[Any], object]) -> None:
    """Tells the tracer how to enter a scope for real, should the piece end inside it. Never run."""
    raise NotImplementedError


def close_scope(scope: object) -> bool:
    """Asks the tracer whether this piece had opened it. Never run."""
    raise NotImplementedError


def swap_inference_mode(enabled: bool) -> bool:
    """Stands for the tracer's own flag, and is never run."""
    raise NotImplementedError


class _InferenceMode:
    """Its methods are the real ones. PyTorch's guard would also put back the other modes of the moment it was made."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = bool(enabled)
        self.was_enabled = self.had_grad = False

    def __enter__(self) -> None:
        self.had_grad = torch.is_grad_enabled()
        self.enter_guard()
        set_grad_enabled(not self.enabled)

    def enter_guard(self) -> None:
        has_grad = torch.is_grad_enabled()
        self.guard = C._InferenceMode(self.enabled)
        self.guard.__enter__()
        set_grad_enabled(has_grad)

    def __exit__(self, *exception: Any) -> None:
        modes = torch.get_default_dtype(), autocast_dtype("cpu"), autocast_dtype("cuda")
        self.guard.__exit__(*exception)
        set_modes(*modes)
        set_grad_enabled(self.had_grad)


def _enter_inference_mode(self: _InferenceMode) -> None:
    self.was_enabled, self.had_grad = swap_inference_mode(self.enabled), torch.is_grad_enabled()
    set_grad_enabled(not self.enabled)
    open_scope(self, _InferenceMode.enter_guard)


def _leave_inference_mode(self: _InferenceMode, *exception: object) -> None:
    if not close_scope(self):
        untraceable()
    swap_inference_mode(self.was_enabled)
    set_grad_enabled(self.had_grad)


def _enter_range(self: Any) -> Any:
    enter_profiled_block(self.name)
    open_scope(self, record_function.__enter__)
    return self


def leave_range(scope: record_function) -> None:
    scope.__exit__(None, None, None)


def _leave_range(self: Any, *exception: object) -> None:
    leave_profiled_block() if close_scope(self) else leave_range(self)


def leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    C._InferenceMode: lambda enabled: _InferenceMode(enabled),
    _InferenceMode.__enter__: _enter_inference_mode,
    _InferenceMode.__exit__: _leave_inference_mode,
    record_function.__enter__: _enter_range,
    record_function.__exit__: _leave_range,
    torch.clear_autocast_cache: lambda: None,  # Compiled code does not use that cache.
}
