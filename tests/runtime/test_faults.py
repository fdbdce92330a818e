"""What a machine can do to a compilation. Each case ends in the right answer or a clear error.

Kernels stay loaded for as long as a process lives, so each case runs in new ones.
"""

import os
import platform
import resource
import shutil
import signal
import stat
import tempfile
import threading
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fulmen
from checks import NO_GPU, assert_same, check, kernel_count, strict
from fulmen import _C
from processes import PATIENCE, context

NOBODY = 65534


def _serve(pipe, variables, function, arguments):
    os.setsid()
    os.environ.update(variables)
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always", RuntimeWarning)
            result = function(*arguments)
        pipe.send((None, result, [str(each.message) for each in warned if "Fulmen" in str(each.message)]))
    except BaseException:
        pipe.send((traceback.format_exc(), None, None))


class Machine:
    """A cache, a temporary folder, and a compiler that counts its runs."""

    def __init__(self, folder):
        self.folder, self.kernels, self.warnings = folder, folder / "cache" / "kernels", []
        self.compiler, self.temporary = folder / "compiler", folder / "temporary"
        self.temporary.mkdir()
        real = os.environ.get("CXX", "c++")
        self.compiler.write_text(f'#!/bin/sh\necho >> "$0.runs"\n[ -e "$0.first" ] && . "$0.first"\nexec {real} "$@"\n')
        self.compiler.chmod(0o755)
        self.variables = {"FULMEN_CACHE_DIR": self.kernels.parent, "TMPDIR": self.temporary, "CXX": self.compiler}

    def start(self, function, *arguments, **variables):
        reader, writer = context.Pipe(duplex=False)
        variables = {name: str(value) for name, value in (self.variables | variables).items()}
        process = context.Process(target=_serve, args=(writer, variables, function, arguments))
        process.start()
        writer.close()
        return process, reader

    def finish(self, process, reader):
        try:
            assert reader.poll(PATIENCE), "the process hangs"
            error, result, self.warnings = reader.recv()
        finally:
            kill(process)
        assert error is None, error
        return result

    def run(self, function, *arguments, **variables):
        return self.finish(*self.start(function, *arguments, **variables))

    def compilations(self, function, *arguments, **variables):
        runs = self.compiler.with_suffix(".runs")
        runs.write_text("")
        runs.chmod(0o666)
        self.run(function, *arguments, **variables)
        return len(runs.read_text())

    def entries(self):
        return sorted(self.kernels.iterdir())


def kill(process):
    """With the compiler or the child that it has started."""
    try:
        os.killpg(process.pid, signal.SIGKILL)
    except ProcessLookupError:
        process.kill()
    process.join()


@pytest.fixture
def machine():
    """Not under `tmp_path`, which another user cannot enter."""
    with tempfile.TemporaryDirectory() as folder:
        yield Machine(Path(folder))


def compute(factor=2, kernels=1, device="cpu"):
    check(lambda x: x.relu() * factor + 1, torch.randn(9, device=device), kernels=kernels)


def compute_unprivileged(factor, kernels=1):
    """Permissions do not stop root, who may be the only one that can read Python's own files."""
    if os.geteuid() == 0:
        check(lambda x: x + 1, torch.ones(1), executors=["torch"])
        os.setuid(NOBODY)
    compute(factor, kernels)


def hand_over(folder):
    for path in (folder, *folder.rglob("*")) if os.geteuid() == 0 else ():
        os.chown(path, NOBODY, -1)


def test_a_second_process_compiles_nothing_and_the_cache_is_private(machine):
    assert (machine.compilations(compute), machine.compilations(compute)) == (2, 0)
    modes = [
        stat.S_IMODE(path.stat().st_mode) for path in (machine.kernels.parent, machine.kernels, *machine.entries())
    ]
    assert modes == [0o700, 0o700, 0o600, 0o600]
    assert not machine.warnings and not list(machine.temporary.iterdir())


def replaced(make):
    return lambda path: (path.unlink(), make(path))


def flip_a_bit_of_the_code(path):
    entry = bytearray(path.read_bytes())
    entry[-2000] ^= 1
    path.write_bytes(entry)


@pytest.mark.parametrize(
    "damages",
    [
        pytest.param((lambda path: os.truncate(path, 100), flip_a_bit_of_the_code), id="cut short, and changed"),
        pytest.param((replaced(os.mkfifo), replaced(lambda path: (path / "x").mkdir(parents=True))), id="no files"),
        pytest.param((lambda path: path.chmod(0o666), lambda path: path.chmod(0o620)), id="others can write"),
    ],
)
def test_damaged_entries_are_built_again(machine, damages):
    machine.run(compute)
    for damage, path in zip(damages, machine.entries(), strict=True):
        damage(path)
    assert (machine.compilations(compute), machine.compilations(compute)) == (2, 0)


def test_a_file_in_place_of_the_cache(machine):
    machine.kernels.parent.write_text("mine")
    assert machine.compilations(compute) == 2
    assert machine.kernels.parent.read_text() == "mine"


def test_a_cache_that_others_can_write_to_is_not_read(machine):
    machine.run(compute)
    machine.kernels.chmod(0o777)
    assert machine.compilations(compute) == 2
    assert machine.warnings == [f"Fulmen does not use its kernel cache, {machine.kernels}: other users can write to it"]


def test_read_only_folders(machine):
    machine.run(compute)
    hand_over(machine.folder)
    machine.kernels.chmod(0o500)
    assert machine.compilations(compute_unprivileged, 3) == 1
    assert len(machine.entries()) == 2

    machine.temporary.chmod(0o500)
    assert machine.compilations(compute_unprivileged, 2) == 0

    machine.kernels.chmod(0o700)
    assert machine.compilations(compute_unprivileged, 3) == 1
    assert len(machine.entries()) == 3 and not machine.warnings


def with_files_of_at_most(size, function, *arguments):
    """A longer write fails halfway, as on a full disk."""
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, most))
    try:
        return function(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))


def test_a_cache_with_no_room_for_an_entry(machine):
    machine.run(compute)
    largest = max(machine.entries(), key=os.path.getsize)
    size = largest.stat().st_size
    largest.unlink()
    assert machine.compilations(with_files_of_at_most, size - 100, compute) == 1
    assert len(machine.entries()) == 1


def test_with_no_room_anywhere_pytorch_runs_after_a_warning(machine):
    machine.run(with_files_of_at_most, 16, compute, 2, 0)
    (warning,) = machine.warnings
    assert f"cannot write to {machine.temporary}: File too large" in warning


def survive(break_machine, message):
    """The call raises and changes nothing, and works once the machine does."""
    compute()
    x, seen = torch.ones(3), []
    compiled = strict(lambda x: (seen.append(1), x.mul_(5).cos())[1])
    with pytest.raises(OSError, match=f"Fulmen cannot build a CPU kernel: .*{message}"):
        break_machine(lambda: compiled(x))
    assert x.tolist() == [1, 1, 1] and not seen
    assert_same(compiled(x), torch.full((3,), 5.0).cos())
    assert kernel_count(compiled) == 1


def fill_the_disk(call):
    with_files_of_at_most(1000, call)


def kill_the_compiler(call):
    Path(os.environ["CXX"] + ".first").write_text('rm "$0.first"; kill -KILL $$')
    call()


def remove_the_compiler(call):
    compiler = Path(os.environ["CXX"])
    moved = compiler.rename(compiler.with_name("moved"))
    try:
        call()
    finally:
        moved.rename(compiler)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (fill_the_disk, "cannot write to"),
        (kill_the_compiler, "killed by signal 9"),
        (remove_the_compiler, "not a prog"),
    ],
)
def test_a_fault_after_the_first_kernel_is_a_clear_error(machine, fault, message):
    machine.run(survive, fault, message)


def compute_together(barrier):
    barrier.wait(PATIENCE)
    compute()


def test_eight_processes_fill_one_cache(machine):
    barrier = context.Barrier(8)
    for started in [machine.start(compute_together, barrier) for _ in range(8)]:
        machine.finish(*started)
    assert len(machine.entries()) == 2
    assert machine.compilations(compute) == 0


def wait_for(path):
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.01)


def test_a_process_killed_while_compiling(machine):
    """Without a temporary folder it compiles inside the cache, where it can do most harm."""
    machine.variables["TMPDIR"] = "/proc"
    machine.compiler.with_suffix(".first").write_text('rm "$0.first"; touch "$0.started"; sleep 600')
    process, _ = machine.start(compute)
    wait_for(machine.compiler.with_suffix(".started"))
    kill(process)
    (left,) = machine.entries()
    os.utime(left, (0, 0))
    assert (machine.compilations(compute), machine.compilations(compute)) == (2, 0)
    assert not left.exists()


def train_and_quantize():
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()), torch.randn(2, 64, requires_grad=True)
    check(model, x, kernels=0)
    assert_same(fulmen.compile(model, plugins="quantize-int4", fullgraph=True)(x), model(x))


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CXX": "", "PATH": ""}, "none of g++, c++ and clang++ is on the PATH"),
        ({"CXX": shutil.which("false")}, "false failed with status 1"),
    ],
)
def test_without_a_working_compiler_pytorch_runs_after_one_warning(machine, variables, reason):
    machine.run(train_and_quantize, **variables)
    (warning,) = machine.warnings
    assert warning.startswith("Fulmen found no C++ compiler") and warning.endswith(reason)


def compute_functions():
    def fn(x):
        return x.erf() + x.sinh().log1p() + x.tan().atan2(x.acos()) + x**x + x.erfc() % 0.1

    for dtype in (torch.float32, torch.float64):
        check(fn, torch.rand(100, dtype=dtype), kernels=1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86-64 processor")
def test_a_processor_without_fused_multiply_add(machine):
    machine.compiler.with_suffix(".first").write_text('set -- "$@" -mno-avx -mno-fma')
    assert machine.compilations(compute_functions) >= 2 and not machine.warnings


def compile_for_cuda():
    compiled = check(lambda x: x + 1, torch.ones(4), kernels=1)
    assert not _C.cuda_compiler_available()
    with pytest.raises(OSError, match=r'FULMEN_NVRTC is "libm\.so\.6", which does not load as NVRTC'):
        fulmen.last_traces(compiled)[-2]._segments[0].compile_for_cuda("sm_90")


def test_the_cpu_needs_no_nvrtc(machine):
    machine.run(compile_for_cuda, FULMEN_NVRTC="libm.so.6")
    assert not machine.warnings


@NO_GPU
def test_without_nvrtc_pytorch_runs_after_one_warning(machine):
    machine.run(compute, 2, 0, "cuda", FULMEN_NVRTC="no-such-library")
    (warning,) = machine.warnings
    assert warning.startswith("Fulmen found no NVRTC library") and "no-such-library" in warning


def in_a_forked_child(function):
    if (child := os.fork()) == 0:
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def fork_after_compiling():
    torch.set_num_threads(2)
    x = torch.randn(1 << 20)
    compiled = strict(lambda x: x.sin() * 2)
    compiled(x)

    def go_on():
        assert torch.allclose(compiled(x), x.sin() * 2, atol=1e-6) and fulmen.cache_misses(compiled) == 1
        compute()

    in_a_forked_child(go_on)
    go_on()


def fork_while_another_thread_traces():
    is_tracing, may_go_on = threading.Event(), threading.Event()

    class Waits(fulmen.Transform):
        def transform_trace_post_optimization(self, trace, **kwargs):
            is_tracing.set()
            may_go_on.wait()
            return trace

    with ThreadPoolExecutor() as pool:
        result = pool.submit(strict(torch.neg, transforms=[Waits()]), torch.ones(2))
        is_tracing.wait()
        in_a_forked_child(compute)
        may_go_on.set()
    assert result.result().tolist() == [-1, -1]


def fork_while_another_thread_builds_a_variant():
    """A long launch lets go of Python's lock, and then finds that its rows are of a new class."""
    compiler, long = Path(os.environ["CXX"]), torch.randn(2, 1 << 19)
    compiled = strict(lambda x: x.softmax(-1), cache="symbolic values")
    compiled(torch.randn(3, 5))
    compiler.with_suffix(".first").write_text('rm "$0.first"; touch "$0.started"; sleep 0.5')
    with ThreadPoolExecutor() as pool:
        result = pool.submit(compiled, long)
        wait_for(compiler.with_suffix(".started"))
        in_a_forked_child(lambda: assert_same(compiled(long), long.softmax(-1)))
    assert_same(result.result(), long.softmax(-1))
    assert fulmen.cache_misses(compiled) == 1


@pytest.mark.parametrize(
    "program", [fork_after_compiling, fork_while_another_thread_traces, fork_while_another_thread_builds_a_variant]
)
def test_a_forked_child_runs_and_compiles(machine, program):
    machine.run(program)


def test_paths_with_spaces_quotes_and_other_bytes(machine):
    folder = machine.folder / os.fsdecode(b"-a b 'c' \"d\" $(touch e); \\ \n \xff")
    folder.mkdir()
    odd = Machine(folder)
    assert (odd.compilations(compute), odd.compilations(compute)) == (2, 0)
    assert len(odd.entries()) == 2 and not odd.warnings


def compute_each(*factors):
    for factor in factors:
        compute(factor)


def test_the_cache_drops_what_was_used_longest_ago(machine):
    machine.run(compute_each, 2, 3)
    limit = sum(map(os.path.getsize, machine.entries())) * 11 // 10
    mine = machine.kernels / "notes.txt"
    mine.write_text("x" * limit)
    os.utime(mine, (0, 0))
    assert machine.compilations(compute_each, 2, 4, FULMEN_CACHE_SIZE=limit) == 1
    mine.unlink()
    assert sum(map(os.path.getsize, machine.entries())) <= limit
    assert (machine.compilations(compute_each, 2, 4), machine.compilations(compute, 3)) == (0, 1)


@pytest.mark.parametrize(("text", "size"), [("", 512 << 20), ("0", 0), ("100", 100), ("3K", 3072), ("2G", 2 << 30)])
def test_sizes_of_the_cache(text, size, monkeypatch):
    monkeypatch.setenv("FULMEN_CACHE_SIZE", text)
    assert _C.cache_limit() == size


@pytest.mark.parametrize("text", ["big", "-1", "1.5G", "1GB", "9" * 30, "9999999999999G", os.fsdecode(b"\xff")])
def test_a_bad_size_is_refused_at_once(text, monkeypatch):
    monkeypatch.setenv("FULMEN_CACHE_SIZE", text)
    with pytest.raises(ValueError, match="FULMEN_CACHE_SIZE must be a whole number of bytes"):
        strict(torch.sin)
