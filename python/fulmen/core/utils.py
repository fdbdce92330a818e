"""Questions about traces."""

from collections.abc import Sequence
from typing import Any

from fulmen.core.proxies import TensorProxy
from fulmen.core.symbol import BoundSymbol
from fulmen.core.trace import TraceCtx

__all__ = ["consumers", "producers", "producers_and_consumers", "same_shape"]


def _lines(trace: TraceCtx | Sequence[BoundSymbol]) -> Sequence[BoundSymbol]:
    return trace.bound_symbols if isinstance(trace, TraceCtx) else trace


def producers(trace: TraceCtx | Sequence[BoundSymbol]) -> dict[TensorProxy, BoundSymbol]:
    """The line that computes each proxy. Inputs have none."""
    return {proxy: line for line in _lines(trace) for proxy in line.flat_proxy_outs}


def consumers(trace: TraceCtx | Sequence[BoundSymbol]) -> dict[TensorProxy, list[BoundSymbol]]:
    """The lines that read each proxy."""
    found: dict[TensorProxy, list[BoundSymbol]] = {}
    for line in _lines(trace):
        for proxy in dict.fromkeys(line.flat_proxy_args):
            found.setdefault(proxy, []).append(line)
    return found


def producers_and_consumers(trace: TraceCtx | Sequence[BoundSymbol]) -> tuple[Any, Any]:
    return producers(trace), consumers(trace)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return tuple(a) == tuple(b)
