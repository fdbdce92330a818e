"""The settings of a thread that change what tensor operations do."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from fulmen._pytorch import private

# The extension compares descriptions by identity.
_descriptions: dict[Any, Any] = {}


def describe_dispatch_modes() -> str:
    """Why nothing can be compiled. It is empty if there is nothing to warn of."""
    return "" if private.is_exporting() else "a TorchDispatchMode is active"


def describe_devices(gpu: int) -> object:
    """A key for the default and current devices, or a string saying why nothing can be compiled."""
    devices = tuple(
        private.default_device_of(private.function_mode_at(i)) for i in range(private.function_mode_count())
    )
    if None in devices:
        return "a TorchFunctionMode is active"
    key = (gpu, devices)
    return _descriptions.setdefault(key, key)


@contextlib.contextmanager
def _without_dispatch_mode() -> Iterator[None]:
    mode = private.pop_dispatch_mode()
    try:
        yield
    finally:
        private.push_dispatch_mode(mode)


def without_selective_checkpoint() -> Any:
    """A context in which a checkpoint's policy sees no op, so that all is recomputed. None if none is the only mode."""
    is_selective = private.dispatch_mode_count() == 1 and private.is_selective_checkpoint(private.dispatch_mode_at(0))
    return _without_dispatch_mode() if is_selective else None


def leave_dispatch_modes(kept: int) -> None:
    """A signal's exception can come between any two lines, so no `finally` is sure to pop a mode."""
    while private.dispatch_mode_count() > kept:
        private.pop_dispatch_mode()


def autocast_dtype(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def set_modes(default_dtype: torch.dtype, cpu_autocast: torch.dtype | None, cuda_autocast: torch.dtype | None) -> None:
    if torch.get_default_dtype() != default_dtype:
        torch.set_default_dtype(default_dtype)
    for device, dtype in (("cpu", cpu_autocast), ("cuda", cuda_autocast)):
        torch.set_autocast_enabled(device, dtype is not None)
        if dtype is not None:
            torch.set_autocast_dtype(device, dtype)


def read_autocast_settings() -> tuple[torch.dtype, torch.dtype, bool]:
    """Those that matter only once autocast is turned on."""
    return torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda"), torch.is_autocast_cache_enabled()


def write_autocast_settings(cpu_dtype: torch.dtype, cuda_dtype: torch.dtype, caches: bool) -> None:
    torch.set_autocast_dtype("cpu", cpu_dtype)
    torch.set_autocast_dtype("cuda", cuda_dtype)
    torch.set_autocast_cache_enabled(caches)


@contextlib.contextmanager
def autocast_settings_kept() -> Iterator[None]:
    previous = read_autocast_settings()
    try:
        yield
    finally:
        write_autocast_settings(*previous)


@contextlib.contextmanager
def modes_kept_while_tracing() -> Iterator[None]:
    """A trace really enters function modes, such as a default device's, and may stop before it leaves them."""
    modes = [private.function_mode_at(i) for i in range(private.function_mode_count())]
    try:
        with autocast_settings_kept():
            yield
    finally:
        while private.function_mode_count():
            private.pop_function_mode()
        for mode in modes:
            private.push_function_mode(mode)


@contextlib.contextmanager
def using_modes(inference: bool, *modes: Any) -> Iterator[None]:
    previous = torch.get_default_dtype(), autocast_dtype("cpu"), autocast_dtype("cuda")
    changes_inference = inference != torch.is_inference_mode_enabled()
    with torch.inference_mode(inference) if changes_inference else contextlib.nullcontext(), autocast_settings_kept():
        set_modes(*modes)
        torch.set_autocast_cache_enabled(False)  # Nothing would clear it.
        try:
            yield
        finally:
            set_modes(*previous)


def using_device(index: int) -> Any:
    return torch.cuda.device(index)


@contextlib.contextmanager
def private_autograd() -> Iterator[None]:
    """For an autograd graph of our own, which the user's saved-tensor hooks must not see."""
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
    with hooks if private.has_saved_tensor_hooks() else contextlib.nullcontext():
        yield
