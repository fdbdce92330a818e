"""The process-wide switches of PyTorch's back ends, which a program may flip around some of its code."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from fulmen._pytorch.private import C


def _pairs(*names: tuple[str, str]) -> list[tuple[Any, Any]]:
    return [(getattr(C, get), getattr(C, set_)) for get, set_ in names if hasattr(C, get) and hasattr(C, set_)]


# Read when an operator runs.
_FOR_KERNELS = _pairs(
    *((f"_get_{name}", f"_set_{name}") for name in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
    ("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"),
    ("_get_cudnn_depthwise_kernel", "_set_cudnn_depthwise_kernel"),
    ("_get_mkldnn_enabled", "_set_mkldnn_enabled"),
    ("_get_cudnn_allow_tf32", "_set_cudnn_allow_tf32"),
    ("_get_float32_matmul_precision", "_set_float32_matmul_precision"),
)

# Read when attention is decomposed, which happens while tracing.
_FOR_ATTENTION = _pairs(
    *((f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in ("flash", "math", "cudnn", "overrideable")),
    ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    ("_get_sdp_priority_order", "_set_sdp_priority_order"),
)

# Other spellings of the TF32 switches above.
_ALIASES = _pairs(
    ("_get_cublas_allow_tf32", "_set_cublas_allow_tf32"), ("_get_fp32_precision_getter", "_set_fp32_precision_setter")
)

GETTERS, SETTERS = zip(*_FOR_KERNELS, *_FOR_ATTENTION, *_ALIASES, strict=True)


def read_settings() -> tuple[Any, ...]:
    values = (get() for get, _ in _FOR_KERNELS + _FOR_ATTENTION)
    return tuple(tuple(value) if isinstance(value, list) else value for value in values)


def _library_getters() -> list[Any]:
    names = ["cudnn_enabled", "cudnn_deterministic", "deterministic_algorithms"]
    names += [f"cublas_allow_{kind}" for kind in ("fp16_accumulation", "fp16_reduced_precision_reduction")]
    names += ["cublas_allow_bf16_reduced_precision_reduction"]
    getters = [getattr(C, f"_get_{name}") for name in names if hasattr(C, f"_get_{name}")]
    # The older getters raise once the newer setter has been used.
    if precision := getattr(C, "_get_fp32_precision_getter", None):
        return getters + [functools.partial(precision, "cuda", op) for op in ("matmul", "conv")]
    return [*getters, C._get_cublas_allow_tf32, C._get_cudnn_allow_tf32]


_LIBRARY_GETTERS = _library_getters()


def read_library_settings() -> list[Any]:
    """Those that change what cuBLAS and cuDNN compute, and that a CUDA graph would therefore freeze."""
    return [get() for get in _LIBRARY_GETTERS]


def write_settings(values: tuple[Any, ...]) -> None:
    for (_, set_), current, value in zip(_FOR_KERNELS + _FOR_ATTENTION, read_settings(), values, strict=True):
        if current != value:
            set_(value)


def same_for_kernels(first: tuple[Any, ...], second: tuple[Any, ...]) -> bool:
    return first[: len(_FOR_KERNELS)] == second[: len(_FOR_KERNELS)]


@contextlib.contextmanager
def using_settings(values: tuple[Any, ...]) -> Iterator[None]:
    previous = read_settings()
    write_settings(values)
    try:
        yield
    finally:
        write_settings(previous)
