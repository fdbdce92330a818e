"""Python that the interpreter runs in place of some of PyTorch's callables."""

from collections.abc import Callable
from typing import Any

import torch

from fulmen._capture import backward, foreach, function_transforms, optimizers
from fulmen._lookasides.intrinsics import enter_profiled_block, leave_profiled_block
from fulmen._ops import vmap
from fulmen._pytorch import arrays, private, settings, symbols
from fulmen._pytorch.private import C, TensorBase, set_grad_enabled


def swap_inference_mode(enabled: bool) -> bool:
    """Stands for the tracer's own flag, and is never run."""
    raise NotImplementedError


def compiled_code_with_transforms_or_lookasides_of_its_own() -> None:
    """Stands for a refusal by the tracer, and is never run."""
    raise NotImplementedError


class _InferenceMode:
    def __init__(self, enabled: bool) -> None:
        self.enabled = bool(enabled)

    def __enter__(self) -> None:
        self.previous = swap_inference_mode(self.enabled), torch.is_grad_enabled()
        set_grad_enabled(not self.enabled)

    def __exit__(self, *exception: object) -> None:
        swap_inference_mode(self.previous[0])
        set_grad_enabled(self.previous[1])


def _inference_mode(enabled: bool) -> _InferenceMode:
    return _InferenceMode(enabled)


def change_requires_grad(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.requires_grad_(requires_grad)


def _requires_grad_(tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    return tensor if tensor.requires_grad == requires_grad else change_requires_grad(tensor, requires_grad)


def _call_scripted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return private.source_function(function)(*args, **kwargs)


def _guarding_settings(setter: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        settings.read_settings()
        return setter(*args, **kwargs)

    return stand_in


def _same(value: object) -> object:
    return value


def _false(*args: object) -> bool:
    return False


def _nothing(*args: object) -> None:
    return None


def _enter_range(self: Any) -> Any:
    enter_profiled_block(self.name)
    return self


def _still_nested() -> int:
    return 1


TABLE: dict[Any, Callable[..., Any]] = {
    **backward.LOOKASIDES,
    **foreach.LOOKASIDES,
    **optimizers.LOOKASIDES,
    **vmap.LOOKASIDES,
    **function_transforms.LOOKASIDES,
    **symbols.LOOKASIDES,
    **arrays.array_lookasides(),
    **{setter: _guarding_settings(setter) for setter in settings.SETTERS},
    getattr(C.ScriptFunction.__call__, "__func__", C.ScriptFunction.__call__): _call_scripted,
    C._functorch.unwrap_if_dead: _same,
    C._InferenceMode: _inference_mode,
    TensorBase.requires_grad_: _requires_grad_,
    # Tensors and modes with a __torch_function__ of their own are never traced.
    C._has_torch_function: _false,
    C._has_torch_function_unary: _false,
    C._has_torch_function_variadic: _false,
    torch.profiler.record_function.__enter__: _enter_range,
    torch.profiler.record_function.__exit__: lambda *exception: leave_profiled_block(),
    # Compiled code does not use autocast's cache, which is all that these manage.
    torch.autocast_increment_nesting: _still_nested,
    torch.autocast_decrement_nesting: _still_nested,
    torch.clear_autocast_cache: _nothing,
}
