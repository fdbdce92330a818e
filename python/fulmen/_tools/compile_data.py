"""How a callable was set up, and what it has done since."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from fulmen import _executors
from fulmen._module import ThunderModule, compiled_functions
from fulmen._tools import inspection, interpreter_log
from fulmen._trace.op_facts import facts, leaves, segments_of
from fulmen.core.options import CACHE_OPTIONS, SHARP_EDGES_OPTIONS, DebugOptions

_OTHER_OPTIONS = ("fullgraph", "recompile_limit", "cuda_graphs", "memory_budget", "lookasides")


@dataclasses.dataclass(frozen=True)
class CompileData:
    """What `jit` was given. `compile_options` holds the options that have no field of their own."""

    fn: Callable[..., Any]
    is_module: bool
    executors_list: tuple[Any, ...]
    transforms: tuple[Any, ...]
    cache_option: CACHE_OPTIONS
    sharp_edges: SHARP_EDGES_OPTIONS
    debug_options: DebugOptions
    compile_options: dict[str, Any]


def _live(query: Callable[[Any], Any]) -> Any:
    def read(stats: "CompileStats") -> Any:
        try:
            return query(stats._fn)
        except TypeError:  # There is nothing to show yet.
            return None

    return property(read, doc=query.__doc__)


class CompileStats:
    """Follows a compiled callable. Traces and logs are None until there are some."""

    def __init__(self, fn: object) -> None:
        self._fn = fn

    cache_hits = _live(inspection.cache_hits)
    cache_misses = _live(inspection.cache_misses)
    last_traces = _live(inspection.last_traces)
    last_backward_traces = _live(inspection.last_backward_traces)
    last_prologue_traces = _live(inspection.last_prologue_traces)
    last_epilogue_traces = _live(inspection.last_epilogue_traces)
    last_interpreter_log = _live(interpreter_log.last_interpreter_log)
    last_interpreted_instructions = _live(interpreter_log.last_interpreted_instructions)

    @property
    def calls(self) -> int:
        return int(self.cache_hits + self.cache_misses)

    def __repr__(self) -> str:
        return f"CompileStats(calls={self.calls}, cache_hits={self.cache_hits}, cache_misses={self.cache_misses})"


def _is_compiled(fn: object) -> bool:
    try:
        return bool(compiled_functions(fn))
    except TypeError:
        return False


def _data_of(fn: object) -> CompileData:
    function = fn._compiled if isinstance(fn, ThunderModule) else compiled_functions(fn)[0]
    options = function._options
    return CompileData(
        function.__wrapped__,
        isinstance(function.__wrapped__, torch.nn.Module),
        tuple(_executors.in_use(options.executors)),
        options.transforms,
        options.cache,
        options.sharp_edges,
        dataclasses.replace(options.debug),
        {name: getattr(options, name) for name in _OTHER_OPTIONS},
    )


def compile_data(fn: object) -> CompileData | None:
    """The function or module and the options behind a compiled callable. None for anything else."""
    return _data_of(fn) if _is_compiled(fn) else None


def compile_stats(fn: object) -> CompileStats | None:
    """The counts, traces and logs of a compiled callable. None for anything else."""
    return CompileStats(fn) if _is_compiled(fn) else None


def cache_option(fn: object) -> CACHE_OPTIONS:
    """The `cache` that `jit` was given. It equals the string."""
    return _data_of(fn).cache_option


def last_compile_options(fn: object) -> None:
    """Print the options that are in effect."""
    data = _data_of(fn)
    options = {
        "executors": [executor.name for executor in data.executors_list],
        "transforms": list(data.transforms),
        "cache": str(data.cache_option),
        "sharp_edges": str(data.sharp_edges),
        "debug_options": data.debug_options,
    }
    for name, value in (options | data.compile_options).items():
        print(f"{name}={value!r}")


def get_auto_registered_torch_op_names(fn: object) -> set[str]:
    """The operators in the last call that Fulmen has no rule for. PyTorch runs and differentiates them."""
    ops = (op for segment in segments_of(inspection.last_traces(fn)[0]) for op in leaves(segment.ops))
    return {"torch.ops." + facts.target(op).replace("::", ".") for op in ops if facts.is_opaque(op)}
