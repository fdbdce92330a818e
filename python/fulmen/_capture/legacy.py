"""Stand-ins for what old programs use: `Variable`, and tensor types such as `torch.LongTensor`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private

TensorType = type(torch.FloatTensor)


def _variable(
    data: Any = None, requires_grad: bool = False, volatile: bool = False, _grad_fn: Any = None, name: Any = None
) -> Tensor:
    if volatile:
        warnings.warn("volatile was removed and now has no effect. Use `with torch.no_grad():` instead.", stacklevel=2)
    if volatile and requires_grad:
        raise ValueError("Variable can't be volatile and require_grad at the same time!")
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"Variable data has to be a tensor, but got {type(data).__name__}")
    with private.DisableTorchFunctionSubclass():
        return (torch.empty(0) if data is None else data.detach()).requires_grad_(bool(requires_grad))


def _is_instance(kind: Any, value: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    with private.DisableTorchFunctionSubclass():
        is_on_device = value.is_cuda if kind.is_cuda else value.is_cpu
        return bool(is_on_device and value.dtype == kind.dtype and value.layout == kind.layout)


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    torch.autograd.Variable: _variable,
    vars(TensorType)["__instancecheck__"]: _is_instance,
}
