"""Reports the versions, devices and compilers that Fulmen finds, and its cache of compiled kernels."""

import argparse
import importlib.metadata
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import fulmen
from fulmen import _C

_Rows = Iterator[tuple[str, str]]


def _versions() -> _Rows:
    yield "Fulmen", f"{fulmen.__version__}, in {Path(fulmen.__file__).parent}"
    yield "Python", f"{platform.python_version()}, on {platform.platform()}"
    yield "torch", torch.__version__ + (f", for CUDA {torch.version.cuda}" if torch.version.cuda else ", without CUDA")
    for package in ("transformers", "peft", "triton"):
        for found in importlib.metadata.distributions(name=package):
            yield package, found.version
            break


def _devices() -> _Rows:
    vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    yield "CPU", f"{platform.machine()}, {vectors}, {_counted(threads, 'thread')}"
    if not torch.cuda.is_available():
        yield "GPU", "none"
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"GPU {index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {_size(gpu.total_memory)}"


def _compilers() -> _Rows:
    if problem := _C.cpu_compiler_problem():
        yield "C++ compiler", f"none that works: {problem}"
    else:
        command = _C.cpu_compiler()
        asked = subprocess.run([*command, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
        version = asked.stdout.decode(errors="replace").partition("\n")[0]
        yield "C++ compiler", f"{version}, as {shlex.join(command)}"
    if problem := _C.cuda_compiler_problem():
        yield "NVRTC", f"none that works: {problem}"
    else:
        number, path = _C.nvrtc_version_and_path()
        yield "NVRTC", f"{number // 100}.{number % 100}, in {path}"


def _cache() -> _Rows:
    folder, problem, _ = _C.cache_folder()
    if problem:
        yield "Cache", f"{folder or 'none'}, not used: {problem}"
        return
    entries, size = _C.trim_cache(sys.maxsize)
    access = "" if os.access(folder, os.W_OK) else ", read-only"
    yield "Cache", f"{folder}{access}, {_counted(entries, 'kernel')}, {_size(size)} of {_size(_C.cache_limit())}"


def _clear_cache() -> None:
    folder, problem, _ = _C.cache_folder()
    if problem:
        sys.exit(f"Cannot clear the cache {folder}: {problem}")
    entries, size = _C.trim_cache(sys.maxsize)
    if left := _C.trim_cache(0)[0]:
        sys.exit(f"Cannot clear the cache {folder}: {_counted(left, 'kernel')} could not be removed")
    print(f"Removed {_counted(entries, 'kernel')}, {_size(size)}, from {folder}")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / 2**shift:.1f} {unit}"
    return _counted(count, "byte")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fulmen", description=__doc__)
    parser.add_argument("--version", action="version", version=f"fulmen {fulmen.__version__}")
    parser.add_argument("--clear-cache", action="store_true", help="remove the compiled kernels, and report nothing")
    if parser.parse_args(arguments).clear_cache:
        return _clear_cache()
    try:
        _C.check_settings()
    except ValueError as error:
        sys.exit(str(error))
    for name, value in (*_versions(), *_devices(), *_compilers(), *_cache()):
        print(f"{name:<14}{value}".encode(errors="backslashreplace").decode())


if __name__ == "__main__":
    main()
