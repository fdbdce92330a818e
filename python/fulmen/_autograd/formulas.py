"""PyTorch's own derivative of one operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulmen._autograd.node_walk import walk_backward
from fulmen._pytorch import private
from fulmen._pytorch.modes import private_autograd
from fulmen._pytorch.proxies import Proxy
from fulmen._pytorch.trees import leaves, map_leaves


def gradients(outputs: Sequence[Any], cotangents: Sequence[Any], inputs: Sequence[Any], create_graph: bool) -> Any:
    """Like `torch.autograd.grad`, which imports sympy. Outputs without a cotangent or a history are left out."""
    pairs = [(out, grad) for out, grad in zip(outputs, cotangents, strict=True) if grad is not None]
    pairs = [(out, grad) for out, grad in pairs if out is not None and out.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    roots, grads = zip(*pairs, strict=True)
    # During a backward pass the engine has started anyway, and a node would ask that pass which gradients it wants.
    if isinstance(roots[0], Proxy) and private.current_graph_task() < 0:
        with torch.set_grad_enabled(create_graph):
            return walk_backward(roots, grads, inputs)
    with torch.autograd.set_multithreading_enabled(False):
        return private.run_backward(roots, grads, create_graph, create_graph, tuple(inputs), True, False)


def vjp(
    function: Callable[..., Any],
    wanted: Sequence[int],
    positions: Sequence[int],
    cotangents: Sequence[Any],
    /,
    *args: Any,
    _create_graph: bool = False,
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
    return gradients([results[i] for i in positions], cotangents, [operands[i] for i in wanted], _create_graph)


# PyTorch then chooses formulas that have derivatives of their own.
vjp_with_graph = functools.partial(vjp, _create_graph=True)


def dense_vjp(function: Callable[..., Any], wanted: Sequence[int], /, *args: Any, **kwargs: Any) -> Any:
    """`vjp`, with a plain tensor for every gradient."""
    operands = [leaf for leaf in leaves((args[2:], kwargs)) if isinstance(leaf, torch.Tensor)]
    found = [
        torch.zeros_like(operands[i]) if grad is None else grad.to_dense().resolve_conj().resolve_neg()
        for i, grad in zip(wanted, vjp(function, wanted, *args, **kwargs), strict=True)
    ]
    return found[0] if len(found) == 1 else found


def _as_function_of(
    wanted: Sequence[int], positions: Sequence[int], function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[Callable[..., list[torch.Tensor]], list[torch.Tensor]]:
    """A function from the `wanted` tensors among the arguments to the results at `positions`, and those tensors."""
    operands = [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]

    def of_wanted(*primals: torch.Tensor) -> list[torch.Tensor]:
        replaced = dict(zip(wanted, primals, strict=True))
        tensors = (replaced.get(i, operand) for i, operand in enumerate(operands))
        new = map_leaves(lambda leaf: next(tensors) if isinstance(leaf, torch.Tensor) else leaf, (args, kwargs))
        results = leaves(function(*new[0], **new[1]))
        return [results[at] for at in positions]

    return of_wanted, [operands[i] for i in wanted]


def _own_copies(tensors: Sequence[torch.Tensor]) -> Any:
    found = [x.to_dense().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format) for x in tensors]
    return found[0] if len(found) == 1 else found


def composable_vjp(
    function: Callable[..., Any],
    wanted: Sequence[int],
    positions: Sequence[int],
    cotangents: Sequence[Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`dense_vjp`, for use under autograd and `torch.vmap`."""
    given = {at: grad for at, grad in zip(positions, cotangents, strict=True) if grad is not None}
    of_wanted, primals = _as_function_of(wanted, list(given), function, args, kwargs)
    pullback = torch.func.vjp(of_wanted, *primals)[1]
    with torch.autograd.set_multithreading_enabled(False):  # A GPU's autograd thread would not be tracing.
        return _own_copies(pullback(list(given.values()), create_graph=True))


def jvp(
    function: Callable[..., Any], positions: Sequence[int], tangents: Sequence[Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The tangents of the results at `positions`, from one or None for each tensor among the arguments."""
    given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    of_wanted, primals = _as_function_of(list(given), positions, function, args, kwargs)
    # Forward mode refuses a primal that repeats its elements.
    dense = tuple(primal.contiguous() for primal in primals)
    return _own_copies(torch.func.jvp(of_wanted, dense, tuple(given.values()))[1])


def clamp_has_gradient_at_bounds() -> bool:
    """Versions of torch differ. The node is called directly, since autograd's engine would look for GPUs."""
    with private.DisableTorchDispatch(), torch.inference_mode(False), torch.enable_grad(), private_autograd():
        one = torch.ones((), dtype=torch.float32, device="cpu", requires_grad=True)
        node: Any = one.clamp_min(1).grad_fn
        return bool(node(one.detach()))
