"""Questions about a compiled callable."""

from collections.abc import Iterator
from typing import Any

from fulmen._module import compiled_functions
from fulmen._trace.traces import Listing, Trace, finished_trace


def _last_stages(fn: object) -> list[Any]:
    for compiled in compiled_functions(fn):
        if stages := compiled._last_stages:
            return list(stages)
    raise TypeError("there are no traces, since no call has been compiled yet")


def _by_pass(logs: list[list[Any]]) -> Iterator[tuple[Any, ...]]:
    """A segment skips the passes that have nothing to do in it, and then shows its trace from before."""

    def name(trace: Any) -> str:
        return str(trace.provenance).rpartition(" (took ")[0]

    shown: list[Any] = [None] * len(logs)
    while any(logs):
        heads = [name(log[0]) for log in logs if log]
        waiting = {name(trace) for log in logs if log for trace in log[1:] if name(trace) != name(log[0])}
        due = next((head for head in heads if head not in waiting), heads[0])
        for i, log in enumerate(logs):
            if log and name(log[0]) == due:
                shown[i] = log.pop(0)
        yield tuple(shown)


def last_traces(fn: object) -> list[Trace]:
    """The last compiled call after each pass: the first trace as acquired, the last as executed."""
    stages = _last_stages(fn)
    calls = [stage.eager_call for stage in stages]
    counts = [stage.compiled_trace.output_count for stage in stages]
    passes = list(_by_pass([stage.compiled_trace.forward_traces() for stage in stages]))
    # Until autodiff, a trace's results may be views of the graph's.
    first_saving = next(i for i, segments in enumerate(passes) if segments[0].provenance.startswith("operator exec"))
    return [finished_trace(segments, calls, counts if i > first_saving else ()) for i, segments in enumerate(passes)]


def last_backward_traces(fn: object) -> list[Trace]:
    """The same for its backward pass. Empty if no result requires a gradient."""
    logs = [log for stage in reversed(_last_stages(fn)) if (log := stage.compiled_trace.backward_traces())]
    return [finished_trace(segments) for segments in _by_pass(logs)]


def list_transforms(fn: object) -> list[Any]:
    """The transforms that it was compiled with."""
    return list(compiled_functions(fn)[0]._options.transforms)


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
