"""What the interpreter cannot trace is refused with its cause, and the program cannot hide that."""

import collections
import contextlib
import io
import itertools
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import pytest
from harness import Box, Traced

STREAM = iter([1, 2])
BUFFER = bytearray(1)
LOCK = threading.Lock()
LOG = []


class Finalized:
    def __del__(self):
        pass


class Noisy:
    def __repr__(self):
        LOG.append("repr")
        return "noisy"


def started_generator():
    generator = (n for n in range(3))
    next(generator)
    return generator


def local_class():
    class Local:
        pass

    return Local()


async def coroutine():
    pass


def recurse():
    return recurse()


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda: random.random(), "random numbers"),
        (lambda: random.randint(0, 9), "random numbers"),
        (lambda: time.time(), "clock"),
        (lambda: io.StringIO(), "StringIO is C code"),
        (lambda: sys.stdout.write(""), "C code"),
        (lambda: next(STREAM), "iterator that existed"),
        (lambda: list(STREAM), "iterator that existed"),
        (lambda: BUFFER[0], "C code"),
        (lambda: LOCK.acquire(blocking=False), "lock"),
        (lambda: traceback.format_exc(), "traceback"),
        (lambda: KeyError().__traceback__, "traceback"),
        (lambda: dict.clear(collections.OrderedDict(a=1)), "OrderedDict"),
        (lambda: Finalized(), "__del__"),
        (lambda: "%r" % Noisy(), "side effects"),  # noqa: UP031
        (lambda: id([]), r"id\(\)"),
        (lambda: coroutine(), "async"),
        (started_generator, "generator that started"),
        (local_class, "defined during the call"),
        (recurse, "nested"),
    ],
)
def test_cause_and_line(program, cause):
    with pytest.raises(NotImplementedError, match=cause):
        Traced(program)
    assert LOG == []


def test_c_code_never_sees_a_tensor():
    with pytest.raises(NotImplementedError, match="tensor's values"):
        Traced(lambda x: "%s" % x, Box(1))  # noqa: UP031
    assert Traced(lambda x: (2 in [x], sum([x, x]).value, {x: 1}[x]), Box(2))() == (True, 4, 1)


def check_locks():
    def program(log):
        with LOCK:
            log.append(1)

    log, done = [], threading.Event()
    traced = Traced(program, log)
    traced()
    assert (log, LOCK.locked()) == ([1], False)
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        assert traced.failure()
        with pytest.raises(NotImplementedError, match="other threads"):
            Traced(program, log)
    finally:
        done.set()
        thread.join()


def test_lock_is_traced_only_with_no_other_thread():
    """In a new process, since this one may have threads."""
    command = [sys.executable, "-c", "import test_refusals; test_refusals.check_locks()"]
    assert subprocess.run(command, cwd=Path(__file__).parent).returncode == 0


def test_refusal_cannot_be_caught():
    def clock(_):
        return time.time()

    def program():
        with contextlib.suppress(BaseException):
            list(map(clock, [1]))
        return "hidden"

    with pytest.raises(NotImplementedError, match=f"clock.*:{clock.__code__.co_firstlineno + 1}"):
        Traced(program)


def test_recursion_on_a_small_stack():
    def work():
        with pytest.raises(NotImplementedError, match="nested"):
            Traced(recurse)
        LOG.append("survived")

    previous = threading.stack_size(512 * 1024)
    thread = threading.Thread(target=work)
    thread.start()
    threading.stack_size(previous)
    thread.join()
    assert LOG.pop() == "survived"


def test_endless_loop_meets_the_limit():
    with pytest.raises(NotImplementedError, match=r"limit of \d+ Python instructions"):
        Traced(lambda: 1 in itertools.repeat(None))


def test_interrupt_stops_the_trace():
    def program():
        LOG.append("started")
        while True:
            with contextlib.suppress(BaseException):
                pass

    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            Traced(program)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert LOG == []


def test_profiler_is_restored():
    class Shown:
        def __repr__(self):
            return "shown"

    def profiler(*_):
        pass

    sys.setprofile(profiler)
    try:
        assert Traced(lambda x: "%r" % x, Shown())() == "shown"  # noqa: UP031
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)
