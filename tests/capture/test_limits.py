import itertools
import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch

import fulmen
from checks import strict
from fulmen._capture import policy
from fulmen._pytorch import private, proxies, settings


def test_an_endless_trace_names_its_limit():
    def fn(x):
        while True:
            x = x + 1

    with pytest.raises(fulmen.CaptureError, match="limit of 100000 operations"):
        strict(fn)(torch.ones(1))


def test_an_endless_loop_on_values_names_its_limit():
    def fn(x):
        while x:
            pass

    with pytest.raises(fulmen.CaptureError, match="limit of 10000 value reads"):
        strict(fn)(torch.ones(1))


def test_endless_recursion_is_reported():
    def fn(x):
        return fn(x + 1)

    with pytest.raises(fulmen.CaptureError, match="limit of 1000"):
        strict(fn)(torch.ones(1))


def test_ctrl_c_stops_a_compilation_and_undoes_it():
    def fn(x, log, steps):
        log.append(1)
        with torch.no_grad(), torch.autocast("cpu"):
            for _ in range(steps):
                x = x + 1
        return x

    f, log = strict(fn), []
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            f(torch.zeros(1), log, sys.maxsize)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert (log, torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == ([], True, False)
    assert (f(torch.zeros(1), log, 3).item(), log) == (3, [1])


def interrupting_after(events):
    def profile(frame, event, arg):
        if event in ("call", "c_return") and frame.f_code.co_filename == proxies.__file__ and next(left, None) is None:
            raise KeyboardInterrupt

    left = iter(range(events))
    return profile


def test_ctrl_c_between_any_two_calls_leaves_no_mode_behind():
    def fn(x):
        with torch.autocast("cpu"):
            return x @ x

    x = torch.ones(2, 2)
    for events in itertools.count():
        sys.setprofile(interrupting_after(events))
        try:
            strict(fn)(x)
            break
        except KeyboardInterrupt:
            assert (private.dispatch_mode_count(), torch.is_autocast_cache_enabled()) == (0, True)
        finally:
            sys.setprofile(None)
    assert events > 20


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_waits_for_a_meta_kernel_unless_it_is_repeated(presses):
    finished, left = [], iter(range(presses))

    @torch.library.custom_op(f"limits::interrupted{presses}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    @operator.register_fake
    def _(x):
        for _ in left:
            signal.raise_signal(signal.SIGINT)
        finished.append(len(x))
        return torch.empty_like(x)

    f = strict(lambda x: operator(x))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            f(torch.zeros(3))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert finished == ([3] if presses == 1 else [])
    assert f(torch.zeros(2)).tolist() == [1, 1]


def test_every_known_op_exists_in_pytorch():
    from fulmen._ops.operators import resolve

    targets = fulmen._C.known_targets()
    assert all(callable(resolve(target)) for target in targets)
    assert len(targets) >= 250


def test_the_private_names_exist_in_this_pytorch():
    optional = (
        ()
        if torch.backends.cuda.is_built()
        else ("current_cuda_device", "current_raw_stream", "clear_cublas_workspaces")
    )
    missing = [name for name, value in vars(private).items() if value is None and not name.startswith("__")]
    assert set(missing) <= set(optional)
    listed = [
        (owner, name) for owners in policy._NAMES.values() for owner, text in owners.items() for name in text.split()
    ]
    assert [name for owner, name in listed if not hasattr(owner, name)] == []
    assert len(settings.SETTERS) >= 14


def test_an_unknown_python_is_refused_on_import(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 99, 0))
    with pytest.raises(ImportError, match=r"3\.11 to 3\.14, and this is cpython 3\.99"):
        runpy.run_path(fulmen._python_version.__file__)


def test_a_long_compilation_shows_progress_on_a_terminal_only(tmp_path):
    compiler = tmp_path / "slow-compiler"
    compiler.write_text('#!/bin/sh\n[ -e "$0.slow" ] && rm "$0.slow" && sleep 3\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    program = (
        "import fulmen, os, pathlib, sys, torch\n"
        "fulmen.jit(torch.sin)(torch.ones(2))\n"
        "for fn, screen in (torch.cos, sys.argv[1]), (torch.exp, 1):\n"
        "    os.dup2(int(screen), 2)\n"
        "    pathlib.Path(os.environ['CXX'] + '.slow').touch()\n"
        "    fulmen.jit(fn)(torch.ones(2))\n"
    )
    reader, terminal = os.openpty()
    environment = {**os.environ, "CXX": str(compiler), "FULMEN_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", program, str(terminal)]
    assert subprocess.check_output(command, env=environment, pass_fds=[terminal]) == b""
    os.close(terminal)
    shown = os.read(reader, 4096).decode()
    os.close(reader)
    assert "Fulmen is compiling (2 s): kernel 1 of 1" in shown
    assert shown.endswith("\r\033[K")
