"""How operators that users implement are differentiated."""

import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulmen._errors import TransformError
from fulmen._pytorch.trees import leaves
from fulmen._trace.hooks import blamed_on
from fulmen.core._context import current_trace
from fulmen.core.proxies import Editor, TensorProxy
from fulmen.core.trace import TraceCtx, tracectx


@dataclasses.dataclass
class _Gradients:
    wanted: list[tuple[TensorProxy, TensorProxy]] = dataclasses.field(default_factory=list)
    given: list[tuple[TensorProxy, TensorProxy]] = dataclasses.field(default_factory=list)


_gradients: contextvars.ContextVar[_Gradients] = contextvars.ContextVar("gradients")


def _current(name: str) -> _Gradients:
    current_trace(name)
    if (found := _gradients.get(None)) is None:
        raise RuntimeError(f"{name} can be called only by a grad_transform")
    return found


def get_grad(output: TensorProxy) -> TensorProxy:
    """In a `grad_transform`, the gradient of one of the results that it will return."""
    wanted = _current("get_grad").wanted
    wanted.append((output, TensorProxy(like=output)))
    return wanted[-1][1]


def put_grad(operand: Any, grad: Any) -> None:
    """In a `grad_transform`, add to the gradient of one of its arguments. Numbers and None are passed over."""
    given = _current("put_grad").given
    if isinstance(operand, TensorProxy) and grad is not None:
        given.append((operand, grad))


def put_grads(operands: Sequence[Any], grads: Sequence[Any]) -> None:
    for operand, grad in zip(operands, grads, strict=True):
        put_grad(operand, grad)


def call_with_what_it_takes(callback: Callable[..., Any], args: Sequence[Any], kwargs: Any, given: int) -> Any:
    """Arguments after the first `given` are ATen's defaults, which a callback need not have parameters for."""
    try:
        parameters = inspect.signature(getattr(callback, "_meta", callback)).parameters.values()
    except ValueError:
        return callback(*args[:given], **kwargs)
    named = sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters)
    return callback(*args[: max(given, named)], **kwargs)


def record_call(editor: Editor, args: Any, kwargs: Any, call: Callable[[], Any], origin: Any) -> tuple[TraceCtx, Any]:
    """A trace of `call()`, whose inputs are the distinct tensors among these arguments, and what it returned."""
    trace = TraceCtx._empty(editor)
    trace.args = tuple(dict.fromkeys(leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, TensorProxy)))
    trace._origin = origin
    with tracectx(trace):
        return trace, call()


def results_for(op: Any, returned: Any) -> list[Any]:
    """The leaves that stand for the op's results."""
    flat = leaves(returned)
    return [flat[i] if i < len(flat) else None for i, result in enumerate(op.results) if result is not None]


def run_rule(
    editor: Editor, args: Any, kwargs: Any, rule: Callable[[], Any], op: Any
) -> tuple[TraceCtx, Any, _Gradients]:
    token = _gradients.set(gradients := _Gradients())
    try:
        return *record_call(editor, args, kwargs, rule, op), gradients
    finally:
        _gradients.reset(token)


def forward_part(trace: TraceCtx, gradients: _Gradients) -> TraceCtx:
    """Drops the lines that read a gradient."""
    backward = {id(grad) for _, grad in gradients.wanted}
    lines, trace.bound_symbols = trace.bound_symbols, []
    for line in lines:
        if any(id(proxy) in backward for proxy in line.flat_proxy_args):
            backward.update(map(id, line.flat_proxy_outs))
        else:
            trace.add_bound_symbol(line)
    return trace


def _gradient_trace(trace: TraceCtx, results: list[Any], gradients: _Gradients, cotangents: list[Any]) -> Any:
    """Takes the operands and then the cotangents, and gives the gradient of each operand, or None."""
    body, trace.bound_symbols = trace.bound_symbols, []
    swaps = {}
    with tracectx(trace):
        for output, placeholder in gradients.wanted:
            index = next((i for i, result in enumerate(results) if result is output), None)
            if index is None:
                raise TransformError(f"it asks for the gradient of {output.name}, which it does not return")
            zeros = cotangents[index] is None
            swaps[placeholder] = (
                torch.zeros(output.shape, dtype=output.dtype, device=output.device) if zeros else cotangents[index]
            )
    trace.bound_symbols += [line.from_bsym_swap_proxies(swaps) for line in body]
    sums: dict[TensorProxy, Any] = dict.fromkeys(trace.args)
    with tracectx(trace):
        for operand, given in gradients.given:
            if operand not in sums:
                raise TransformError(f"it gives a gradient to {operand.name}, which is not one of its arguments")
            grad = swaps.get(given, given)
            sums[operand] = grad if sums[operand] is None else sums[operand] + grad
    trace.args += tuple(dict.fromkeys(x for x in cotangents if x is not None))
    return trace._assemble(list(sums.values()))


def differentiate(
    name: str, rule: Any, reference: Any, native: Any, op: Any, args: Any, kwargs: Any, cotangents: Any
) -> tuple[Any, bool] | None:
    """A trace of the rule if there is one, or else of the reference, and which. Both take `(args, kwargs)`."""
    editor = Editor(native)
    args, kwargs, cotangents = editor.to_proxies((args, kwargs, cotangents))
    with blamed_on(f"the gradient rule of {name}"):
        if rule is not None:
            trace, returned, gradients = run_rule(editor, args, kwargs, lambda: rule(args, kwargs), op)
            return _gradient_trace(trace, results_for(op, returned), gradients, cotangents), False
        if reference is None:
            return None
        trace, returned = record_call(editor, args, kwargs, lambda: reference(*args, **kwargs), op)
        return trace._assemble(results_for(op, returned)), True
