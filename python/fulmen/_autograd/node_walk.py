"""Backward through a small autograd graph without the engine, after whose start a forked child cannot use autograd."""

from collections.abc import Sequence
from typing import Any

import torch

from fulmen._pytorch import private


def _conformed(gradient: torch.Tensor, expected: Any) -> torch.Tensor:
    """A formula leaves it to the engine to undo broadcasting and promotion."""
    if tuple(gradient.shape) != tuple(expected.shape):
        gradient = gradient.sum_to_size(expected.shape)
    return gradient if gradient.dtype == expected.dtype else gradient.to(expected.dtype)


def _apply(node: Any, given: dict[int, torch.Tensor], device: torch.device) -> list[tuple[Any, Any]]:
    """Each edge that leaves the node, with its gradient."""
    expected = private.input_metadata(node)
    if not isinstance(node, private.FunctionBase):
        found = node(*map(given.get, range(len(expected))))
        return list(zip(node.next_functions, found if isinstance(found, tuple) else [found], strict=True))
    cotangents = [
        given[i] if i in given else torch.zeros(each.shape, dtype=each.dtype, device=device)
        for i, each in enumerate(expected)
    ]
    found = node.apply(*cotangents)
    # It answers for every argument, and has edges for the tensors alone.
    answers = zip(found if isinstance(found, tuple) else [found], node.needs_input_grad, strict=False)
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return list(zip(edges, (gradient for gradient, is_needed in answers if is_needed), strict=True))


def walk_backward(
    roots: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor], leaves: Sequence[torch.Tensor]
) -> list[torch.Tensor | None]:
    """The gradients of the leaves. Gradient mode says whether they get a history."""
    pending: dict[Any, dict[int, torch.Tensor]] = {}
    reached: dict[int, torch.Tensor] = {}

    def send(node: Any, index: int, gradient: torch.Tensor) -> None:
        gradient = _conformed(gradient, private.input_metadata(node)[index])
        if isinstance(node, private.AccumulateGrad):
            totals, index, gradient = reached, id(node.variable), gradient.to(node.variable.device)
        else:
            totals = pending.setdefault(node, {})
        totals[index] = totals[index] + gradient if index in totals else gradient

    for root, cotangent in zip(roots, cotangents, strict=True):
        send(root.grad_fn, root.output_nr, cotangent)
    while pending:
        latest = max(pending, key=private.node_number)
        for (node, index), gradient in _apply(latest, pending.pop(latest), roots[0].device):
            if node is not None and gradient is not None:
                send(node, index, gradient)
    return [reached.get(id(leaf)) for leaf in leaves]
