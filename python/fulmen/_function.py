"""The callable that `jit` returns for a function."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from fulmen import _C, _executors, _lookasides
from fulmen._capture import checkpoints, lookasides, user_autograd
from fulmen._capture.flex_attention import flex_lookasides
from fulmen._capture.pydantic_models import pydantic_lookasides
from fulmen._capture.triton_kernels import triton_lookasides
from fulmen._lookasides.intrinsics import untraceable
from fulmen._trace.hooks import Hooks, changes_results
from fulmen.core.options import CACHE_OPTIONS, SHARP_EDGES_OPTIONS, DebugOptions

_FUNCTION_ATTRIBUTES = ("__code__", "__defaults__", "__kwdefaults__", "__globals__")


class Options(NamedTuple):
    executors: tuple[Any, ...]
    fullgraph: bool
    uses_cache: bool
    recompile_limit: int
    arguments_vary: bool = False
    cuda_graphs: bool | None = None
    transforms: tuple[Any, ...] = ()
    lookasides: tuple[Any, ...] = ()
    memory_budget: float | None = None
    cache: CACHE_OPTIONS = CACHE_OPTIONS.CONSTANT_VALUES
    sharp_edges: SHARP_EDGES_OPTIONS = SHARP_EDGES_OPTIONS.ALLOW
    debug: DebugOptions = DebugOptions()
    only_rehearses: bool = False
    writes_to_scratch: bool = False
    pads_caches: bool = False
    sizes_vary: bool = True
    speculate: bool | int = False


class CompiledFunction(_C.CompiledFunction):
    """Calls go straight to C++, which finds the function in `__wrapped__`."""

    __wrapped__: Callable[..., Any]

    def __init__(self, fn: Callable[..., Any], options: Options) -> None:
        executors = _executors.in_use(options.executors)
        added = triton_lookasides() | flex_lookasides() | pydantic_lookasides()
        added |= {fn: stand_in for each in reversed(executors) for fn, stand_in in each._lookasides.items()}
        added |= {each.fn: each.replace_with for each in reversed(options.lookasides)}
        self._hooks = Hooks(options.transforms, options.executors)
        table = _own_lookasides() | added if added else _own_lookasides()
        super().__init__(_executors.parts(executors), self._hooks, table, options)
        functools.update_wrapper(self, fn, updated=())
        self._options = options
        self._can_be_inlined = not options.lookasides and not changes_results(options.transforms)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """Libraries read a function's code to learn its arguments and its place."""
        if name not in _FUNCTION_ATTRIBUTES:
            raise AttributeError(f"a compiled function has no attribute {name!r}", name=name, obj=self)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._options)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledFunction":
        return type(self)(copy.deepcopy(self.__wrapped__, memo), self._options)

    def __repr__(self) -> str:
        return f"<compiled {self.__wrapped__!r}>"


class CompiledMethod(CompiledFunction):
    """Passes for the bound method that it was made from."""

    __wrapped__: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.MethodType

    @property
    def __self__(self) -> Any:
        return self.__wrapped__.__self__

    @functools.cached_property
    def __func__(self) -> CompiledFunction:
        """PyTorch's schedulers take `optimizer.step` apart and bind it again."""
        return CompiledFunction(self.__wrapped__.__func__, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self


def _inline(compiled: CompiledFunction, /, *args: Any, **kwargs: Any) -> Any:
    if not compiled._can_be_inlined:
        untraceable("it calls compiled code that has transforms or lookasides of its own")
    return compiled.__wrapped__(*args, **kwargs)


_replacements: dict[Any, Callable[..., Any]] = {_C.CompiledFunction.__call__: _inline}


def replaces_when_traced(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """For the modules that are built on this one, while they are imported."""
    _replacements[function] = replacement


@functools.cache
def _own_lookasides() -> dict[Any, Callable[..., Any]]:
    return {
        **_lookasides.DEFAULT,
        **user_autograd.lookasides(),
        **checkpoints.lookasides(),
        **lookasides.TABLE,
        **_replacements,
    }
