"""The trace of a model on example inputs, from which a plan is made. The model may be on the meta device."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from fulmen import _C
from fulmen._function import CompiledFunction
from fulmen._jit import jit
from fulmen._pytorch.trees import map_leaves
from fulmen._tools.copies import copy_tensors
from fulmen.core.transform_common import Transform
from fulmen.distributed._layout import Layout

_EXAMPLE_SIZES = (2, 16)


class Segment(NamedTuple):
    lines: list[Any]
    weights: dict[Any, str]  # The name of each input that is a parameter.


class Matmul(NamedTuple):
    a: Any
    b: Any
    bias: Any
    is_transposed: bool  # Whether b is [N, K].


def matmul_of(line: Any) -> Matmul | None:
    found = line._op and _C._inspection.matmul(line._op)
    return found and Matmul(*line._editor.to_proxies(found))


class _Observer(Transform):
    def __init__(self, names: dict[int, str]) -> None:
        self.names = names
        self.segments: list[Segment] = []

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        inputs = zip(computation_trace.args, kwargs["example_inputs"], strict=True)
        weights = {x: self.names[id(real)] for x, real in inputs if id(real) in self.names}
        self.segments.append(Segment(list(computation_trace.bound_symbols), weights))
        return prologue_trace, computation_trace, epilogue_trace


def _guess_inputs(model: torch.nn.Module, device: torch.device) -> Any:
    if isinstance(declared := getattr(model, "dummy_inputs", None), dict):  # As transformers' models do.
        return declared
    first = next((module for module in model.modules() if module._parameters.get("weight") is not None), None)
    if isinstance(first, torch.nn.Embedding):
        return torch.zeros(_EXAMPLE_SIZES, dtype=torch.int64, device=device)
    if isinstance(first, torch.nn.Linear):
        return torch.zeros(*_EXAMPLE_SIZES, first.in_features, dtype=first.weight.dtype, device=device)
    raise ValueError("a plan comes from a trace of the model, so pass example_inputs")


@contextlib.contextmanager
def _off_the_meta_device(layout: Layout) -> Iterator[dict[int, str]]:
    """All parameters that have no memory share one block, which is never written. Gives the names of the leaves."""
    leaves = list(layout.leaves())
    sizes = [p.numel() * p.element_size() for _, p, leaf in leaves if leaf.is_meta]
    block = torch.empty(-(-max(sizes, default=0) // 16) * 16, dtype=torch.uint8, device="cpu")
    stand_ins: dict[int, torch.Tensor] = {}
    with contextlib.ExitStack() as stack:
        for module in layout.model.modules():
            tables: tuple[Any, Any] = module._parameters, module._buffers
            for table in tables:
                for key, x in list(dict.items(table)):
                    if x is None or not x.is_meta or layout.weight_at(module, key) is not None:
                        continue
                    if table is module._buffers:
                        stand_ins.setdefault(id(x), torch.zeros_like(x, device="cpu"))
                    else:
                        stand_ins.setdefault(id(x), block.view(x.dtype)[: x.numel()].view(x.shape))
                    stack.callback(table.__setitem__, key, x)
                    table[key] = stand_ins[id(x)]
        yield {id(stand_ins.get(id(leaf), leaf)): name for name, _, leaf in leaves}


def rehearse(layout: Layout, example_inputs: Any) -> list[Segment]:
    """`example_inputs` is a tensor, a tuple of arguments, a dict of keyword arguments, or None for a guess."""
    model = layout.model
    device = next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))
    given = _guess_inputs(model, device) if example_inputs is None else example_inputs

    def placed(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return torch.ones_like(leaf, device=device) if leaf.is_meta else leaf.to(device)

    given = copy_tensors(map_leaves(placed, dict(given) if isinstance(given, Mapping) else given))
    args, kwargs = ((), given) if isinstance(given, dict) else (given if isinstance(given, tuple) else (given,), {})
    with _off_the_meta_device(layout) as names, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        observer = _Observer(names)
        options = jit(lambda: None, executors=["torch"], transforms=[observer])._options
        failure = CompiledFunction(model, options._replace(only_rehearses=True))(*args, **kwargs)
    if failure is not None:
        advice = "; pass example_inputs" if example_inputs is None else ""
        raise ValueError(f"a plan comes from a trace of the model, which failed: {failure[1]}{advice}")
    return observer.segments
