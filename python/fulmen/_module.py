"""The module that `jit` returns for a module."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fulmen._function import CompiledFunction, Options


class _CompiledForward:
    """`module.forward`, without the module's hooks, and looked up afresh on each call."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model
        self.__signature__ = inspect.signature(model.forward)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.model.forward(*args, **kwargs)


class ThunderModule(torch.nn.Module):
    """A compiled module. It has no state of its own: attributes and methods are those of the original."""

    __slots__ = ("_compiled", "_compiled_forward", "_model")
    _model: Any
    _compiled: CompiledFunction
    _compiled_forward: CompiledFunction | None

    def __init__(self, model: torch.nn.Module, options: Options) -> None:
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_compiled", CompiledFunction(model, options))
        object.__setattr__(self, "_compiled_forward", None)
        object.__setattr__(self, "__dict__", model.__dict__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    @property
    def forward(self) -> CompiledFunction:  # type: ignore[override]
        compiled = self._compiled_forward or CompiledFunction(_CompiledForward(self._model), self._compiled._options)
        object.__setattr__(self, "_compiled_forward", compiled)
        return compiled

    def __getattr__(self, name: str) -> Any:
        if name in ThunderModule.__slots__:
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name)

    def __dir__(self) -> list[str]:
        return dir(self._model)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return ThunderModule, (self._model, self._compiled._options)

    def __repr__(self) -> str:
        return f"ThunderModule({self._model!r})"

    def __bool__(self) -> bool:
        return bool(self._model)

    def __len__(self) -> int:
        return len(self._model)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._model)

    def __getitem__(self, key: Any) -> Any:
        return self._model[key]


def _delegate(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(torch.nn.Module, name))
    def method(self: ThunderModule, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self._model, name)(*args, **kwargs)
        return self if result is self._model else result

    return method


# The original's class may override any of these.
for _name, _member in vars(torch.nn.Module).items():
    if inspect.isfunction(_member) and not _name.startswith("__") and _name not in vars(ThunderModule):
        setattr(ThunderModule, _name, _delegate(_name))
ThunderModule.__module__ = "fulmen"
