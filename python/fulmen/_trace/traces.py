"""What a compiled call shows besides plain traces: several segments as one, and its prologue and epilogue."""

from collections.abc import Sequence
from typing import Any

from fulmen import _C
from fulmen.core.proxies import Editor
from fulmen.core.symbol import BoundSymbol as BoundSymbol
from fulmen.core.symbol import Fusion as Fusion
from fulmen.core.trace import TraceCtx

Trace = TraceCtx


class _SegmentedTrace(TraceCtx):
    def __init__(self, segments: list[TraceCtx], eager_calls: Sequence[str]) -> None:
        self._start(segments[0]._editor, segments[0]._name)
        self._parts, self._eager_calls = segments, eager_calls
        self.args, self._output, self.tags = segments[0].args, segments[-1].output, segments[-1].tags
        self._provenance = segments[0].get_provenance()

    @property
    def segments(self) -> list[TraceCtx]:
        return list(self._parts)

    @property
    def bound_symbols(self) -> list[BoundSymbol]:
        return [line for segment in self._parts for line in segment.bound_symbols]

    @bound_symbols.setter
    def bound_symbols(self, lines: Sequence[BoundSymbol]) -> None:
        self._current()

    def _current(self) -> Any:
        raise ValueError(f"this trace has {len(self._parts)} segments, so it is not one function; see `segments`")

    def python(self) -> str:
        parts = [self._parts[0].python()]
        for index, segment in enumerate(self._parts[1:]):
            call = self._eager_calls[index] if self._eager_calls else ""
            parts.append(f"# PyTorch runs {call!r}, and what follows is guarded on its result.\n" if call else "")
            parts.append(segment.python())
        return "\n".join(filter(None, parts))


def finished_trace(
    natives: Sequence[Any], eager_calls: Sequence[str] = (), output_counts: Sequence[int] = ()
) -> TraceCtx:
    """`output_counts` says how many results of each segment are not saved values."""
    saved = [len(native.outputs) - count or None for native, count in zip(natives, output_counts, strict=False)]
    saved += [None] * (len(natives) - len(saved))
    segments = [TraceCtx._of(Editor(_C.TraceEditor(x)), x, count) for x, count in zip(natives, saved, strict=True)]
    return segments[0] if len(segments) == 1 else _SegmentedTrace(segments, eager_calls)


class Listing:
    """A prologue or an epilogue, which run in C++ and print as Python."""

    def __init__(self, text: str) -> None:
        self._text = text

    def python(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._text
