"""Python that the interpreter runs in place of some of PyTorch's callables."""

from collections.abc import Callable
from typing import Any

import torch

from fulmen._capture import (
    backward,
    control_flow,
    copies,
    foreach,
    function_transforms,
    legacy,
    optimizers,
    padded_encoder,
    scopes,
    subclasses,
)
from fulmen._ops import vmap
from fulmen._pytorch import arrays, private, settings, symbols
from fulmen._pytorch.private import C, TensorBase


def change_requires_grad(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.requires_grad_(requires_grad)


def _requires_grad_(tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    if tensor.requires_grad == requires_grad or (requires_grad is True and backward.make_leaf(tensor)):
        return tensor
    return change_requires_grad(tensor, requires_grad)


def _call_scripted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return private.source_function(function)(*args, **kwargs)


def _guarding_settings(setter: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        settings.read_settings()
        return setter(*args, **kwargs)

    return stand_in


def _same(value: object) -> object:
    return value


TABLE: dict[Any, Callable[..., Any]] = {
    **backward.LOOKASIDES,
    **control_flow.LOOKASIDES,
    **copies.LOOKASIDES,
    **foreach.LOOKASIDES,
    **legacy.LOOKASIDES,
    **padded_encoder.LOOKASIDES,
    **subclasses.LOOKASIDES,
    **optimizers.LOOKASIDES,
    **scopes.LOOKASIDES,
    **vmap.LOOKASIDES,
    **function_transforms.LOOKASIDES,
    **symbols.LOOKASIDES,
    **arrays.array_lookasides(),
    **{setter: _guarding_settings(setter) for setter in settings.SETTERS},
    getattr(C.ScriptFunction.__call__, "__func__", C.ScriptFunction.__call__): _call_scripted,
    C._functorch.unwrap_if_dead: _same,
    TensorBase.requires_grad_: _requires_grad_,
}
