"""What a forward trace keeps for its backward."""

from fulmen.core.proxies import TensorProxy
from fulmen.core.trace import TraceCtx

__all__ = ["get_saved_for_backward_tensors"]


def get_saved_for_backward_tensors(trace: TraceCtx) -> tuple[TensorProxy, ...]:
    """Empty for a trace from before autodiff."""
    return tuple(x for part in trace.segments for x in part.output[len(part.output) - part._saved_count :])
