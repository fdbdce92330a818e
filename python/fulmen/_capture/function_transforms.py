"""`torch.func` inside compiled code.

The interpreter runs these in place of the four functions that all of its transforms come down to. They check what
PyTorch checks and raise the same types. If an error leaves compiled code, PyTorch runs the call again and words it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private
from fulmen._pytorch.private import pytree

Tensors = list[Tensor]

# Requests to the tracer, never run. Each `leave` takes the depth that its `enter` gave, and gives `results` back,
# with None for one that stays the object that it is.


def is_transforming() -> bool:
    """What runs for real is in no traced transform."""
    return False


def enter_derivative(primals: Tensors, is_reverse: bool) -> tuple[int, Tensors]:
    """Gives what the function is to see in place of the primals."""
    raise NotImplementedError


def leave_grad(depth: int, results: Tensors, writable: Tensors) -> tuple[Tensors, Tensors]:
    """Also gives the gradients of the first result."""
    raise NotImplementedError


def leave_vjp(depth: int, results: Tensors, count: int, writable: Tensors) -> tuple[Tensors, Any, Tensors, Any]:
    """Also gives the code of the pullback of the first `count` results, and the tensors and numbers that it needs."""
    raise NotImplementedError


def leave_jvp(depth: int, results: Tensors, count: int, tangents: Tensors) -> tuple[Tensors, list[Tensor | None]]:
    """Also gives the tangents of the first `count` results."""
    raise NotImplementedError


def enter_vmap(tensors: Tensors, dims: list[int]) -> tuple[int, Tensors]:
    """Gives one example of each."""
    raise NotImplementedError


def leave_vmap(depth: int, results: Tensors, dims: list[int | None], randomness: str) -> Tensors:
    raise NotImplementedError


def call_closed(code: Any, operands: Tensors, numbers: tuple[Any, ...]) -> Tensors:
    """The one request that also runs eagerly."""
    return list(code.run(operands, numbers))


REQUESTS = is_transforming, enter_derivative, leave_grad, leave_vjp, leave_jvp, enter_vmap, leave_vmap, call_closed


def _require(condition: bool, complaint: str, kind: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise kind(complaint)


def _is_continuous(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def _flat_tensors(tree: Any, subject: str, kind: type[Exception] = RuntimeError) -> tuple[Tensors, Any]:
    flat, structure = pytree.tree_flatten(tree)
    _require(all(isinstance(leaf, Tensor) for leaf in flat), f"the {subject} must all be tensors", kind)
    return flat, structure


def _tensors_among(*trees: Any) -> Tensors:
    return [leaf for leaf in pytree.tree_leaves(trees) if isinstance(leaf, Tensor)]


def _keeping_identity(results: Tensors, found: Sequence[Any], originals: list[tuple[Tensor, Tensor]]) -> Tensors:
    """What `leave` found for the results, as PyTorch's unwrapping gives them: each object inside is one outside."""
    known, kept = list(originals), []
    for result, outside in zip(results, found, strict=True):
        known.append((result, result if outside is None else outside))
        kept.append(next(outer for inner, outer in known if inner is result))
    return kept


class _Derivative:
    """One call of a function that is being differentiated by the arguments at `argnums`, or by all of them."""

    def __init__(self, args: tuple[Any, ...], argnums: Any, is_reverse: bool) -> None:
        self.args = args
        self.argnums = tuple(range(len(args))) if argnums is None else argnums
        self.is_reverse = is_reverse
        chosen = args if argnums is None else private.transforms_module._slice_argnums(args, argnums, False)
        self.primals, self.primal_structure = _flat_tensors(chosen, "primals", ValueError)
        _require(
            all(map(_is_continuous, self.primals)),
            "the primals must have floating point or complex dtypes",
            RuntimeError if is_reverse else ValueError,
        )

    def run(self, func: Callable[..., Any], kwargs: dict[str, Any], has_aux: bool) -> None:
        self.depth, seen = enter_derivative(self.primals, self.is_reverse)
        self.originals = list(zip(seen, self.primals, strict=True)) if self.is_reverse else []
        chosen = pytree.tree_unflatten(seen, self.primal_structure)
        args = list(self.args)
        for at, arg in [(self.argnums, chosen)] if isinstance(self.argnums, int) else zip(self.argnums, chosen):  # noqa: B905
            args[at] = arg
        with torch.set_grad_enabled(self.is_reverse or torch.is_grad_enabled()):
            returned = func(*args, **kwargs)
        _require(not has_aux or (isinstance(returned, tuple) and len(returned) == 2), "expected (output, aux)")
        self.outputs, self.output_structure = _flat_tensors(returned[0] if has_aux else returned, "outputs")
        _require(bool(self.outputs), "the function must return a tensor")
        aux, self.aux_structure = _flat_tensors(returned[1] if has_aux else (), "auxiliary outputs")
        self.results = self.outputs + aux

    def output_and_aux(self, found: Tensors) -> tuple[Any, Any]:
        results = _keeping_identity(self.results, found, self.originals)
        count = len(self.outputs)
        outputs = results[:count] if self.is_reverse else [x.view_as(x) for x in results[:count]]  # Each is unpacked.
        output = pytree.tree_unflatten(outputs, self.output_structure)
        return output, pytree.tree_unflatten(results[count:], self.aux_structure)


def _grad_and_value(func: Callable[..., Any], argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    _require(argnums is not None, "argnums must be an int or a tuple of them")
    call = _Derivative(args, argnums, is_reverse=True)
    call.run(func, kwargs, has_aux)
    output = call.outputs[0]
    _require(call.output_structure.is_leaf() and output.dim() == 0, "the function must return a scalar tensor")
    _require(not output.dtype.is_complex, "the function must return a real number")
    results, gradients = leave_grad(call.depth, call.results, _tensors_among(args, kwargs))
    output, aux = call.output_and_aux(results)
    return pytree.tree_unflatten(gradients, call.primal_structure), (output, aux) if has_aux else output


jit: Any = None  # Given by `fulmen._func`, which is built on this module.


def call_closed_compiled(code: Any, operands: Tensors, numbers: tuple[Any, ...]) -> Tensors:
    """From outside compiled code. The compiled function guards on a copy of the code, so that the two form no cycle."""
    if code.compiled is None:
        code.compiled = code.copy(), jit(call_closed)
    same_code, compiled = code.compiled
    return list(compiled(same_code, operands, numbers))


class Pullback:
    """The function that `vjp` returns. It can be called later, inside compiled code or outside."""

    def __init__(self, call: _Derivative, code: Any, saved: Tensors, numbers: tuple[Any, ...]) -> None:
        self._code, self._saved, self._numbers = code, saved, numbers
        self._primal_structure, self._output_structure = call.primal_structure, call.output_structure
        self._output_types = [(tuple(output.shape), output.dtype) for output in call.outputs]

    def __call__(self, cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        flat, structure = _flat_tensors(cotangents, "cotangents", TypeError)
        _require(structure == self._output_structure, "the cotangents must have the structure of the outputs")
        operands = list(self._saved)
        with torch.set_grad_enabled(torch.is_grad_enabled() if create_graph is None else create_graph):
            for cotangent, (shape, dtype) in zip(flat, self._output_types, strict=True):
                _require(tuple(cotangent.shape) == shape, "each cotangent must have the shape of its output")
                _require(cotangent.dtype.is_complex == dtype.is_complex, "only complex outputs take complex cotangents")
                operands.append(cotangent.to(dtype))
            return pytree.tree_unflatten(
                call_closed_compiled(self._code, operands, self._numbers), self._primal_structure
            )


def _vjp(func: Callable[..., Any], *primals: Any, argnums: Any = None, has_aux: bool = False) -> Any:
    call = _Derivative(primals, argnums, is_reverse=True)
    call.run(func, {}, has_aux)
    _require(all(map(_is_continuous, call.outputs)), "the outputs must have floating point or complex dtypes")
    needed: list[Any]
    results, *needed = leave_vjp(call.depth, call.results, len(call.outputs), _tensors_among(primals))
    output, aux = call.output_and_aux(results)
    return (output, Pullback(call, *needed), aux) if has_aux else (output, Pullback(call, *needed))


def _jvp(
    func: Callable[..., Any], primals: Any, tangents: Any, argnums: Any, *, strict: bool = False, has_aux: bool
) -> Any:
    _require(isinstance(primals, tuple), "the primals must be a tuple")
    _require(bool(_tensors_among(primals)), "the primals must hold a tensor")
    call = _Derivative(primals, (argnums,) if isinstance(argnums, int) else argnums, is_reverse=False)
    directions, structure = _flat_tensors(tangents, "tangents")
    _require(structure == call.primal_structure, "the tangents must have the structure of the primals")
    for primal, direction in zip(call.primals, directions, strict=True):
        _require(_is_continuous(direction), "the tangents must have floating point or complex dtypes", ValueError)
        is_alike = (primal.shape, primal.dtype, primal.device) == (direction.shape, direction.dtype, direction.device)
        _require(is_alike, "each tangent must have the shape, dtype and device of its primal")
    call.run(func, {}, has_aux)
    results, found = leave_jvp(call.depth, call.results, len(call.outputs), directions)
    _require(not strict or all(tangent is not None for tangent in found), "an output does not depend on the primals")
    output, aux = call.output_and_aux(results)
    outputs = pytree.tree_leaves(output)
    filled = [torch.zeros_like(outputs[i]) if tangent is None else tangent for i, tangent in enumerate(found)]
    tangent = pytree.tree_unflatten(filled, call.output_structure)
    return (output, tangent, aux) if has_aux else (output, tangent)


def _flat_out_dims(out_dims: Any, returned: Any, structure: Any) -> list[int | None]:
    if isinstance(returned, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
        return list(out_dims)
    dims = pytree._broadcast_to_and_flatten(out_dims, structure)
    _require(dims is not None, "out_dims must have the structure of the outputs", ValueError)
    return list(dims)


def _batch_of(example: Tensor, dim: int | None, known: list[tuple[Tensor, Any, Tensor]]) -> Tensor:
    return next(batch for other, other_dim, batch in known if other is example and other_dim == dim)


def _vmap(
    func: Callable[..., Any],
    batch_size: int,
    in_dims: Sequence[int | None],
    flat_args: Sequence[Any],
    structure: Any,
    out_dims: Any,
    randomness: str,
    **kwargs: Any,
) -> Any:
    mapped = [(at, dim) for at, dim in enumerate(in_dims) if dim is not None]
    dims_in = [range(flat_args[at].dim())[dim] for at, dim in mapped]  # Plain numbers, even if they have varied.
    depth, examples = enter_vmap([flat_args[at] for at, _ in mapped], dims_in)
    args = list(flat_args)
    for (at, _), example in zip(mapped, examples, strict=True):
        args[at] = example
    returned = func(*pytree.tree_unflatten(args, structure), **kwargs)

    flat, output_structure = pytree.tree_flatten(returned)
    dims: list[int | None] = []
    for leaf, dim in zip(flat, _flat_out_dims(out_dims, returned, output_structure), strict=True):
        if isinstance(leaf, Tensor):
            _require(dim is None or -leaf.dim() - 1 <= dim <= leaf.dim(), "out_dims is out of range", IndexError)
            dims.append(None if dim is None else range(leaf.dim() + 1)[dim])
        else:
            _require(dim is None, "an output that is no tensor needs None in out_dims", ValueError)
    tensors = [leaf for leaf in flat if isinstance(leaf, Tensor)]
    found = leave_vmap(depth, tensors, dims, randomness)
    # A batch is the same object for as long as its dimension stays where it is.
    known: list[tuple[Tensor, int | None, Tensor]]
    known = [(example, dim, flat_args[at]) for example, dim, (at, _) in zip(examples, dims_in, mapped, strict=True)]
    known += [(x, dim, x if batch is None else batch) for x, dim, batch in zip(tensors, dims, found, strict=True)]
    results = iter([_batch_of(x, dim, known) for x, dim in zip(tensors, dims, strict=True)])
    return pytree.tree_unflatten([next(results) if isinstance(x, Tensor) else x for x in flat], output_structure)


def is_interpreted() -> bool:
    return False


def _true() -> bool:
    return True


def _nothing() -> None:
    return None


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    private.transforms_module.grad_and_value_impl: _grad_and_value,
    private.transforms_module._vjp_with_argnums: _vjp,
    private.transforms_module._jvp_with_argnums: _jvp,
    private.vmap_module._flat_vmap: _vmap,
    private.vmap_module.lazy_load_decompositions: _nothing,
    call_closed_compiled: call_closed,
    is_interpreted: _true,
}
