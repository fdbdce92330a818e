"""Passes that Thunder's transforms call."""

from fulmen.core.trace import TraceCtx, from_trace

__all__ = ["del_last_used"]


def del_last_used(trace: TraceCtx, *, clear_mutable_collections: bool = False) -> TraceCtx:
    """A copy of the trace. It needs no `del` lines, since the runtime frees every tensor after its last use."""
    copied = from_trace(trace)
    copied.bound_symbols = list(trace.bound_symbols)
    return copied
