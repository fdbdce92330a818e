"""Makes a tensor print with the `grad_fn` that it has in eager, where compiled code has one node for many ops."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch


def make_operand(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="meta", requires_grad=requires_grad)


def replay(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], with_grad: bool) -> Any:
    """NotImplemented if the call does not work on meta tensors."""
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    try:
        with torch.set_grad_enabled(with_grad):
            return function(*args, **kwargs)
    except (RuntimeError, TypeError):
        return NotImplemented


def grad_fn_name(tensor: torch.Tensor) -> str:
    """Empty for a leaf."""
    return "" if tensor.grad_fn is None else type(tensor.grad_fn).__name__


@functools.cache
def _function_for(name: str) -> Any:
    def forward(ctx: Any, tensor: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        type(ctx).__name__ = name
        ctx.mark_dirty(tensor)
        return tensor

    return type(name, (torch.autograd.Function,), {"forward": staticmethod(forward)})


def give_grad_fn(detached: torch.Tensor, name: str) -> torch.Tensor:
    if not name:
        return detached.requires_grad_()
    with torch.enable_grad():
        _function_for(name).apply(detached, torch.empty(0, requires_grad=True))
    return detached


def showing(method: Callable[..., str], name: str) -> Callable[..., str]:
    @functools.wraps(method)
    def show(tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> str:
        return method(give_grad_fn(tensor.detach().clone(), name), *args, **kwargs)

    return show


SHOWING_METHODS = (torch.Tensor.__repr__, torch.Tensor.__format__)
