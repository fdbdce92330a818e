"""Which trace is being recorded into, and the bridge between proxies and the extension's values."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fulmen import _C
from fulmen._pytorch.trees import map_leaves

recording: contextvars.ContextVar[Any] = contextvars.ContextVar("recording", default=None)


@contextlib.contextmanager
def recording_into(trace: Any) -> Iterator[None]:
    token = recording.set(trace)
    try:
        yield
    finally:
        recording.reset(token)


def current_trace(purpose: str) -> Any:
    trace = recording.get()
    if trace is None:
        raise RuntimeError(f"{purpose} needs a trace to record into: use `with tracectx(trace):`")
    return trace


class Editor:
    """Gives each value one proxy, so that `is` tells whether two are the same."""

    def __init__(self, native: Any) -> None:
        self.native = native
        self.proxies: dict[Any, Any] = {}

    def to_proxies(self, tree: Any) -> Any:
        from fulmen.core.proxies import TensorProxy

        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, _C.Value):
                return leaf
            return self.proxies[leaf] if leaf in self.proxies else object.__new__(TensorProxy)._show(self, leaf)

        return map_leaves(convert, tree)

    @staticmethod
    def to_values(tree: Any) -> Any:
        from fulmen.core.proxies import TensorProxy

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, slice):
                return slice(*map(convert, (leaf.start, leaf.stop, leaf.step)))
            return leaf._value if isinstance(leaf, TensorProxy) else leaf

        return map_leaves(convert, tree)

    def run(self, method: Callable[..., Any], *args: Any) -> Any:
        """The extension calls PyTorch on proxies of its own, which must not be recorded a second time."""
        with recording_into(None):
            return method(*args)


class RecordTorchCalls(torch.overrides.TorchFunctionMode):
    """Catches the calls that have no proxy among their arguments, such as `torch.ones(3)`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = recording.get()
        return func(*args, **kwargs or {}) if trace is None else trace._record(func, args, kwargs or {})
