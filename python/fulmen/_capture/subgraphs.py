"""Running the branches and loop bodies that `control_flow` has traced. Each is compiled once, on its first run.

A subgraph comes as its code and its *closure*: the tensors and the symbolic numbers that it reads from around it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen import _C
from fulmen._autograd.autograd_node import plain_apply
from fulmen._capture.function_transforms import Tensors, call_closed
from fulmen._ops.users_code import TraceableCallable
from fulmen._pytorch.proxies import active_recording
from fulmen._pytorch.trees import leaves

# A scan's steps are compiled several at a time, which saves calls and autograd nodes, and fuses across steps.
_MOST_STEPS = 8
_MOST_OPS = 128


class _Compiled(_C.CompiledFunction):
    """With the options of the function that the code is a part of."""

    def __init__(self, function: Callable[..., Any], code: Any) -> None:
        super().__init__(code)
        self.__wrapped__ = function


def _compiled(function: Callable[..., Tensors], code: Any, *constants: int) -> Callable[..., Tensors]:
    """It guards on a copy of the code, so that the two form no cycle."""
    if code.compiled is None:
        code.compiled = code.copy(), {}
    same_code, known = code.compiled
    if (key := (function, *constants)) not in known:
        known[key] = functools.partial(_Compiled(function, code), same_code, *constants)
    found: Callable[..., Tensors] = known[key]
    return found


def _call(code: Any, closure: Any, operands: Sequence[Tensor] = ()) -> Tensors:
    captured, numbers = closure
    return call_closed(code, [*captured, *operands], tuple(numbers))


def _cond(codes: Sequence[Any], closures: Sequence[Any], predicate: Tensor, operands: Tensors) -> Tensors:
    """The branches have the operands in their closures, if they read them."""
    taken = 0 if predicate else 1
    return _compiled(_call, codes[taken])(closures[taken])


def _step_and_test(body: Any, test: Any, closures: Sequence[Any], carry: Tensors) -> Tensors:
    carry = _call(body, closures[1], carry)
    return [*carry, *_call(test, closures[0], carry)]


def _while_loop(codes: Sequence[Any], closures: Sequence[Any], carry: Tensors) -> Tensors:
    test, body = codes
    (goes_on,) = _compiled(_call, test)(closures[0], carry)
    if not goes_on:
        return [x.clone() for x in carry]
    advance = _compiled(_step_and_test, body)
    while goes_on:
        *carry, goes_on = advance(test, closures, carry)
    return carry


def _steps(code: Any, count: int, closure: Any, carry: Tensors, xs: Sequence[Tensor]) -> Tensors:
    rows = []
    for step in range(count):
        results = _call(code, closure, [*carry, *[x[step] for x in xs]])
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    return [*carry, *[torch.stack(column) for column in zip(*rows, strict=True)]]


def _scan(codes: Sequence[Any], closures: Sequence[Any], carry: Tensors, xs: Tensors) -> Tensors:
    (code,), (closure,) = codes, closures
    together = max(1, min(_MOST_STEPS, _MOST_OPS // max(1, code.op_count)))
    whole, rest = divmod(xs[0].shape[0], together)
    counts = [together] * whole + [1] * rest
    blocks = []
    for count, *block in zip(counts, *(x.split_with_sizes(counts) for x in xs), strict=True):
        results = _compiled(_steps, code, count)(closure, carry, block)
        carry = results[: len(carry)]
        blocks.append(results[len(carry) :])
    return [*carry, *(torch.cat(column) for column in zip(*blocks, strict=True))]


_RUNNERS: dict[str, Callable[..., Tensors]] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan}


class _ConnectAll(torch.autograd.Function):
    """In eager every result has an edge to every input, so an input of a branch that was not taken gets zeros."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Any:
        ctx.kinds = [(x.shape, x.dtype, x.device) for x in tensors[count:]]
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return None, *cotangents, *(torch.zeros(size, dtype=dtype, device=device) for size, dtype, device in ctx.kinds)


_connect_all = plain_apply(_ConnectAll)


def run(name: str, codes: Sequence[Any], *operands: Any) -> Tensors:
    """A real call, between two segments."""
    results = _RUNNERS[name](codes, *operands)
    inputs = {id(x): x for x in leaves(operands) if isinstance(x, Tensor) and x.requires_grad}
    if not inputs or not results or not torch.is_grad_enabled():
        return results
    return list(_connect_all(len(results), *results, *inputs.values()))


def run_drawing(name: str, codes: Sequence[Any], *operands: Any) -> Tensors:
    """For subgraphs that draw random numbers."""
    return run(name, codes, *operands)


class Nested(TraceableCallable):
    """Control flow inside a subgraph, which cannot be cut. There it is one op, which backward runs again."""

    _has_effects = False

    def __init__(self, name: str, codes: Sequence[Any], is_random: bool) -> None:
        self.name, self._codes, self._is_random = name, codes, is_random

    def __call__(self, kinds: Sequence[Any], *operands: Any) -> Any:
        """`kinds` has the shape, dtype and device of each result."""
        if mode := active_recording():
            return mode.record_users_operator(self, (kinds, *operands), {})
        return [result.contiguous() for result in _RUNNERS[self.name](self._codes, *operands)]

    _apply = __call__

    def _infer(self, editor: Any, args: Any, kwargs: Any) -> Any:
        return [editor.new_value(tuple(shape), None, dtype, device, False) for shape, dtype, device in args[0]]

    def _differentiate(self, *call: Any) -> None:
        return None
