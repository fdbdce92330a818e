"""Why a callable was compiled again, ran eagerly or kept two kernels apart, and where compilation spent its time."""

import collections
import dataclasses
import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fulmen import _C
from fulmen._module import ThunderModule, compiled_functions
from fulmen._tools.inspection import cache_hits, cache_misses
from fulmen._tools.kernel_choices import KernelChoice, choices_in
from fulmen._tools.tables import format_seconds, format_table
from fulmen._trace.op_facts import facts, leaves, operations_of, place_of, results

_MOST_SHOWN = 20
_REFUSAL = re.compile(r"not merged with the kernel of (\w+): (.*)")


class Event(NamedTuple):
    """A cause, and the line of the user's program that it concerns."""

    reason: str
    filename: str
    lineno: int

    def __str__(self) -> str:
        return f"{self.reason} ({self.filename}:{self.lineno})" if self.filename else self.reason


class Speculation(NamedTuple):
    """The steps of `generate` that checked drafts, and the tokens that those steps gave."""

    steps: int = 0
    tokens: int = 0


def _most_common(items: Sequence[object], field: str) -> Iterator[str]:
    counts = collections.Counter(map(str, items))
    for text, count in counts.most_common(_MOST_SHOWN):
        first, newline, rest = text.partition("\n")
        yield f"  {first}{f', {count} times' if count > 1 else ''}{newline}{rest}"
    if len(counts) > _MOST_SHOWN:
        yield f"  and {len(counts) - _MOST_SHOWN} more, in `{field}`"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    hits: int
    misses: int
    recompilations: tuple[Event, ...]
    fallbacks: tuple[Event, ...]
    cuda_graph_captures: int
    cuda_graph_replays: int
    fusion_refusals: tuple[Event, ...] = ()
    pass_seconds: dict[str, float] = dataclasses.field(default_factory=dict, compare=False)
    layer_precisions: dict[str, str] = dataclasses.field(default_factory=dict, hash=False)
    kernel_choices: tuple[KernelChoice, ...] = ()
    speculation: Speculation = dataclasses.field(default_factory=Speculation)

    def __repr__(self) -> str:
        lines = [f"Calls run from the cache: {self.hits}. Calls that missed it: {self.misses}."]
        for title, events in (("Recompilations", self.recompilations), ("Fallbacks", self.fallbacks)):
            lines.append(f"{title}:" if events else f"{title}: none.")
            lines += [f"  {number}. {event}" for number, event in enumerate(events, 1)]
        if self.cuda_graph_captures:
            lines.append(f"CUDA graphs captured: {self.cuda_graph_captures}. Replays: {self.cuda_graph_replays}.")
        if self.speculation.steps:
            lines.append("Steps that checked drafts: {}. Tokens from them: {}.".format(*self.speculation))
        lines.append("Kernels left apart in the last call:" if self.fusion_refusals else "Kernels left apart: none.")
        lines += _most_common(self.fusion_refusals, "fusion_refusals")
        if self.kernel_choices:
            lines.append("Kernels chosen in the last call, with their estimates:")
            lines += _most_common(self.kernel_choices, "kernel_choices")
        for text in dict.fromkeys(self.layer_precisions.values()):
            names = ", ".join(name for name, said in self.layer_precisions.items() if said == text)
            lines.append(f"Layers {text}: {names}")
        if self.pass_seconds:
            lines.append(f"Compilation took {format_seconds(sum(self.pass_seconds.values()))} in all:")
            lines.append(format_table([("", format_seconds(s), name) for name, s in self.pass_seconds.items()], {1}))
        return "\n".join(lines)


def _refusals(segment: Any) -> Iterator[Event]:
    kernels = [op for op in segment.ops if op.is_fusion]
    makers = {tensor.name: op for op in kernels for tensor in results(op)}

    def describe(op: Any) -> str:
        return "+".join(operations_of(op))

    for op in kernels:
        for refusal in facts.refusals(op):
            if (parts := _REFUSAL.fullmatch(refusal)) and parts[1] in makers:
                refusal = f"not merged with {describe(makers[parts[1]])}: {parts[2]}"
            yield Event(f"{'in backward, ' * (segment.name == 'backward')}{describe(op)} is {refusal}", *place_of(op))


def _last_stages(fn: object) -> Any:
    return next(filter(None, (compiled._last_stages for compiled in compiled_functions(fn))), ())


def _layer_precisions(fn: object) -> dict[str, str]:
    found = {}
    for log in filter(None, (stage.compiled_trace.forward_traces() for stage in _last_stages(fn))):
        for op in leaves(log[0].ops):
            if op.target == "fulmen::remark":
                _, layer, text = _C.TraceEditor(log[0]).arguments(op)[0]
                found[layer] = text
    return found


def _last_logs(fn: object) -> list[Any]:
    stages = _last_stages(fn)
    logs = [stage.compiled_trace.forward_traces() for stage in stages]
    logs += [stage.compiled_trace.backward_traces() for stage in stages if stage.compiled_trace.has_run_backward]
    return [log for log in logs if log]


def _pass_seconds(fn: object) -> dict[str, float]:
    seconds: dict[str, float] = {}
    for compiled in compiled_functions(fn):
        for name, taken in compiled._timings:
            seconds[name] = seconds.get(name, 0) + taken
    return seconds


def _speculation(fn: object) -> Speculation:
    generation = fn._generation if isinstance(fn, ThunderModule) else None
    paces = list(generation.paces.values()) if generation else []
    return Speculation(sum(pace.trees for pace in paces), sum(pace.tokens_from_trees for pace in paces))


def _definition(fn: Any) -> tuple[str, int]:
    """Stands in for the line of a guard on an argument, which no statement reads."""
    code = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code else ("", 0)


def explain(fn: object) -> Explanation:
    """The guard that failed for each recompilation so far, and the cause of each fallback. Print the result.

    It also says why kernels of the last call were not merged, which template or library won each heavy op, which
    layers a plugin put in low precision, and how long each pass has taken in all.
    """

    def events(name: str) -> tuple[Event, ...]:
        return tuple(
            Event(reason, *((file, line) if file else _definition(compiled.__wrapped__)))
            for compiled in compiled_functions(fn)
            for reason, file, line in getattr(compiled, name)
        )

    captures, replays = (
        sum(getattr(compiled, name) for compiled in compiled_functions(fn)) for name in ("_captures", "_replays")
    )
    return Explanation(
        cache_hits(fn),
        cache_misses(fn),
        events("_recompilations"),
        events("_fallbacks"),
        captures,
        replays,
        tuple(event for log in _last_logs(fn) for event in _refusals(log[-1])),
        _pass_seconds(fn),
        _layer_precisions(fn),
        tuple(choice for log in _last_logs(fn) for choice in choices_in(log)),
        _speculation(fn),
    )
