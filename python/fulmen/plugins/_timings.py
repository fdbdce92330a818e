"""What the profile plugin has measured."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

from torch import Tensor

from fulmen._trace import op_facts
from fulmen._trace.op_facts import Place, facts

_SYMBOL = re.compile(r"fulmen_\w+(?=\()")

# Library calls that read only as much of their first argument as they give.
_LOOKUPS = {"embedding", "gather", "index", "index_select", "take"}


@dataclasses.dataclass(eq=False)
class Row:
    """All calls of one kernel or library function, from the same lines and on the same types."""

    name: str
    is_generated: bool
    is_backward: bool
    operations: tuple[str, ...]
    lines: tuple[Place, ...]
    result_types: tuple[str, ...]
    source: str = dataclasses.field(repr=False)
    calls: int = 0
    seconds: float = 0
    bytes: int = 0

    @property
    def bandwidth(self) -> float:
        """In bytes per second."""
        return self.bytes / self.seconds if self.seconds else 0

    @property
    def direction(self) -> str:
        return "backward" if self.is_backward else "forward"


class Span(NamedTuple):
    """One op in one run."""

    row: Row
    name: str
    seconds: float


class LastRun(NamedTuple):
    traces: list[Any]
    is_backward: bool
    spans: list[Span]


def describe(op: Any, is_backward: bool) -> tuple[tuple[Any, ...], Row]:
    """An empty row for an op, and a key that is the same for the ops that share it."""
    source = op.kernel_source() if op.is_fusion else ""
    symbol = _SYMBOL.search(source)
    name = symbol[0] if symbol else op.name
    types = tuple(tensor.text for tensor in op_facts.results(op))
    fields = name, op.is_fusion, is_backward, op_facts.operations_of(op), op_facts.places_of(op), types, source
    return (*fields, *(tensor.text for tensor in op_facts.operands(op))), Row(*fields)


def bytes_moved(op: Any, inputs: list[Any], outputs: list[Any], symbols: dict[str, Any]) -> int:
    """Each element that is read or written counts once."""
    tensors = inputs + outputs
    bounds = facts.accessed_elements(op, symbols) if op.is_fusion else [None] * len(tensors)
    if op.name in _LOOKUPS and outputs:
        bounds[0] = outputs[0].numel()
    total = 0
    for tensor, bound in zip(tensors, bounds, strict=True):
        if isinstance(tensor, Tensor):
            count = math.prod(
                size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
            )
            total += (count if bound is None else min(count, bound)) * tensor.itemsize
    return total
