"""Questions about traces."""

from collections.abc import Sequence
from typing import Any

from fulmen.core.proxies import TensorProxy, variableify
from fulmen.core.symbol import BoundSymbol
from fulmen.core.trace import TraceCtx

__all__ = ["consumers", "producers", "producers_and_consumers", "same_shape"]


def _lines(trace: TraceCtx | Sequence[BoundSymbol]) -> Sequence[BoundSymbol]:
    return trace.bound_symbols if isinstance(trace, TraceCtx) else trace


class _ByProxy(dict[TensorProxy, Any]):
    """Also finds a tensor by the proxy that another trace has for it, as forward's for a saved one."""

    def __missing__(self, proxy: TensorProxy) -> Any:
        for own, found in self.items():
            if variableify(own) == variableify(proxy):
                return found
        raise KeyError(proxy)


def producers(trace: TraceCtx | Sequence[BoundSymbol]) -> dict[TensorProxy, BoundSymbol]:
    """The line that computes each proxy. Inputs have none."""
    return _ByProxy({proxy: line for line in _lines(trace) for proxy in line.flat_proxy_outs})


def consumers(trace: TraceCtx | Sequence[BoundSymbol]) -> dict[TensorProxy, list[BoundSymbol]]:
    """The lines that read each proxy."""
    found: dict[TensorProxy, list[BoundSymbol]] = _ByProxy()
    for line in _lines(trace):
        for proxy in dict.fromkeys(line.flat_proxy_args):
            found.setdefault(proxy, []).append(line)
    return found


def producers_and_consumers(trace: TraceCtx | Sequence[BoundSymbol]) -> tuple[Any, Any]:
    return producers(trace), consumers(trace)


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return tuple(a) == tuple(b)
