"""Company for tests of what changes once a process has other threads."""

import contextlib
import threading


@contextlib.contextmanager
def idle_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
