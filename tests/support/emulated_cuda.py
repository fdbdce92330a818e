"""Runs a trace's CUDA kernels on the CPU. That checks their indexing and arithmetic, and nothing of the hardware."""

import ctypes
import mmap
import os
import re
import shlex
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent
DEVICE_CODE = [
    "cuda",
    "common",
    "formats",
    "cuda_scan",
    "cuda_atomics",
    "cuda_base",
    "cuda_mma",
    "cuda_decoder",
    "cuda_operands",
    "cuda_small",
    "cuda_small_packed",
    "cuda_unpack",
    "cuda_transpose",
]
DTYPES = {"u8": torch.uint8, "f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
DTYPES |= {"i16": torch.int16, "i32": torch.int32, "i64": torch.int64, "f64": torch.float64}


def _as_call(statement):
    opcode = re.search(r'"([\w.]*)', statement[0])[1]
    operands = ", ".join(re.findall(r'"[=+]?[rfhl]"\(([^()]*)\)', statement[0]))
    if opcode.startswith("mma"):
        return f"ptx::mma(E{{}}, {operands});"
    is_hint = not opcode or opcode.startswith(("griddepcontrol", "prefetch", "cp.async.bulk.prefetch"))
    return ";" if is_hint else f"ptx::{opcode.replace('.', '_')}({operands});"


def _fenced(tensor):
    """A copy that ends, to within its alignment, where an unmapped page begins."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    start = (size - tensor.nbytes) // 16 * 16
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _build(sources, folder):
    code = "".join(next((HERE / "../../src").rglob(f"{name}.inc")).read_text() for name in DEVICE_CODE)
    text = re.sub(r"\basm\b.*?\);", _as_call, re.sub("#include .*", "", code), flags=re.DOTALL)
    for number, source in enumerate(sources):
        blocks, threads = re.search(r"(\d+) blocks of (\d+) threads", source).groups()
        head = re.search(r"fulmen_\w+\((.*)\)", source)
        arguments = ", ".join(f"({each.split('*')[0]}*)buffers[{i}]" for i, each in enumerate(head[1].split(",")))
        text += source.replace(head[0], f"kernel{number}({head[1]})")
        text += f'extern "C" void run{number}(void** buffers) {{'
        text += f"fibers::launch({blocks}, {threads}, [=] {{ kernel{number}({arguments}); }}); }}\n"
    (folder / "kernels.cpp").write_text(text)
    options = ["-std=c++20", "-w", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-include", HERE / "emulated_cuda.h"]
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run([*compiler, *options, "kernels.cpp", "-o", "kernels.so"], cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "kernels.so"))


def run_on_cpu(trace, inputs, folder):
    """The name and the results of each kernel, which must be contiguous. Those after a library call are left out."""
    (segment,) = trace._segments
    sources = segment.compile_for_cuda("sm_90")
    library = _build(sources, folder)
    values = {arg.name: _fenced(x.detach()) for arg, x in zip(trace.args, inputs, strict=True)}
    launches = []
    for number, source in enumerate(sources):
        call = source.splitlines()[0]
        arguments = re.findall(r"\w+", re.search(r"\((.*)\)", call)[1])
        if not all(name in values for name in arguments):
            continue
        results = []
        for name, dtype, sizes in re.findall(r'(\w+): "\S+ (\w+)\[(.*?)\]', call):
            values[name] = _fenced(torch.full([*map(int, re.findall(r"\d+", sizes))], 77, dtype=DTYPES[dtype]))
            if "fulmen_scatter" in source:  # It updates its first argument.
                values[name] = values[arguments[0]]
            results.append(values[name])
        addresses = [x.data_ptr() for x in [*map(values.get, arguments), *results]]
        getattr(library, f"run{number}")((ctypes.c_void_p * len(addresses))(*addresses))
        launches.append((re.search(r"fulmen_(\w+)\(", source)[1], [x.clone() for x in results]))
    return launches
