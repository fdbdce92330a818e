"""A report on how Fulmen would run a call."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fulmen._errors import CaptureError
from fulmen._function import CompiledFunction
from fulmen._jit import jit
from fulmen._module import ThunderModule
from fulmen._pytorch.snapshots import snapshot_tensors
from fulmen._tools.copies import copy_tensors
from fulmen._trace import op_facts
from fulmen._trace.op_facts import Place, facts

_FUSED = "Known, and fused into generated kernels"
_LIBRARY = "Known, and run by a library"
_OPAQUE = "Opaque, so run and differentiated by PyTorch"
_BETWEEN = "Run on real tensors, between two segments"

Uses = dict[str, dict[str, list[Place]]]


def _original(fn: Any) -> tuple[Callable[..., Any], Any]:
    """What is to be compiled, and with which options."""
    compiled = fn._compiled if isinstance(fn, ThunderModule) else fn
    if isinstance(compiled, CompiledFunction):
        return compiled.__wrapped__, compiled._options
    return fn, jit(lambda: None)._options


@contextlib.contextmanager
def _tensors_kept(fn: Any) -> Iterator[None]:
    """A rehearsal undoes all else, but not what autograd has recorded."""
    module = getattr(fn, "__self__", fn)
    is_module = isinstance(module, torch.nn.Module)
    tensors = [*module.buffers(), *module.parameters()] if is_module else []
    leaves = [(x, x.requires_grad) for x in tensors if not torch.nn.parameter.is_lazy(x) and x.is_leaf]
    buffers = [x for x, _ in leaves if type(x) is torch.Tensor and x.layout == torch.strided and not x.is_meta]
    restore = snapshot_tensors(buffers)
    try:
        yield
    finally:
        for tensor, required_grad in leaves:
            if not tensor.is_leaf or tensor.requires_grad != required_grad:
                tensor.detach_().requires_grad_(required_grad)
        if restore:
            restore()


def _note_ops(segment: Any, uses: Uses) -> None:
    for op in segment.ops:
        inner = list(op_facts.leaves([op]))
        opaque = [leaf for leaf in inner if facts.is_opaque(leaf)]
        is_library = any(facts.is_library(leaf) and op_facts.results(leaf) for leaf in inner)
        kind = _OPAQUE if opaque else _LIBRARY if is_library else _FUSED
        uses[kind][op_facts.operation_of(op)].append(op_facts.place_of(op))


def _listing(uses: Uses, shows_all_places: bool) -> Iterator[str]:
    for kind, by_name in uses.items():
        if not by_name:
            continue
        yield f"{kind}:"
        if kind in (_FUSED, _LIBRARY) and not shows_all_places:
            yield "  " + ", ".join(f"{name} ({len(places)})" for name, places in sorted(by_name.items()))
            continue
        for name, places in sorted(by_name.items()):
            yield f"  {name} ({len(places)})"
            for place in list(dict.fromkeys(places))[: None if shows_all_places else 1]:
                yield f"    at {place}: {place.source}".removesuffix(": ")


def _report(fn: Any, args: Any, kwargs: Any, shows_all_places: bool) -> Iterator[str]:
    fn, options = _original(fn)
    compiled = CompiledFunction(fn, options._replace(fullgraph=True, only_rehearses=True))
    args, kwargs = copy_tensors((args, kwargs))
    with _tensors_kept(fn), warnings.catch_warnings(action="ignore"):
        failure = compiled(*args, **kwargs)
    uses: Uses = {kind: collections.defaultdict(list) for kind in (_FUSED, _LIBRARY, _OPAQUE, _BETWEEN)}
    stages = compiled._last_stages
    for stage in stages:
        _note_ops(stage.compiled_trace.forward_traces()[0], uses)
        if stage.eager_call:
            uses[_BETWEEN][stage.eager_call].append(Place(*stage.eager_call_line))
    if failure is None:
        kernels = sum(op.is_fusion for stage in stages for op in stage.compiled_trace.forward_traces()[-1].ops)
        yield f"Fulmen compiles this call. Segments: {len(stages)}. Generated kernels in forward: {kernels}."
    else:
        unfinished, cause, *line = failure
        _note_ops(unfinished, uses)
        if isinstance(cause, str):
            yield f"This call falls back to eager: {cause}"
        else:
            yield f"This call raises {type(cause).__name__}: {cause}"
        if (place := Place(*line)).filename:
            yield f"  at {place}: {place.source}".removesuffix(": ")
        if any(uses.values()):
            yield "What follows covers the call up to there."
    yield from _listing(uses, shows_all_places)


def examine(fn: Callable[..., Any], /, *args: Any, show_call_stack: bool = False, **kwargs: Any) -> None:
    """Print which operations of a call Fulmen knows, which are opaque, and whether the call would fall back.

    The call is compiled and then undone, so the model, the arguments and random state stay as they were. Errors are
    printed, not raised. `show_call_stack` lists every line that uses each operation.
    """
    try:
        if callable(fn):
            report = "\n".join(_report(fn, args, kwargs, show_call_stack))
        else:
            report = f"Fulmen compiles a function or a torch.nn.Module, not {type(fn).__name__}."
    except CaptureError as error:
        report = f"This call falls back to eager: {str(error).partition(': ')[2]}"
    except Exception as error:
        report = f"Compiling this call raises {type(error).__name__}: {error}"
    print(report)
