"""Questions about a compiled callable."""

import types
from typing import Any

from fulmen._function import CompiledFunction
from fulmen._module import ThunderModule
from fulmen._traces import Listing, Trace


def compiled_functions(fn: object) -> list[CompiledFunction]:
    if isinstance(fn, types.MethodType):
        fn = fn.__func__
    if isinstance(fn, ThunderModule):
        return fn._compiled_functions()
    if isinstance(fn, CompiledFunction):
        return [fn]
    raise TypeError(f"expected the result of fulmen.jit or fulmen.compile, not {type(fn).__name__}")


def _last_stages(fn: object) -> list[Any]:
    for compiled in compiled_functions(fn):
        if stages := compiled._last_stages:
            return list(stages)
    raise TypeError("there are no traces, since no call has been compiled yet")


def last_traces(fn: object) -> list[Trace]:
    """The last compiled call after each pass: the first trace as acquired, the last as executed."""
    stages = _last_stages(fn)
    calls = [stage.eager_call for stage in stages]
    return [Trace(segments, calls) for segments in zip(*(s.graph.forward_traces() for s in stages), strict=True)]


def last_backward_traces(fn: object) -> list[Trace]:
    """The same for its backward pass. Empty if no result requires a gradient."""
    logs = [log for stage in reversed(_last_stages(fn)) if (log := stage.graph.backward_traces())]
    return [Trace(segments) for segments in zip(*logs, strict=True)]


def last_prologue_traces(fn: object) -> list[Listing]:
    """The loads and guards that the last compiled call passed."""
    return [Listing("\n".join(stage.prologue for stage in _last_stages(fn)))]


def last_epilogue_traces(fn: object) -> list[Listing]:
    """How the last compiled call repeated its side effects and built its result."""
    return [Listing(_last_stages(fn)[-1].epilogue)]


def cache_hits(fn: object) -> int:
    """How many calls ran wholly from the cache."""
    return sum(compiled._hits for compiled in compiled_functions(fn))


def cache_misses(fn: object) -> int:
    """How many calls found no cached code to run."""
    return sum(compiled._misses for compiled in compiled_functions(fn))
