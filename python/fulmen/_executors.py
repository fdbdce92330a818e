"""The built-in executors, by name."""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fulmen import _C
from fulmen._pytorch import attention


@dataclass(frozen=True)
class Executor:
    name: str
    _implementations: dict[str, Callable[..., Any]] = field(default_factory=dict)
    _fuses: str | None = None
    _is_available: Callable[[], bool] | None = None


def _fusion_executor(device: str, has_compiler: Callable[[], bool], compiler: str) -> Executor:
    @functools.cache
    def is_available() -> bool:
        if not has_compiler():
            message = f"Fulmen found no {compiler}, so PyTorch runs the {device} operations that it would have fused"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return has_compiler()

    return Executor(f"{device}_fusion", _fuses=device, _is_available=is_available)


_CPU_FUSION = _fusion_executor("cpu", _C.cpu_compiler_available, "C++ compiler")
_CUDA_FUSION = _fusion_executor("cuda", _C.cuda_compiler_available, "NVRTC library")
_CUDNN = Executor(
    "cudnn",
    {
        "aten::scaled_dot_product_attention": attention.cudnn_attention,
        "aten::_scaled_dot_product_cudnn_attention": attention.attention_without_planning,
    },
)

# "nvfuser", "sdpa" and "python" are Thunder's names for the same roles.
_BY_NAME = {
    "cudnn": [_CUDNN],
    "cuda_fusion": [_CUDA_FUSION],
    "cpu_fusion": [_CPU_FUSION],
    "torch": None,
    "nvfuser": [_CUDA_FUSION],
    "sdpa": [],
    "python": [],
}
defaults: tuple[Any, ...] = ("cudnn", "cuda_fusion", "cpu_fusion")


def check_names(names: Sequence[str] | None) -> tuple[str, ...]:
    if names is None:
        return defaults
    accepted = ", ".join(map(repr, _BY_NAME))
    if not isinstance(names, list | tuple):
        raise TypeError(f"executors must be a list or tuple of names from {accepted}, not {names!r}")
    for name in names:
        if not isinstance(name, str) or name not in _BY_NAME:
            raise ValueError(f"unknown executor {name!r}; the executors are {accepted}")
    return tuple(names)


def names_of(executors: Sequence[Any]) -> list[Any]:
    return list(executors)


def resolve(names: Sequence[str]) -> list[Executor]:
    found: list[Executor] = []
    for name in names:
        executors = _BY_NAME[name]
        if executors is None:  # PyTorch claims everything that is left.
            break
        found += executors
    return found
