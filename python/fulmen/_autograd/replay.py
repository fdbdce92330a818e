"""The nodes that a replay makes besides PyTorch's own. `src/driver/autograd/replay.cpp` says when."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._autograd.autograd_node import plain_apply
from fulmen._autograd.formulas import gradients
from fulmen._pytorch import private
from fulmen._pytorch.trees import leaves

_is_first_derivative = contextvars.ContextVar("is_first_derivative", default=False)


def first_gradients(outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any], with_graph: bool) -> Any:
    """Any other pass through a replay's nodes is for a higher derivative."""
    token = _is_first_derivative.set(True)
    try:
        return gradients(outputs, cotangents, inputs, with_graph)
    finally:
        _is_first_derivative.reset(token)


def drop_again(mask: Tensor, x: Tensor, rate: float, train: bool | None) -> Tensor:
    """What `native_dropout` gave when it drew that mask."""
    scale = 1 if train is False or rate == 1 else 1 / (1 - rate)
    dropped: Tensor = torch.ops.aten.native_dropout_backward(x, mask, scale)
    return dropped


class _Skipped(torch.autograd.Function):
    """An op that does not run again. `formula` takes the operands and results that are `read`, and cotangents."""

    @staticmethod
    def forward(ctx: Any, formula: Any, read: list[int], results: Any, constant: list[int], *operands: Any) -> Any:
        results = [None if result is None else result.detach() for result in results]
        every = (*operands, *results)
        ctx.formula = formula
        ctx.save_for_backward(*[every[i] for i in read])
        ctx.mark_non_differentiable(*[results[i] for i in constant if results[i] is not None])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return None, None, None, None, *ctx.formula(ctx.saved_tensors, cotangents)


skip_op = plain_apply(_Skipped)


class _Detour(torch.autograd.Function):
    """Comes before an op's operands, and hands to the real results what was taken from the op's node."""

    @staticmethod
    def forward(ctx: Any, taken: dict[int, list[Any]], count: int, *edges: Tensor) -> Any:
        ctx.taken, ctx.count = taken, count
        ctx.set_materialize_grads(False)
        return tuple([operand.detach() for operand in edges[count:]])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return None, None, *ctx.taken.pop(private.current_graph_task(), [None] * ctx.count), *cotangents


_apply_detour = plain_apply(_Detour)


def _saves_own_result(node: Any) -> bool:
    names = [name for name in dir(node) if name.startswith("_saved_") or name == "saved_tensors"]
    return any(isinstance(x, Tensor) and x.grad_fn is node for x in leaves([getattr(node, name) for name in names]))


def _reads_own_result(results: list[Tensor], operands: Sequence[Tensor]) -> bool:
    """The node of `pow` saves it even if only the base has a gradient."""
    node = results[0].grad_fn
    slopes = gradients(results, [torch.zeros_like(result) for result in results], operands, True)
    pending, seen = [slope.grad_fn for slope in slopes if slope is not None], {None}
    while pending and node not in seen:
        if (later := pending.pop()) not in seen and private.node_number(later) >= private.node_number(node):
            seen.add(later)
            pending += [edge for edge, _ in later.next_functions]
    return node in seen


def through_real_results(
    apply: Callable[[list[Any]], list[Any]], operands: list[Any], histories: list[Tensor | None]
) -> list[Any]:
    """The results of an op, which has a history for each that the program holds.

    Where eager's formula reads the op's result, as that of `tanh` does, a second derivative arrives at that very
    tensor, with its hooks. So it does here, and not at the replay's copy.
    """
    results = apply(operands)
    held = [i for i, history in enumerate(histories) if history is not None and results[i].grad_fn is not None]
    if not held or not _saves_own_result(results[held[0]].grad_fn):
        return results
    taken: dict[int, list[Any]] = {}
    tracked = [i for i, operand in enumerate(operands) if operand is not None and operand.requires_grad]
    detoured = _apply_detour(taken, len(held), *[histories[i] for i in held], *[operands[i] for i in tracked])
    replaced = dict(zip(tracked, detoured, strict=True))
    again = apply([replaced.get(i, operand) for i, operand in enumerate(operands)])
    if not _reads_own_result([again[i] for i in held], detoured):
        return results
    numbers = [again[i].output_nr for i in held]

    def take(cotangents: tuple[Any, ...]) -> Any:
        if _is_first_derivative.get():
            return None
        taken[private.current_graph_task()] = [cotangents[number] for number in numbers]
        return tuple([None if number in numbers else each for number, each in enumerate(cotangents)])

    again[held[0]].grad_fn.register_prehook(take)
    return again
