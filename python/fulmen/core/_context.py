"""Which trace is being recorded into."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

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


class RecordTorchCalls(torch.overrides.TorchFunctionMode):
    """Catches the calls that have no proxy among their arguments, such as `torch.ones(3)`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = recording.get()
        return func(*args, **kwargs or {}) if trace is None else trace._record(func, args, kwargs or {})
