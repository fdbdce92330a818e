"""What the tools that examine, profile and debug need to know about the extension's ops and traces."""

import linecache
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from fulmen import _C
from fulmen._trace.traces import Trace

facts = _C._inspection


class Place(NamedTuple):
    """A line of the user's program."""

    filename: str
    lineno: int

    @property
    def source(self) -> str:
        return linecache.getline(self.filename, self.lineno).strip()

    def __str__(self) -> str:
        return f"{self.filename}:{self.lineno}" if self.filename else "an unknown line"


class Layout(NamedTuple):
    """A tensor of a trace. `text` shows its symbols, and the sizes and strides are those of the traced call."""

    name: str
    text: str
    sizes: list[int]
    strides: list[int]
    dtype: torch.dtype
    device: torch.device

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)


def segments_of(trace: object) -> list[Any]:
    if not isinstance(trace, Trace):
        raise TypeError(f"expected one trace, such as last_traces(fn)[-1], not {type(trace).__name__}")
    return list(trace._segments)


def native_op(symbol: Any) -> Any:
    return symbol._op


def _layouts(fields: Iterable[tuple[Any, ...]]) -> list[Layout]:
    return [Layout(*each) for each in fields]


def operands(op: Any) -> list[Layout]:
    return _layouts(facts.operands(op))


def results(op: Any) -> list[Layout]:
    return _layouts(facts.results(op))


def inputs(segment: Any) -> list[Layout]:
    return _layouts(facts.inputs(segment))


def outputs(segment: Any) -> list[Layout]:
    return _layouts(facts.outputs(segment))


def stage_name(segment: Any) -> str:
    return str(facts.provenance(segment)).rpartition(" (took ")[0]


def place_of(op: Any) -> Place:
    return Place(*facts.origin(op)[:2])


def operation_of(op: Any) -> str:
    """The operator that the program called, which this op is or derives from."""
    return str(facts.origin(op)[2] or op.name)


def leaves(ops: Iterable[Any]) -> Iterator[Any]:
    for op in ops:
        yield from leaves(body) if (body := op.body) else (op,)


def working_ops(op: Any) -> list[Any]:
    """Those of a kernel that are more than views, or else the op itself."""
    return ([inner for inner in op.body if not facts.is_view(inner)] or op.body) if op.is_fusion else [op]


def operations_of(op: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(operation_of, working_ops(op))))


def places_of(op: Any) -> tuple[Place, ...]:
    return tuple(place for place in dict.fromkeys(map(place_of, working_ops(op))) if place.filename)
