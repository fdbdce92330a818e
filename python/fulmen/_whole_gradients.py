"""Derivatives as Lightning Thunder spells them, which are by every floating point tensor that a function is given."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fulmen._func import Function, compile_transformed
from fulmen._pytorch.private import pytree


def _is_differentiable(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.dtype.is_floating_point or leaf.dtype.is_complex)


def _result_and_gradients(func: Function, args: Any, kwargs: Any, cotangents: list[Any] | None) -> tuple[Any, Any]:
    """The gradients have the structure of `(args, kwargs)`, with None for what has none. Cotangents default to ones."""
    leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
    result: list[Any] = []

    def of_primals(primals: dict[int, torch.Tensor]) -> Any:
        args, kwargs = pytree.tree_unflatten([primals.get(at, leaf) for at, leaf in enumerate(leaves)], structure)
        outputs, output_structure = pytree.tree_flatten(func(*args, **kwargs))
        result.extend(([None if isinstance(out, torch.Tensor) else out for out in outputs], output_structure))
        tensors = {at: out for at, out in enumerate(outputs) if isinstance(out, torch.Tensor)}
        return {at: out for at, out in tensors.items() if _is_differentiable(out)}, tensors

    primals = {at: leaf for at, leaf in enumerate(leaves) if _is_differentiable(leaf)}
    outputs, pullback, tensors = torch.func.vjp(of_primals, primals, has_aux=True)  # type: ignore[misc]
    constants, output_structure = result
    if cotangents is not None and len(cotangents) != len(constants):
        raise RuntimeError(f"expected {len(constants)} cotangents, one for each result, and got {len(cotangents)}")
    seeds = {at: torch.ones_like(out) if cotangents is None else cotangents[at] for at, out in outputs.items()}
    (found,) = pullback({at: torch.zeros_like(outputs[at]) if seed is None else seed for at, seed in seeds.items()})
    gradients, of_keywords = pytree.tree_unflatten([found.get(at) for at in range(len(leaves))], structure)
    returned = pytree.tree_unflatten([tensors.get(at, other) for at, other in enumerate(constants)], output_structure)
    return returned, (*gradients, of_keywords) if of_keywords else gradients


def _named_after(original: Function) -> Callable[[Function], Function]:
    return functools.wraps(original, updated=())


def vjp(func: Function) -> Any:
    """Compile a function of `(primals, cotangents, **kwargs)` that gives `(result, gradients)`.

    There is a gradient for each of the primals, and then a dict of them if there are keyword arguments.
    """

    def transform(original: Function) -> Function:
        def pull_back(primals: Any, cotangents: Any, **kwargs: Any) -> tuple[Any, Any]:
            args = primals if isinstance(primals, tuple | list) else (primals,)
            return _result_and_gradients(original, args, kwargs, pytree.tree_leaves(cotangents))

        return pull_back

    return compile_transformed(transform, func)


def value_and_grad(func: Function) -> Any:
    """Compile a function that takes the arguments of `func`, and gives what `vjp` does for cotangents of ones."""

    def transform(original: Function) -> Function:
        return _named_after(original)(lambda *args, **kwargs: _result_and_gradients(original, args, kwargs, None))

    return compile_transformed(transform, func)


def grad(cfn: Function) -> Any:
    """Compile a function that gives a flat list of those gradients. For a module, those of its parameters follow."""

    def transform(original: Function) -> Function:
        def call(args: Any, kwargs: Any, parameters: dict[str, Any]) -> Any:
            if isinstance(original, torch.nn.Module):
                return torch.func.functional_call(original, parameters, args, kwargs)
            return original(*args, **kwargs)

        @_named_after(original)
        def gradients(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            parameters = dict(original.named_parameters()) if isinstance(original, torch.nn.Module) else {}
            with torch.no_grad():
                found = _result_and_gradients(call, (args, kwargs, parameters), {}, None)[1]
            return [gradient for gradient in pytree.tree_leaves(found) if gradient is not None]

        return gradients

    return compile_transformed(transform, cfn)
