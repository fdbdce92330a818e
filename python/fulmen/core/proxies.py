"""The tensors of a trace."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulmen import _C
from fulmen._pytorch.trees import map_leaves
from fulmen.core._context import current_trace, recording, recording_into
from fulmen.devices import Device, to_torch_device

__all__ = ["AnyProxy", "Proxy", "TensorProxy", "Variable", "unvariableify", "variableify"]


class Editor:
    """Gives each value one proxy, so that `is` tells whether two are the same."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.proxies: dict[Any, Any] = {}

    def to_proxies(self, tree: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, _C.Value):
                return leaf
            return self.proxies[leaf] if leaf in self.proxies else object.__new__(TensorProxy)._show(self, leaf)

        return map_leaves(convert, tree)

    @staticmethod
    def to_values(tree: Any) -> Any:
        def convert(leaf: Any) -> Any:
            if isinstance(leaf, slice):
                return slice(*map(convert, (leaf.start, leaf.stop, leaf.step)))
            return leaf._value if isinstance(leaf, TensorProxy) else leaf

        return map_leaves(convert, tree)

    def run(self, method: Callable[..., Any], *args: Any) -> Any:
        """The extension calls PyTorch on proxies of its own, which must not be recorded a second time."""
        with recording_into(None):
            return method(*args)


class TensorProxy:
    """A tensor without data. While a trace is being recorded, it takes PyTorch's functions, methods and operators.

    Make one to describe a result: in a meta function, or for `Symbol.bind`. The trace chooses its name.
    """

    _editor: Editor
    _value: Any
    name: str
    shape: tuple[Any, ...]
    dtype: torch.dtype
    device: Device

    def __init__(
        self,
        name: str | None = None,
        *,
        like: Any = None,
        shape: Sequence[Any] | None = None,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> None:
        if like is None and (shape is None or device is None or dtype is None):
            raise TypeError("TensorProxy needs `like`, or all of `shape`, `device` and `dtype`")
        uses_like = isinstance(like, TensorProxy) and recording.get() is None
        editor = like._editor if uses_like else current_trace("a new TensorProxy")._editor
        sizes, strides = (like.shape, like.stride()) if shape is None else (tuple(shape), None)
        place = to_torch_device(like.device if device is None else device)
        if place.type == "cuda" and place.index is None:
            place = torch.device("cuda", torch.cuda.current_device())
        self._show(editor, editor.native.new_value(sizes, strides, dtype or like.dtype, place, requires_grad))

    def _show(self, editor: Editor, value: Any) -> "TensorProxy":
        self._editor, self._value = editor, value
        self.name, self.dtype, self.device = value.name, value.dtype, Device(value.device)
        self.shape = tuple(editor.native.sizes(value))
        editor.proxies[value] = self
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def requires_grad(self) -> bool:
        return bool(self._editor.native.requires_grad(self._value))

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(self._editor.native.strides(self._value))
        return strides if dim is None else strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return current_trace("an operation on a TensorProxy")._record(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("_") else getattr(torch.Tensor, name, None)
        if member is None:
            raise AttributeError(f"a TensorProxy has no attribute {name!r}")
        if callable(member):
            return _recorded(member).__get__(self)
        return _recorded(member.__get__)(self)

    def __eq__(self, other: object) -> Any:
        return self is other if recording.get() is None else _recorded(torch.Tensor.__eq__)(self, other)

    def __ne__(self, other: object) -> Any:
        return self is not other if recording.get() is None else _recorded(torch.Tensor.__ne__)(self, other)

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name} is a proxy, so it has no truth value")

    def __iter__(self) -> Any:
        return iter(self.unbind(0))

    def __repr__(self) -> str:
        return f"<TensorProxy {self._editor.native.annotation(self._value)}>"


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: TensorProxy.__torch_function__(method, (), args, kwargs)


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "abs", "invert", "lt", "le", "gt", "ge", "getitem"):
    setattr(TensorProxy, f"__{_name}__", _recorded(getattr(torch.Tensor, f"__{_name}__")))

Proxy = TensorProxy


class AnyProxy:
    """For `isinstance`. A trace holds other objects than tensors as they are, so there are no instances."""


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """A proxy as the key of a dict or a member of a set."""

    proxy: TensorProxy

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Variable) and bool(self.proxy._value == other.proxy._value)

    def __hash__(self) -> int:
        return hash(self.proxy._value)


def variableify(x: Any) -> Any:
    return Variable(x) if isinstance(x, TensorProxy) else x


def unvariableify(x: Any) -> Any:
    return x.proxy if isinstance(x, Variable) else x
