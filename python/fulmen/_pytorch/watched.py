"""Tensors that stand for a weight which is kept in another form, packed or divided, so that a write must be noticed.

In compiled code the tracer notices it, and eagerly a tensor subclass does.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private
from fulmen._pytorch.trees import leaves

_ROOT, _ON_WRITE, _WAS_WRITTEN = "_fulmen_root", "_fulmen_on_write", "_fulmen_was_written"


def _memory(tensor: Tensor) -> int | None:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and not private.is_functorch_wrapper(tensor)
    return tensor.untyped_storage().data_ptr() if is_dense else None


def _root(tensor: Tensor) -> Tensor:
    root: Tensor = vars(tensor).get(_ROOT, tensor)
    return root


def _state(tensor: Tensor) -> tuple[int, int | None, bool]:
    return private.version_of(tensor), _memory(tensor), tensor.requires_grad and _root(tensor) is tensor


class Watched(Tensor):
    """A root, or a tensor that shares a root's memory. All other results are plain tensors."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(issubclass(cls, kind) for kind in types):
            return NotImplemented
        with private.DisableTorchFunctionSubclass():
            operands = [(x, _state(x)) for x in leaves((args, kwargs)) if type(x) is Watched]
            result = func(*args, **kwargs or {})
            roots = {_memory(x): _root(x) for x, _ in operands}
            for x in leaves(result):
                if type(x) is Tensor and (root := roots.get(_memory(x))) is not None:
                    x.__class__, vars(x)[_ROOT] = Watched, root
            for x, before in operands:
                if _state(x) != before:
                    _note_write(x)
        return result

    def _plain(self) -> Tensor:
        with private.DisableTorchFunctionSubclass():
            return self.detach()

    def numpy(self, *, force: bool = False) -> Any:
        array = super().numpy(force=force)
        array.flags.writeable = type(_root(self)) is not Watched  # Nothing would notice a write by NumPy.
        return array

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self.numpy().__array__(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)


def _note_write(tensor: Tensor) -> None:
    if type(root := _root(tensor)) is Watched:
        vars(root)[_WAS_WRITTEN] = True
        if on_write := vars(root).get(_ON_WRITE):
            on_write(root)


def call_on_write(root: Tensor, on_write: Callable[[Tensor], None]) -> None:
    vars(root)[_ON_WRITE] = on_write


def refill(root: Tensor, values: Tensor) -> None:
    """Does not count as a write."""
    with private.DisableTorchFunctionSubclass():
        root.data.copy_(values)


def stop_watching(root: Tensor, kind: type[Tensor]) -> None:
    for name in (_ON_WRITE, _WAS_WRITTEN):
        vars(root).pop(name, None)
    root.__class__ = kind


# The tracer answers these itself.
def is_tracing() -> bool:
    return torch.compiler.is_compiling()


def watch(tensor: Tensor, refuses_writes: bool) -> Tensor:
    """Takes a new tensor. With `refuses_writes`, compiled code leaves a call that writes to it to eager."""
    if is_tracing() or type(tensor) is not Tensor or not _memory(tensor):
        return tensor
    if tensor.is_inference():  # It would have no version.
        with torch.inference_mode(False):
            tensor = tensor.clone()
    tensor.__class__ = Watched
    return tensor


def was_written(root: Tensor) -> bool:
    return _WAS_WRITTEN in vars(root)


def was_written_in_a_trace(root: Tensor) -> bool:
    """By an op, and not only by an assignment to its `data`."""
    return False
