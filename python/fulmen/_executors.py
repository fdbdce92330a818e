"""The built-in executors, and how a list of executors reaches the extension."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from fulmen import _C
from fulmen._ops import attention
from fulmen.executors.torch_compile import torch_compile_ex
from fulmen.extend._executor import Executor, registered


class _BuiltIn(Executor):
    """Its work is done by the extension: by a table of functions that it traces, or by a fuser."""

    def __init__(self, name: str, implementations: dict[str, Callable[..., Any]] | None = None) -> None:
        super().__init__(name)
        self._implementations = implementations or {}

    def _parts(self, follows_fusion: bool) -> list[Any]:
        return [self] if self._implementations else []


@functools.cache
def _warn_if_the_cache_is_unsafe() -> None:
    folder, problem, is_unsafe = _C.cache_folder()
    if is_unsafe:
        warnings.warn(f"Fulmen does not use its kernel cache, {folder}: {problem}", RuntimeWarning, stacklevel=3)


class _Fuser(Executor):
    def __init__(self, device: str, find_problem: Callable[[], str], compiler: str) -> None:
        @functools.cache
        def is_available() -> bool:
            _warn_if_the_cache_is_unsafe()
            if problem := find_problem():
                outcome = f"so PyTorch runs the {device} operations that it would have fused"
                warnings.warn(f"Fulmen found no {compiler} that works, {outcome}: {problem}", RuntimeWarning, 2)
            return not problem

        super().__init__(f"{device}_fusion")
        self._fuses, self._is_available = device, is_available

    def _parts(self, follows_fusion: bool) -> list[Any]:
        # A bad setting raises now, and not in the middle of a compilation.
        _C.check_settings()
        return [self]


cpu_fusion = _Fuser("cpu", _C.cpu_compiler_problem, "C++ compiler")
cuda_fusion = _Fuser("cuda", _C.cuda_compiler_problem, "NVRTC library")
cudnn = _BuiltIn(
    "cudnn",
    {
        "prims::attention": attention.cudnn_attention,
        "aten::_scaled_dot_product_cudnn_attention": attention.attention_without_planning,
    },
)
sdpa = _BuiltIn("sdpa")  # PyTorch's own choice of attention kernel, which is also what is left without it.
python = _BuiltIn("python")
pytorch = _BuiltIn("torch")

# Thunder's executors, and the one that does the job of each.
_OTHER_NAMES = {
    **dict.fromkeys(("nvfuser", "apex", "triton", "torchcompile_xentropy"), cuda_fusion),
    "torchcompile_cat": cuda_fusion,
    "fa3": cudnn,
    "custom_op": python,
}
_built_in: list[Executor] = [cudnn, cuda_fusion, cpu_fusion, pytorch, sdpa, python, torch_compile_ex]
for _executor in _built_in:
    registered.add(_executor.name, _executor)
for _name, _executor in _OTHER_NAMES.items():
    registered.add(_name, _executor)

defaults: tuple[Executor, ...] = (cudnn, cuda_fusion, cpu_fusion)
always: tuple[Executor, ...] = (pytorch, python)


def checked(executors: Sequence[str | Executor] | None) -> tuple[Executor, ...]:
    if executors is None:
        return defaults
    if not isinstance(executors, list | tuple):
        raise TypeError(f"executors must be a list or tuple of names or executors, not {executors!r}")
    found = (each if isinstance(each, Executor) else registered.get(each) for each in executors)
    return tuple(dict.fromkeys(found))


def names_of(executors: Sequence[Executor]) -> list[Any]:
    """One that is not registered stays as it is."""
    return [each.name if registered.entries.get(each.name) is each else each for each in executors]


def in_use(executors: Sequence[str | Executor]) -> list[Executor]:
    """PyTorch claims everything that is left. The executors that are always there come before ours."""
    given = checked(executors)
    given = given[: given.index(pytorch)] if pytorch in given else given
    own = next((i for i, each in enumerate(given) if isinstance(each, _BuiltIn | _Fuser)), len(given))
    first = [each for each in always if each not in (pytorch, python)]
    return list(dict.fromkeys([*given[:own], *first, *given[own:], pytorch, python]))


def parts(executors: Sequence[Executor]) -> list[Any]:
    found: list[Any] = []
    for executor in executors:
        found += executor._parts(any(isinstance(part, _Fuser) for part in found))
    return found
