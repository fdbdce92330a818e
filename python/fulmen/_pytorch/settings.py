"""The process-wide switches of PyTorch's back ends, which a program may flip around some of its code."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from fulmen._pytorch.private import C, DisableTorchDispatch


def _pairs(*names: tuple[str, str]) -> list[tuple[Any, Any]]:
    return [(getattr(C, get), getattr(C, set_)) for get, set_ in names if hasattr(C, get) and hasattr(C, set_)]


# From the general to the particular, since each inherits from those before it.
_PRECISIONS = [
    (functools.partial(get, *scope), functools.partial(set_, *scope))
    for get, set_ in _pairs(("_get_fp32_precision_getter", "_set_fp32_precision_setter"))
    for scope in (
        *((backend, "all") for backend in ("generic", "cuda", "mkldnn")),
        *((backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
    )
]

# Read when an operator runs.
_FOR_KERNELS = (
    _pairs(
        *((f"_get_{name}", f"_set_{name}") for name in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")),
        ("_cuda_get_cudnn_benchmark_limit", "_cuda_set_cudnn_benchmark_limit"),
        ("_get_cudnn_depthwise_kernel", "_set_cudnn_depthwise_kernel"),
        ("_get_mkldnn_enabled", "_set_mkldnn_enabled"),
        ("_get_cudnn_allow_tf32", "_set_cudnn_allow_tf32"),
        ("_get_float32_matmul_precision", "_set_float32_matmul_precision"),
    )
    + _PRECISIONS
)

# Read when attention is decomposed, which happens while tracing.
_FOR_ATTENTION = _pairs(
    *((f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in ("flash", "math", "cudnn", "overrideable")),
    ("_get_mem_efficient_sdp_enabled", "_set_sdp_use_mem_efficient"),
    ("_get_sdp_priority_order", "_set_sdp_priority_order"),
    ("_get_math_sdp_allow_fp16_bf16_reduction", "_set_math_sdp_allow_fp16_bf16_reduction"),
)

# Other spellings of the TF32 switches above.
_ALIASES = _pairs(
    ("_get_cublas_allow_tf32", "_set_cublas_allow_tf32"), ("_get_fp32_precision_getter", "_set_fp32_precision_setter")
)

GETTERS, SETTERS = zip(*_FOR_KERNELS, *_FOR_ATTENTION, *_ALIASES, strict=True)


is_deterministic = C._get_deterministic_algorithms

_LIBRARY_SWITCHES = C._get_cudnn_enabled, C._get_mkldnn_enabled

# By a pattern in an operator's name.
_READ_WHILE_RECORDING = {
    "attention": (*(get for get, _ in _FOR_ATTENTION), is_deterministic),
    r"conv(\d|_|olution)|rnn|lstm|gru|(batch|instance)_norm|ctc_loss|grid_sampler": _LIBRARY_SWITCHES,
    # The gradient of what reads at indices is a scatter.
    "empty|scatter|index|gather|cummax|cummin": (is_deterministic,),
}


def read_while_recording(operator: str) -> tuple[Any, ...]:
    """The getters of the settings that decide how an ATen operator decomposes, or lays out its results."""
    return next((getters for pattern, getters in _READ_WHILE_RECORDING.items() if re.search(pattern, operator)), ())


def read_layout_settings() -> tuple[bool, ...]:
    return tuple(get() for get in _LIBRARY_SWITCHES)


@functools.cache
def _settle_attention_priorities() -> None:
    """PyTorch replaces their order when it first chooses a kernel on a GPU, which must not pass for a user's change."""
    with DisableTorchDispatch(), warnings.catch_warnings(), contextlib.suppress(RuntimeError):
        warnings.simplefilter("ignore")
        nothing = torch.empty(1, 1, 0, 8, device="cuda")
        torch.ops.aten._fused_sdp_choice(nothing, nothing, nothing)


def _read(get: Any) -> Any:
    try:
        value = get()
    except RuntimeError:  # An older TF32 switch has no value once the newer ones disagree with it.
        return None
    return tuple(value) if isinstance(value, list) else value


def read_settings() -> tuple[Any, ...]:
    if torch.cuda.is_initialized():
        _settle_attention_priorities()
    return tuple(_read(get) for get, _ in _FOR_KERNELS + _FOR_ATTENTION)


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


def rounds_float32_matmuls(on_gpu: bool) -> bool:
    """Whether the libraries may round their operands to TF32 or bfloat16."""
    if precision := getattr(C, "_get_fp32_precision_getter", None):
        return precision("cuda" if on_gpu else "mkldnn", "matmul") not in ("none", "ieee")
    return bool(C._get_cublas_allow_tf32()) or torch.get_float32_matmul_precision() != "highest"


def write_settings(values: tuple[Any, ...]) -> None:
    for (get, set_), value in zip(_FOR_KERNELS + _FOR_ATTENTION, values, strict=True):
        if value is not None and _read(get) != value:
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


def allows_fused_attention() -> bool:
    """False where the program has asked for the math kernel."""
    cuda = torch.backends.cuda
    return bool(cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())
