"""How much memory a trace needs."""

from typing import Any as _Any

from fulmen._trace.op_facts import facts as _facts
from fulmen._trace.op_facts import segments_of as _segments_of

__all__ = ["get_alloc_memory"]


def get_alloc_memory(trace: _Any) -> tuple[int, dict[str, int]]:
    """The most bytes that the trace's tensors hold at once, and the bytes that each statement allocates or frees.

    Inputs count, and stay alive. A library's own temporaries do not. Symbolic sizes are those of the traced call.
    """
    peak, changes = _facts.estimate_memory(_segments_of(trace))
    return peak, dict(changes)
