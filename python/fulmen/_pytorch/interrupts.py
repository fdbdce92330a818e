"""Holding Ctrl-C back from code that cannot be left halfway."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


@contextlib.contextmanager
def deferring_ctrl_c() -> Iterator[None]:
    """Handles it when the block ends. A second one is handled at once, in case the block never does."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    is_pending = False

    def defer(number: int, frame: FrameType | None) -> None:
        nonlocal is_pending
        is_pending = not is_pending
        if not is_pending:
            handler(number, frame)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if is_pending:
            handler(signal.SIGINT, None)
