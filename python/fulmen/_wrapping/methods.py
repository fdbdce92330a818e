"""A compiled module's other methods, such as `encode`, which run as Python and call compiled submodules.

Such methods tokenize, show progress and write files, which is not worth tracing. So for as long as one runs, each
submodule's calls are diverted through the attribute that `Module.compile` uses.
"""

import collections
import contextlib
import contextvars
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fulmen._function import CompiledFunction, Options, replaces_when_traced
from fulmen._lookasides.tables import resumable
from fulmen._pytorch.private import COMPILED_CALL

_Calls = Callable[[nn.Module], CompiledFunction | None]

# While a method runs in this thread, and outside compiled code: what runs each of its modules.
_active: contextvars.ContextVar[_Calls | None] = contextvars.ContextVar("compiled_calls", default=None)
_users: collections.Counter[int] = collections.Counter()  # How many methods are running, by the id of a module.
_lock = threading.RLock()


@resumable
def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """With its hooks, and past any diversion."""
    return module._call_impl(*args, **kwargs)


class _Diversion:
    """It has no state, so it is harmless in a copy of a module's `__dict__`, and a pickle has None in its place."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = sys._getframe(1).f_locals["self"]  # PyTorch does not pass it.
        compiled = calls(module) if (calls := _active.get()) else None
        if compiled is None:
            return call_module(module, *args, **kwargs)
        token = _active.set(None)
        try:
            return compiled(module, *args, **kwargs)
        finally:
            _active.reset(token)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


_DIVERSION = _Diversion()


def _divertible(root: nn.Module) -> dict[int, nn.Module]:
    """Without those that are compiled already."""
    found: dict[int, nn.Module] = {}
    pending = [root]
    while pending:
        module = pending.pop()
        if module is None or id(module) in found or vars(module).get(COMPILED_CALL) not in (None, _DIVERSION):
            continue
        if not getattr(type(module), "_is_compiled", False):
            found[id(module)] = module
            pending += module._modules.values()  # type: ignore[arg-type]
    return found


@contextlib.contextmanager
def _diverted(modules: dict[int, nn.Module]) -> Iterator[None]:
    with _lock:
        _users.update(modules.keys())
        for module in modules.values():
            vars(module)[COMPILED_CALL] = _DIVERSION
    try:
        yield
    finally:
        with _lock:
            for key, module in modules.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    if vars(module).get(COMPILED_CALL) is _DIVERSION:
                        del vars(module)[COMPILED_CALL]


class Methods:
    """What a compiled module keeps for its methods: a compiled call for each submodule that one of them has called."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._compiled: weakref.WeakKeyDictionary[nn.Module, CompiledFunction] = weakref.WeakKeyDictionary()
        self._latest: CompiledFunction | None = None

    def compiled_functions(self) -> list[CompiledFunction]:
        """The one that ran last comes first."""
        return sorted(self._compiled.values(), key=lambda compiled: compiled is not self._latest)

    def run(self, root: nn.Module, function: Callable[[], Any], on_call: Callable[[], None]) -> Any:
        modules = _divertible(root)

        def compiled_call(module: nn.Module) -> CompiledFunction | None:
            if id(module) not in modules:
                return None
            if module not in self._compiled:
                self._compiled.setdefault(module, CompiledFunction(_call, self._options))
            on_call()
            self._latest = compiled = self._compiled[module]
            return compiled

        token = _active.set(compiled_call)
        try:
            with _diverted(modules):
                return function()
        finally:
            _active.reset(token)

    def bind(self, root: nn.Module, method: Any, on_call: Callable[[], None]) -> Any:
        """`method` is bound to `root` or to a module inside it."""

        @functools.wraps(method.__func__)
        def with_compiled_calls(owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self.run(root, lambda: method.__func__(owner, *args, **kwargs), on_call)

        return types.MethodType(with_compiled_calls, method.__self__)


def _call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


# Inside compiled code, a method is traced with all the rest.
replaces_when_traced(nn.Module.__call__, call_module)
replaces_when_traced(Methods.bind, lambda self, root, method, on_call: method)
replaces_when_traced(Methods.run, lambda self, root, function, on_call: function())
