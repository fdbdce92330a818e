"""Tools for looking into programs and traces."""

from fulmen._trace.traces import Fusion as _Fusion
from fulmen._trace.traces import Trace as _Trace
from fulmen.examine import memory_calculation
from fulmen.examine._dot import make_trace_dot
from fulmen.examine._fusion_script import get_nvfuser_repro
from fulmen.examine._support import examine

__all__ = ["examine", "get_fusion_symbols", "get_fusions", "get_nvfuser_repro", "make_trace_dot", "memory_calculation"]


def get_fusion_symbols(trace: _Trace) -> list[_Fusion]:
    """The ops of a trace that are generated kernels."""
    if not isinstance(trace, _Trace):
        raise TypeError(f"expected one trace, such as last_traces(fn)[-1], not {type(trace).__name__}")
    return [symbol for symbol in trace.bound_symbols if isinstance(symbol, _Fusion)]


def get_fusions(trace: _Trace) -> list[tuple[str, _Fusion]]:
    """The generated kernels of a trace, with their names. Each has `source` and `subsymbols`."""
    return [(fusion.sym.name, fusion) for fusion in get_fusion_symbols(trace)]
