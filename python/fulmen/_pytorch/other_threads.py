"""Keeps the capture of a CUDA graph from disturbing the program's other threads."""

import _thread
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import Any

from fulmen._pytorch import private

_PATIENCE = 0.2  # Seconds.
_POLLING_INTERVAL = 1e-4

# A thread whose innermost frame is in one of these is waiting, the last of them for a backward pass.
_WAITING_FILES = {"threading.py", "queue.py", "selectors.py", "connection.py", "socket.py", "thread.py", "graph.py"}

_turn = threading.RLock()


def is_only_thread() -> bool:
    return not _thread._count()


def _what_others_run() -> list[CodeType]:
    return [frame.f_code for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]


def are_others_waiting() -> bool:
    return all(Path(code.co_filename).name in _WAITING_FILES for code in _what_others_run())


def _in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    def wait_for_capture(*args: Any) -> Any:
        with _turn:
            return function(*args)

    return wait_for_capture


@contextlib.contextmanager
def turn_to_capture() -> Iterator[None]:
    """Holds back other captures, and the calls that wait for a whole GPU, which CUDA would refuse meanwhile.

    Raises TimeoutError if one that is under way takes long, since it may be waiting for this thread's next kernel.
    """
    deadline = time.monotonic() + _PATIENCE
    if not _turn.acquire(timeout=_PATIENCE):
        raise TimeoutError
    with contextlib.ExitStack() as stack:
        stack.callback(_turn.release)
        for name in private.DEVICE_WIDE_CALLS:
            function = getattr(private.C, name)
            stack.callback(setattr, private.C, name, function)
            setattr(private.C, name, _in_turn(function))
        while any(code in private.DEVICE_WIDE_CALLS.values() for code in _what_others_run()):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(_POLLING_INTERVAL)
        yield
