"""Large CPU tensors stay in malloc's heap, where the next call finds their pages mapped."""

import ctypes
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")

PROGRAM = """
import ctypes, sys, torch, fulmen

class Counts(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 4), ("mapped_bytes", ctypes.c_size_t), ("after", ctypes.c_size_t * 5)]

counts = ctypes.CDLL(None).mallinfo2
counts.restype = Counts
x = torch.ones(int(sys.argv[1]))
assert fulmen.compile(lambda x: x * 2 + 1, fullgraph=True)(x).tolist() == [3] * len(x)
before = counts().mapped_bytes
block = torch.empty(24 << 20, dtype=torch.uint8)
print("mapped" if counts().mapped_bytes > before else "heap")
"""


def source_of_a_block_after_compiling(elements, **variables):
    own = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC_", "GLIBC_TUNABLES"))}
    command = [sys.executable, "-c", PROGRAM, str(elements)]
    return subprocess.run(command, env=own | variables, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def test_large_results_make_the_heap_serve_large_blocks():
    assert source_of_a_block_after_compiling(1 << 16) == "heap"


def test_small_results_leave_malloc_alone():
    assert source_of_a_block_after_compiling(64) == "mapped"


def test_the_users_threshold_stands():
    assert source_of_a_block_after_compiling(1 << 16, MALLOC_MMAP_THRESHOLD_="1048576") == "mapped"
