"""Custom autograd functions and tensor hooks inside compiled code.

The interpreter runs these stand-ins. A user's backward or hook is not traced: PyTorch calls it, as in eager.
"""

import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, FunctionMeta
from torch.utils.hooks import RemovableHandle

from fulmen._autograd import engine
from fulmen._capture.function_transforms import is_transforming
from fulmen._lookasides.intrinsics import untraceable
from fulmen._lookasides.tables import resumable
from fulmen._pytorch import private


def hook_handles() -> list[Any]:
    """Stands for the tracer's own list of the hooks that this call has registered, and is never run."""
    raise NotImplementedError


class _Context(FunctionCtx):
    """Collects what `forward` puts on its `ctx`."""

    __slots__ = ("needs_input_grad",)
    needs_input_grad: tuple[bool, ...]


# Not an argument of `apply`, since the user's backward returns one gradient for each of those.
_handover = threading.local()


def _replay_forward(ctx: Any, *args: Any) -> Any:
    function, state, result = vars(_handover).pop("value")
    ctx.users_function = function
    for name, value in state.items():
        setattr(ctx, name, value)
    return result


def _call_backward(ctx: Any, *grads: Any) -> Any:
    function = ctx.users_function
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    return backward(ctx, list(grads)) if getattr(function, "boxed_grads_call", False) else backward(ctx, *grads)


_nodes: weakref.WeakKeyDictionary[type, Any] = weakref.WeakKeyDictionary()


def attach_backward(function: type, args: tuple[Any, ...], state: dict[str, Any], result: Any) -> Any:
    """Gives a result that is already computed the history that `function.apply(*args)` would."""
    if function not in _nodes:
        methods = {"forward": staticmethod(_replay_forward), "backward": staticmethod(_call_backward)}
        _nodes[function] = type(function.__name__, (torch.autograd.Function,), methods)
    _handover.value = function, state, result
    return _nodes[function].apply(*args)


def _define_function(function: Any, *definition: object) -> None:
    """A class made during the trace needs no node type of its own, nor a number from PyTorch's counter."""
    function.made_while_tracing = True


@resumable
def _apply_with_defaults(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the versions of torch whose `apply` does this in C++."""
    if function.setup_context is not torch.autograd.Function.setup_context:
        bound = inspect.signature(function.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    return _apply(function, *args, **kwargs)


@resumable
def _apply(function: Any, /, *args: Any) -> Any:
    if is_transforming():
        untraceable("it applies an autograd.Function inside a function transform")
    ctx = _Context()
    tensors = tuple(arg if isinstance(arg, torch.Tensor) else None for arg in args)
    ctx.needs_input_grad = tuple(tensor is not None and tensor.requires_grad for tensor in tensors)
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            result = function.forward(ctx, *args)
        else:
            result = function.forward(*args)
            function.setup_context(ctx, args, result)
    if not torch.is_grad_enabled() or not any(ctx.needs_input_grad):
        return result
    # Later calls would reuse the class, with the tensors of this call in its closure.
    if getattr(function, "made_while_tracing", False) and (function.backward.__closure__ or function.vjp.__closure__):
        untraceable("it applies an autograd.Function that it has defined, whose backward has a closure")
    return attach_backward(function, tensors, dict(vars(ctx)), result)


class HookHandle(RemovableHandle):
    """Registers a hook from the epilogue, where the hook and the tensor are real, and then turns into PyTorch's handle.

    No hook stands for `retain_grad`.
    """

    __slots__ = ()  # So that the epilogue is given this very object, and no copy.

    def __init__(self, tensor: torch.Tensor, hook: Callable[..., Any] | None) -> None:
        self.tensor: torch.Tensor | None = tensor
        # A hook stays with the tensor's present node, even if the program goes on to write to the tensor.
        self.site = None if hook is None or tensor.is_leaf else engine.hook_site(tensor)
        self.hook = hook

    def attach(self) -> None:
        if self.tensor is None:
            real = RemovableHandle(OrderedDict())
        elif self.hook is None:
            return self.tensor.retain_grad()
        else:
            real = engine.register_hook(self.tensor if self.site is None else self.site, self.hook)
        self.__dict__, self.__class__ = vars(real), RemovableHandle  # type: ignore[assignment]

    def remove(self) -> None:
        self.tensor = self.site = None


def _register_hook(tensor: torch.Tensor, hook: Callable[..., Any] | None) -> HookHandle:
    if not tensor.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    handle = HookHandle(tensor, hook)
    handle.attach()
    hook_handles().append(handle)
    return handle


def _retain_grad(tensor: torch.Tensor) -> None:
    _register_hook(tensor, None)


def _set_up_backward_hook(hook: Any, tensors: Any) -> None:
    untraceable("there is a backward hook on", hook.module)


def lookasides() -> dict[Any, Callable[..., Any]]:
    apply = vars(private.FunctionBase)["apply"]
    return {
        apply: _apply_with_defaults if vars(torch.autograd.Function)["apply"] is apply else _apply,
        FunctionMeta.__init__: _define_function,
        torch.Tensor.register_hook: _register_hook,
        private.TensorBase.retain_grad: _retain_grad,
        **dict.fromkeys(private.backward_hook_setups, _set_up_backward_hook),
    }
