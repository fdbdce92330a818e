"""Why a callable was compiled again, or ran eagerly."""

import dataclasses
import inspect
from typing import Any, NamedTuple

from fulmen._inspection import cache_hits, cache_misses, compiled_functions


class Event(NamedTuple):
    """A cause, and the line of the user's program that it concerns."""

    reason: str
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.reason} ({self.filename}:{self.lineno})" if self.filename else self.reason


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    hits: int
    misses: int
    recompilations: tuple[Event, ...]
    fallbacks: tuple[Event, ...]
    cuda_graph_captures: int
    cuda_graph_replays: int

    def __repr__(self) -> str:
        lines = [f"Calls run from the cache: {self.hits}. Calls that missed it: {self.misses}."]
        for title, events in (("Recompilations", self.recompilations), ("Fallbacks", self.fallbacks)):
            lines.append(f"{title}:" if events else f"{title}: none.")
            lines += [f"  {number}. {event}" for number, event in enumerate(events, 1)]
        if self.cuda_graph_captures:
            lines.append(f"CUDA graphs captured: {self.cuda_graph_captures}. Replays: {self.cuda_graph_replays}.")
        return "\n".join(lines)


def _definition(fn: Any) -> tuple[str, int]:
    """Stands in for the line of a guard on an argument, which no statement reads."""
    code = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 0)


def explain(fn: object) -> Explanation:
    """The guard that failed for each recompilation so far, and the cause of each fallback. Print the result."""

    def events(name: str) -> tuple[Event, ...]:
        return tuple(
            Event(reason, *((file, line) if file else _definition(compiled.__wrapped__)))
            for compiled in compiled_functions(fn)
            for reason, file, line in getattr(compiled, name)
        )

    graphs = (sum(getattr(compiled, name) for compiled in compiled_functions(fn)) for name in ("_captures", "_replays"))
    return Explanation(cache_hits(fn), cache_misses(fn), events("_recompilations"), events("_fallbacks"), *graphs)
