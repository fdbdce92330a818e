"""Subclasses of `Tensor` that override PyTorch's functions, and what the tracer asks about them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private
from fulmen._pytorch.proxies import Proxy
from fulmen._pytorch.tensors import has_overrides, layout_obstacle

# Their handlers communicate, keep state in C++, or belong to another tracer.
_LEFT_TO_PYTORCH = ("fulmen.", "torch.distributed.", "torch._subclasses.", "torch.nested.")

_METADATA_WRITERS = frozenset(
    "as_strided_ detach_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_ unsqueeze_".split()  # noqa: SIM905
)
_WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)

NO_OVERRIDE = private.disabled_torch_function
read_storage_offset = private.TensorBase.storage_offset
are_enabled = private.are_overrides_enabled


def is_traceable(kind: type) -> bool:
    return not any(base.__module__.startswith(_LEFT_TO_PYTORCH) for base in kind.__mro__)


def is_wrapper(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain_beneath(tensor: Tensor) -> bool:
    """Whether nothing but its class keeps it from being a plain tensor."""
    with private.DisableTorchFunctionSubclass():
        return layout_obstacle(tensor) is None and not tensor.is_conj() and not tensor.is_neg()


def can_trace(tensor: Tensor) -> bool:
    return has_overrides(type(tensor)) and is_traceable(type(tensor)) and is_plain_beneath(tensor)


class ClassedProxy(Proxy):
    """Stands for an instance of another class. `super()` asks for `__class__`."""

    given_class: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.given_class


def give_class(proxy: Proxy, kind: type[Tensor]) -> bool:
    """False if a plain tensor cannot become one of that class."""
    if is_wrapper(kind) or not is_traceable(kind) or kind.__basicsize__ != Tensor.__basicsize__:
        return False
    vars(proxy)["given_class"], proxy.__class__ = kind, ClassedProxy
    return True


def with_class(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """Hooks and gradients belong to the very tensor. Backward may have kept any other, and needs it plain."""
    if not tensor.requires_grad and kind.__torch_function__ is not NO_OVERRIDE:
        return tensor.as_subclass(kind)
    tensor.__class__ = kind
    return tensor


def plain_view(tensor: Tensor) -> Tensor:
    """What compiled code computes with in the tensor's place. The program may yet turn gradients on."""
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else torch.enable_grad():
        return private.TensorBase.as_subclass(tensor, Tensor)


def plain_attribute(tensor: Tensor, name: str) -> Any:
    with private.DisableTorchFunctionSubclass():
        return vars(private.TensorBase)[name].__get__(tensor)


def place_in_storage(tensor: Tensor) -> dict[str, int]:
    """A dict, so that an offset which changes becomes symbolic."""
    return {"offset": int(tensor.storage_offset())}


def without_overrides(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with private.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    return call


class _Spy(Proxy):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _OverriddenError(func, kwargs is not None)


class _OverriddenError(Exception):
    pass


def placeholder(overrides: bool) -> Tensor:
    """It passes for a tensor, a number or an index."""
    return private.make_wrapper_subclass(
        _Spy if overrides else Proxy, (), dtype=torch.int64, device=torch.device("cpu")
    )


def overridden_as(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, bool] | None:
    """What a C function hands to `__torch_function__`, such as `add` for `+`, and whether it adds a dict of keywords.

    The arguments hold placeholders.
    """
    with contextlib.suppress(Exception):
        try:
            function(*args, **kwargs)
        except _OverriddenError as seen:
            return seen.args[0], seen.args[1]
    return None


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "")).partition(".")[0]


def is_binary_operator(function: Any) -> bool:
    """These answer NotImplemented in place of a TypeError."""
    name = _name_of(function)
    return name.startswith("__") and name not in ("__getitem__", "__setitem__")


def may_write(function: Any, kwargs: dict[str, Any]) -> bool:
    name = _name_of(function)
    is_operator = isinstance(function, private.OpOverload)
    if "out" in kwargs or name in _WRITING_OPERATORS or (is_operator and private.schema_of(function).is_mutable):
        return True
    return name.endswith("_") and not name.endswith("__")


def may_change_metadata(function: Any, kwargs: dict[str, Any]) -> bool:
    return kwargs.get("out") is not None or _name_of(function) in _METADATA_WRITERS
