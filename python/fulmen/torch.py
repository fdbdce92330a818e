"""`ltorch` in printed traces: ATen's operators, with their results flattened."""

import functools as _functools
from collections.abc import Callable as _Callable
from typing import Any as _Any

import torch as _torch

from fulmen._pytorch import operators as _operators
from fulmen._pytorch.trees import leaves as _leaves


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


@_functools.cache
def __getattr__(name: str) -> _Callable[..., _Any]:
    if name in ("__path__", "__file__", "__all__"):
        raise AttributeError(name)
    return _flattened(getattr(_torch.ops.aten, name))
