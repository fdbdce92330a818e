"""Runs the Hopper matmul template alone over many shapes and tilings, checks each, and times it beside cuBLASLt.

It compiles the device code in src/kernels as it stands, so a change there needs no build.
"""

import argparse
import ctypes
import functools
import itertools
import json
import math
import re
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from cuda.bindings import driver, nvrtc
from torch import Tensor

PRELUDES = Path(__file__).parents[1] / "src"
FILES = ("cuda", "common", "cuda_base", "cuda_tma", "cuda_wgmma", "cuda_tile_order", "cuda_matmul")
OPTIONS = (b"-arch=sm_90a", b"--std=c++17", b"--fmad=false", b"-default-device", b"--minimal", b"-w")
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16}
LAYOUTS = ("kk", "kn", "mk", "mn")  # The contiguous dimensions of A and of B. A linear layer has "kk".
PANEL, SHARED_BYTES, EPILOGUE_BYTES, MOST_STAGES = 64, 227 * 1024, 16 * 1024, 8
LAUNCHES = 12  # Of one CUDA graph. Each has a weight of its own, which as in a model is not in the cache.
ROUNDS = 8  # The first is not counted.

SHAPES = {  # M, N and K.
    "vit-qkv": (25216, 2304, 768),
    "vit-out": (25216, 768, 768),
    "vit-up": (25216, 3072, 768),
    "vit-down": (25216, 768, 3072),
    "bert-up": (4096, 3072, 768),
    "bert-down": (4096, 768, 3072),
    "bert-large-up": (512, 4096, 1024),
    "gpt2-qkv": (8192, 2304, 768),
    "gpt2-up": (1024, 3072, 768),
    "swin-up": (200704, 384, 96),
    "llama-1b-up": (8192, 8192, 2048),
    "llama-1b-down": (8192, 2048, 8192),
    "llama-8b-out": (4096, 4096, 4096),
    "llama-8b-up": (4096, 14336, 4096),
    "ragged": (5000, 1496, 1000),
    "ragged-small": (328, 200, 72),
}


class Epilogue(NamedTuple):
    code: str  # Of the product `x`, and of `y` from another tensor.
    function: Callable[[Tensor, Tensor], Tensor]


EPILOGUES = {
    "plain": Epilogue("x", lambda x, y: x),
    "gelu": Epilogue("x * 0.5f * fm_one_plus_erf(x * 0.70710678f)", lambda x, y: F.gelu(x)),
    "residual": Epilogue("x + y", lambda x, y: x + y),
    "gate": Epilogue("y * fm_cheap_div(1, 1 + expf(-y)) * x", lambda x, y: F.silu(y) * x),
}


class Tiling(NamedTuple):
    m: int
    n: int
    is_ping_pong: bool
    cluster_m: int
    cluster_n: int

    @classmethod
    def parse(cls, text: str) -> "Tiling":
        schedule, tile, cluster = text.split("-")
        return cls(
            *map(int, tile.split("x")), {"pingpong": True, "shared": False}[schedule], *map(int, cluster.split("x"))
        )

    def __str__(self) -> str:
        return f"{'pingpong' if self.is_ping_pong else 'shared'}-{self.m}x{self.n}-{self.cluster_m}x{self.cluster_n}"

    @property
    def stages(self) -> int:
        return min(MOST_STAGES, (SHARED_BYTES - EPILOGUE_BYTES) // self.stage_bytes)

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * PANEL * 2 + 16

    def blocks(self, m: int, n: int) -> int:
        cluster = self.cluster_m * self.cluster_n
        tiles = math.ceil(m / (self.m * self.cluster_m)) * math.ceil(n / (self.n * self.cluster_n))
        return cluster * min(tiles, torch.cuda.get_device_properties().multi_processor_count // cluster)


TILINGS = (
    "pingpong-128x192-2x1",
    "pingpong-192x128-1x2",
    "shared-128x256-2x1",
    "pingpong-128x128-2x1",
    "pingpong-64x128-1x1",
)


class Variant(NamedTuple):
    tiling: Tiling
    epilogue: str
    dtype: str
    layout: str

    def source(self) -> str:
        tiling = self.tiling
        arguments = ", ".join(str(int(x)) for x in (*tiling, tiling.stages, *(side == "k" for side in self.layout)))
        code = EPILOGUES[self.epilogue].code
        return "".join(re.sub("#include .*", "", next(PRELUDES.rglob(f"{name}.inc")).read_text()) for name in FILES) + (
            f"""
extern "C" __global__ void __launch_bounds__(384, 1)
__attribute__((cluster_dims({tiling.cluster_m * tiling.cluster_n}, 1, 1)))
matmul(const __grid_constant__ fm_tensor_map a, const __grid_constant__ fm_tensor_map b, const u16* bias,
       const u16* other, u16* result, i32 m, i32 n, i32 k) {{
  typedef fm_{self.dtype} E;
  fm_matmul<E, {arguments}>(m, n, k).run(a, b, bias,
    [&](i64 element, i32 count) {{ if ({int("y" in code)}) fm_prefetch_bytes(other + element, count * 2); }},
    [&](i64 element) {{ return *(const fm_products*)(other + element); }},
    [&](i64 element, fm_products products, fm_products others) {{
      auto at = [&](int l) {{
        const float x = E::widen(products.get(l)), y = E::widen(others.get(l));
        return {code};
      }};
      for (int l = 0; l < 8 && {int(code != "x")}; l += 2) products.words[l / 2] = fm_pair(E(), at(l), at(l + 1));
      *(fm_products*)(result + element) = products;
    }});
}}"""
        )


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != 0:
        raise RuntimeError(f"{function.__name__} gave {status!r}")
    return results[0] if results else None


def compile_cubin(variant: Variant) -> bytes:
    program = call(nvrtc.nvrtcCreateProgram, variant.source().encode(), b"matmul.cu", 0, [], [])
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), list(OPTIONS))[0] != 0:
        log = bytes(call(nvrtc.nvrtcGetProgramLogSize, program))
        call(nvrtc.nvrtcGetProgramLog, program, log)
        raise RuntimeError(f"{variant} does not compile:\n{log.decode()}")
    cubin = bytes(call(nvrtc.nvrtcGetCUBINSize, program))
    call(nvrtc.nvrtcGetCUBIN, program, cubin)
    return cubin


def tensor_map(matrix: Tensor, sharers: int) -> Tensor:
    """The driver wants it aligned to 64 bytes, which a tensor is and `driver.CUtensorMap` is not."""
    lines = matrix if matrix.stride(1) == 1 else matrix.T
    words = torch.empty(16, dtype=torch.int64)
    longs, ints = ctypes.c_uint64 * 2, ctypes.c_uint32 * 2
    layout = longs(*reversed(lines.shape)), longs(lines.stride(0) * 2), ints(PANEL, PANEL // sharers), ints(1, 1)
    uint16, swizzle_128, promote_128 = 1, 3, 2
    status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
        ctypes.c_void_p(words.data_ptr()),
        uint16,
        2,
        ctypes.c_void_p(lines.data_ptr()),
        *layout,
        0,
        swizzle_128,
        promote_128,
        0,
    )
    if status != 0:
        raise ValueError(f"TMA cannot read a matrix with the strides {matrix.stride()}")
    return words


class Problem:
    def __init__(self, m: int, n: int, k: int, dtype: str, layout: str) -> None:
        def random(*sizes: int) -> Tensor:
            return torch.randn(sizes, device="cuda", dtype=DTYPES[dtype])

        def operand(rows: int, side: str) -> Tensor:
            return random(rows, k) if side == "k" else random(k, rows).T

        self.a, self.bias, self.other, self.result = operand(m, layout[0]), random(n), random(m, n), random(m, n)
        self.weights = [operand(n, layout[1]) * k**-0.5 for _ in range(LAUNCHES)]
        self.exact = F.linear(self.a.float(), self.weights[0].float(), self.bias.float())

    def library(self, epilogue: str) -> Callable[[Tensor], object]:
        return lambda weight: EPILOGUES[epilogue].function(F.linear(self.a, weight, self.bias), self.other)

    def error(self, epilogue: str) -> float:
        """The largest in `result`, in units of the dtype's precision."""
        want = EPILOGUES[epilogue].function(self.exact, self.other.float())
        size = want.abs() + self.exact.abs() + 1
        return ((self.result - want).abs() / size).max().item() / torch.finfo(self.result.dtype).eps


class Kernel:
    def __init__(self, tiling: Tiling, cubin: bytes) -> None:
        self.tiling, self.shared_bytes = tiling, tiling.stages * tiling.stage_bytes + EPILOGUE_BYTES
        self.function = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), b"matmul")
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(driver.cuFuncSetAttribute, self.function, limit, self.shared_bytes)

    def launch(self, problem: Problem, weight: Tensor) -> None:
        (m, k), n = problem.a.shape, len(weight)
        maps = [tensor_map(problem.a, self.tiling.cluster_n), tensor_map(weight, self.tiling.cluster_m)]
        words = [
            ctypes.c_int64(x) for x in (*(t.data_ptr() for t in (problem.bias, problem.other, problem.result)), m, n, k)
        ]
        addresses = (ctypes.c_void_p * 8)(*(each.data_ptr() for each in maps), *map(ctypes.addressof, words))
        early = driver.CUlaunchAttribute()
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.tiling.blocks(m, n), 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = 384, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = self.shared_bytes, [early], 1
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        call(driver.cuLaunchKernelEx, config, self.function, ctypes.addressof(addresses), 0)


def capture(step: Callable[[Tensor], object], problem: Problem) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    step(problem.weights[0])
    graph.capture_begin()
    for weight in problem.weights:
        step(weight)
    graph.capture_end()
    return graph


def replay(turns: list[tuple[torch.cuda.CUDAGraph, int]]) -> list[float]:
    """Replays each graph so many times, with no pause. Gives the microseconds of one step of each."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    events[0].record()
    for (graph, count), end in zip(turns, events[1:], strict=True):
        for _ in range(count):
            graph.replay()
        end.record()
    events[-1].synchronize()
    spans = zip(itertools.pairwise(events), turns, strict=True)
    return [start.elapsed_time(end) * 1e3 / count / LAUNCHES for (start, end), (_, count) in spans]


def microseconds(graphs: list[torch.cuda.CUDAGraph], duration: float) -> list[float]:
    """At its power limit a GPU's clock swings within a second, so the graphs take turns.

    Turns under about 50 ms share one clock, which flatters the variant that draws the most power.
    """
    estimates = replay([(graph, 1) for graph in graphs] * 2)[len(graphs) :]
    counts = [max(1, round(duration * 1e6 / ROUNDS / LAUNCHES / estimate)) for estimate in estimates]
    times = replay(list(zip(graphs, counts, strict=True)) * ROUNDS)
    return [statistics.median(times[place + len(graphs) :: len(graphs)]) for place in range(len(graphs))]


def run_shape(shape: str, kernels: dict[Variant, Kernel], duration: float) -> list[dict[str, Any]]:
    sizes = SHAPES.get(shape) or tuple(map(int, shape.split("x")))
    records = []
    for (dtype, layout), alike in itertools.groupby(kernels, lambda variant: variant[2:]):
        problem = Problem(*sizes, dtype, layout)
        for epilogue, variants in itertools.groupby(alike, lambda variant: variant.epilogue):
            graphs, wrong = {"library": capture(problem.library(epilogue), problem)}, []
            for variant in variants:
                problem.result.fill_(math.nan)
                graphs[str(variant.tiling)] = capture(functools.partial(kernels[variant].launch, problem), problem)
                if not problem.error(epilogue) < 2:
                    wrong.append(str(variant.tiling))
            times = dict(zip(graphs, microseconds(list(graphs.values()), duration), strict=True))
            cells = [f"{times['library'] / time:.2f}{' WRONG' * (name in wrong)}" for name, time in times.items()]
            cells[0] = f"{times['library']:.1f} us"
            print(f"| {shape} | {dtype} {layout} {epilogue} |", " | ".join(cells), "|", flush=True)
            records.append({"sizes": sizes, "variant": [dtype, layout, epilogue], "times": times, "wrong": wrong})
    return records


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.matmul", description=__doc__)
    add = parser.add_argument
    add("-s", "--shapes", nargs="+", default=list(SHAPES), metavar="SHAPE", help=f"MxNxK, or {', '.join(SHAPES)}")
    add("-t", "--tilings", nargs="+", default=TILINGS, metavar="TILING", help="default: %(default)s")
    add("-e", "--epilogues", nargs="+", choices=EPILOGUES, default=["plain", "gelu"])
    add("--dtypes", nargs="+", choices=DTYPES, default=["bf16"])
    add("--layouts", nargs="+", choices=LAYOUTS, default=["kk"], help="the contiguous dimensions of A and of B")
    add("--duration", type=float, default=0.15, metavar="SECONDS", help="time each variant this long (default: 0.15)")
    add("--output", type=Path, help="also write the times here, as JSON")
    add("--compile-only", action="store_true", help="needs no GPU")
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    choices = itertools.product(options.dtypes, options.layouts, options.epilogues, options.tilings)
    variants = [Variant(Tiling.parse(tiling), epilogue, dtype, layout) for dtype, layout, epilogue, tiling in choices]
    with ThreadPoolExecutor() as pool:
        cubins = list(pool.map(compile_cubin, variants))
    if options.compile_only:
        return 0
    records = []
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.zeros(1, device="cuda")  # Makes PyTorch's context current.
        kernels = {variant: Kernel(variant.tiling, cubin) for variant, cubin in zip(variants, cubins, strict=True)}
        print("Speed over cuBLASLt followed by PyTorch's kernels for the epilogue.\n")
        print(
            "| Shape | Variant | Library |",
            " | ".join(options.tilings),
            "|\n|---|---|---|" + "---|" * len(options.tilings),
        )
        for shape in options.shapes:
            records += run_shape(shape, kernels, options.duration)
            torch.cuda.empty_cache()
            if options.output:
                options.output.write_text(json.dumps(records))
    return int(any(record["wrong"] for record in records))


if __name__ == "__main__":
    sys.exit(main())
