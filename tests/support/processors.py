"""Runs CPU kernels as other processors would: with other numbers of threads, or narrower vectors."""

import os
import platform
import subprocess
import sys

import pytest
import torch

ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these options are for x86")
NARROWER_VECTORS = [pytest.param(option, marks=ON_X86) for option in ("-mno-avx512f", "-mno-avx")]


def with_each_thread_count(call):
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(call())
    finally:
        torch.set_num_threads(threads)
    return results


def assert_tests_pass_with(compiler_option, file, selection):
    variables = {**os.environ, "CXX": f"{os.environ.get('CXX', 'c++')} {compiler_option}"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", file, "-k", selection]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
