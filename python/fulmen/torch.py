"""`ltorch` in traces: a symbol for each of ATen's operators, with ATen's arguments and with its results flattened."""

import functools as _functools
import sys as _sys
from collections.abc import Callable as _Callable
from typing import Any as _Any

import torch as _torch

from fulmen._ops import operators as _operators
from fulmen._pytorch.trees import leaves as _leaves
from fulmen.core.proxies import TensorProxy as TensorLike  # noqa: F401
from fulmen.core.symbol import Symbol as _Symbol
from fulmen.core.symbol import namespaces as _namespaces
from fulmen.devices import to_torch_device  # noqa: F401
from fulmen.dtypes import to_torch_dtype  # noqa: F401

_namespaces["ltorch"] = _sys.modules[__name__]


def _flattened(function: _Callable[..., _Any]) -> _Callable[..., _Any]:
    def call(*args: _Any, **kwargs: _Any) -> _Any:
        results = _leaves(function(*args, **kwargs))
        return results[0] if len(results) == 1 else results

    return call


class _OnCopies:
    """`on_copies.aten.add_.Tensor` is that operator, applied to copies of the tensors that it would change."""

    def __init__(self, target: _Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> "_OnCopies":
        return _OnCopies(getattr(self._target, name))

    def __call__(self, *args: _Any, **kwargs: _Any) -> _Any:
        return _flattened(_operators.describe_operator(self._target).function)(*args, **kwargs)


on_copies = _OnCopies(_torch.ops)


class _CrossEntropy(_Symbol):
    """Equals `cross_entropy_loss`, but has the arguments of `torch.nn.functional.cross_entropy`."""

    def _own_arguments(self, args: tuple[_Any, ...], kwargs: dict[str, _Any]) -> _Any:
        logits, target, weight, reduction, ignore_index, smoothing = args
        return (logits, target, weight, None, ignore_index, None, ("none", "mean", "sum")[reduction], smoothing), {}


cross_entropy = _CrossEntropy(
    "cross_entropy",
    _torch.nn.functional.cross_entropy,
    module="ltorch",
    id="torch.cross_entropy_loss",
    traced_as="cross_entropy_loss",
)
true_divide = _Symbol("true_divide", _torch.true_divide, module="ltorch", id="torch.div", traced_as="div")


def torchsymbol(
    *functions: _Callable[..., _Any], id: object = None, is_prim: bool = False, tags: _Any = None
) -> _Callable[[_Callable[..., _Any]], _Symbol]:
    """A decorator that makes a symbol of a function on proxies. Compiled code calls it in place of the `functions`."""

    def declare(meta: _Callable[..., _Any]) -> _Symbol:
        symbol = _Symbol._declared(meta.__name__, meta, id=id, is_prim=is_prim, tags=tags)
        symbol._stand_for(functions)
        return symbol

    return declare


@_functools.cache
def __getattr__(name: str) -> _Symbol:
    if name in ("__path__", "__file__", "__all__", "__wrapped__"):
        raise AttributeError(name)
    function = getattr(_torch.ops.aten, name, None) or getattr(_torch.nn.functional, name, None)
    if not callable(function):
        raise AttributeError(f"PyTorch has no operator {name!r}")
    return _Symbol(name, _flattened(function), module="ltorch", id=f"torch.{name}")
