"""Tools for writing transforms and gradient rules."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

from fulmen import extend
from fulmen._errors import TransformError
from fulmen._jit import with_transforms
from fulmen._pytorch.trees import leaves
from fulmen._trace.gradient_rules import get_grad, put_grad, put_grads
from fulmen._whole_gradients import grad, value_and_grad, vjp
from fulmen.core._dag import TOPOSORT_ORDER, Node, bsym_list_to_dag, toposort_bsym_dag
from fulmen.core.symbol import BoundSymbol, Symbol
from fulmen.core.trace import TraceCtx, from_trace, tracectx
from fulmen.core.transform_common import Transform

__all__ = [
    "TOPOSORT_ORDER",
    "VISIT_TYPE",
    "Node",
    "add_transform",
    "bsym_list_to_dag",
    "get_grad",
    "grad",
    "insert_inplace",
    "put_grad",
    "put_grads",
    "register_grad",
    "replace_inplace",
    "toposort_bsym_dag",
    "value_and_grad",
    "visitor_transform",
    "vjp",
]


class VISIT_TYPE(enum.Enum):
    """What becomes of the lines that a visit has recorded."""

    INSERT_AFTER = enum.auto()
    INSERT_BEFORE = enum.auto()
    REPLACE = enum.auto()
    NO_OP = enum.auto()


_SAME = Symbol("same", lambda *values: values, module="")


def _recorded(trace: TraceCtx, at: BoundSymbol | None, build: Callable[[], Any]) -> tuple[list[BoundSymbol], Any]:
    trace.push_scope([])
    outer, trace._origin = trace._origin, at._op if at else None
    try:
        with tracectx(trace):
            result = build()
    finally:
        trace._origin = outer
        lines = trace.pop_scope()
    return lines, result


def _in_place_of(bsym: BoundSymbol, lines: list[BoundSymbol], results: Any) -> list[BoundSymbol]:
    """Later lines find `results`, or else those of the last new line, under the names of the old ones."""
    wanted = bsym.flat_outs
    if results is None:
        named = {id(proxy) for line in lines for proxy in line.flat_outs}
        if not lines or len(lines[-1].flat_outs) != len(wanted) or any(id(proxy) in named for proxy in wanted):
            return lines
        results = lines[-1].output
    if results is None:
        return lines
    if len(leaves(results)) != len(wanted):
        raise TransformError(f"{len(leaves(results))} results cannot take the place of those of {bsym}")
    return [*lines, _SAME.bind(*leaves(results), output=wanted)]


def visitor_transform(
    trace_from: TraceCtx, visit: Callable[[BoundSymbol], Any], *, provenance: str | None = None
) -> TraceCtx:
    """A new trace, made by calling `visit` on each line while recording.

    It returns a `VISIT_TYPE`, or the proxies that replace the line's results, or None to keep the line.
    """
    trace = from_trace(trace_from)
    for bsym in trace_from.bound_symbols:
        lines, answer = _recorded(trace, bsym, lambda bsym=bsym: visit(bsym))  # type: ignore[misc]
        if answer is None or answer is VISIT_TYPE.NO_OP:
            lines = [bsym]
        elif answer is VISIT_TYPE.INSERT_AFTER:
            lines.insert(0, bsym)
        elif answer is VISIT_TYPE.INSERT_BEFORE:
            lines.append(bsym)
        else:
            lines = _in_place_of(bsym, lines, None if answer is VISIT_TYPE.REPLACE else answer)
        trace.bound_symbols.extend(lines)
    if provenance is not None:
        trace.set_provenance(provenance)
    return trace


def _neighbour(lines: Sequence[BoundSymbol], index: int) -> BoundSymbol | None:
    return lines[index] if -len(lines) <= index < len(lines) else None


def insert_inplace(trc: TraceCtx, idx: int, fn: Callable[[], Any]) -> None:
    """Insert what `fn()` records before line `idx`."""
    trc.bound_symbols[idx:idx] = _recorded(trc, _neighbour(trc.bound_symbols, idx), fn)[0]


def replace_inplace(trc: TraceCtx, idx: int, fn: Callable[[BoundSymbol], Any]) -> None:
    """Replace line `idx` by what `fn(line)` records."""
    old = trc.bound_symbols[idx]
    lines, results = _recorded(trc, old, lambda: fn(old))
    trc.bound_symbols[idx : idx + 1 or None] = _in_place_of(old, lines, results)


def register_grad(sym: Symbol, fn: Callable[..., Any]) -> None:
    """Give a symbol a `grad_transform`, for whatever is compiled from now on."""
    executor = extend.get_executor("gradient_rules") or extend.OperatorExecutor("gradient_rules")
    executor.register_implementation(sym, grad_transform=fn)  # type: ignore[attr-defined]
    if executor not in extend.get_always_executors():
        extend.add_always_executor(executor)


def add_transform(cfn: Any, *, transform: Transform | Sequence[Transform]) -> Any:
    """The same function or module, compiled with further transforms."""
    return with_transforms(cfn, transform if isinstance(transform, Sequence) else [transform])
