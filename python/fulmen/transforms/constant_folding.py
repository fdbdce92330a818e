"""Computing once what depends on no input."""

import math
from typing import Any

import torch

from fulmen._pytorch.trees import leaves
from fulmen.core import prims
from fulmen.core.proxies import TensorProxy
from fulmen.core.symbol import BoundSymbol
from fulmen.core.trace import from_trace
from fulmen.core.transform_common import Transform

_MOST_ELEMENTS = 1 << 22
_FILLS = ("full", "zeros", "ones", "scalar_tensor")  # Cheaper to compute in a kernel than to read.


def _is_foldable(line: BoundSymbol, known: dict[TensorProxy, torch.Tensor]) -> bool:
    if line.has_effects or line.sym is prims.python_return or not all(x in known for x in line.flat_proxy_args):
        return False
    numbers = [*line.flat_args, *(size for result in line.flat_proxy_outs for size in result.shape)]
    if any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers):
        return False
    return all(math.prod(result.shape) <= _MOST_ELEMENTS for result in line.flat_proxy_outs)


class ConstantFolding(Transform):
    """Runs the ops that depend on no input while compiling, and keeps their results, of up to four million elements."""

    changes_results = False

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        known: dict[TensorProxy, torch.Tensor] = dict(kwargs["constants"])
        stored: dict[TensorProxy, torch.Tensor] = {}
        folded = from_trace(computation_trace)
        for line in computation_trace.bound_symbols:
            is_foldable = _is_foldable(line, known)
            if is_foldable:
                real = line.from_bsym_swap_proxies(known)
                results = zip(line.flat_outs, leaves(line.sym(*real.args, **real.kwargs)), strict=False)
                known |= (found := {proxy: tensor for proxy, tensor in results if proxy is not None})
            if is_foldable and line.sym.name not in _FILLS:
                stored |= found
            else:
                folded.add_bound_symbol(line.from_bsym_swap_proxies(stored))
        return prologue_trace, folded, epilogue_trace
