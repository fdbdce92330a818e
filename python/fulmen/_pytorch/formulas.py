"""PyTorch's own derivative of one operator."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulmen._pytorch import private
from fulmen._pytorch.modes import private_autograd
from fulmen._pytorch.trees import leaves, map_leaves


def gradients(outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any], create_graph: bool) -> Any:
    """Like `torch.autograd.grad`, which imports sympy. Outputs without a cotangent or a history are left out."""
    pairs = [(out, grad) for out, grad in zip(outputs, cotangents, strict=True) if grad is not None]
    pairs = [(out, grad) for out, grad in pairs if out is not None and out.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    roots, grads = zip(*pairs, strict=True)
    with torch.autograd.set_multithreading_enabled(False):
        return private.run_backward(roots, grads, create_graph, create_graph, tuple(inputs), True, False)


def vjp(
    function: Callable[..., Any],
    wanted: Sequence[int],
    positions: Sequence[int],
    cotangents: Sequence[Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The gradients of the `wanted` tensors among the arguments, for cotangents of the results at `positions`."""
    operands: list[torch.Tensor] = []

    def track(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        operands.append(leaf.detach().requires_grad_(len(operands) in wanted))
        return operands[-1]

    with torch.enable_grad(), private_autograd():
        args, kwargs = map_leaves(track, (args, kwargs))
        results = leaves(function(*args, **kwargs))
    return gradients([results[i] for i in positions], cotangents, [operands[i] for i in wanted], create_graph=False)


def dense_vjp(function: Callable[..., Any], wanted: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    """`vjp`, with a plain tensor for every gradient."""
    operands = [leaf for leaf in leaves((args[2:], kwargs)) if isinstance(leaf, torch.Tensor)]
    found = [
        torch.zeros_like(operands[i]) if grad is None else grad.to_dense().resolve_conj().resolve_neg()
        for i, grad in zip(wanted, vjp(function, wanted, *args, **kwargs), strict=True)
    ]
    return found[0] if len(found) == 1 else found
