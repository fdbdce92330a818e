"""`torch.cond`, `torch.while_loop`, `scan`, `map` and `associative_scan` inside compiled code.

Each branch and each loop body is traced once, into a subgraph, which `subgraphs` runs as often as the values have it.
Where one cannot be traced apart, the tracer starts again, and they are interpreted as Python's `if` and `while`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._capture import subgraphs
from fulmen._capture.function_transforms import Tensors, is_transforming
from fulmen._lookasides.intrinsics import untraceable
from fulmen._ops import tensor_indices
from fulmen._pytorch import private
from fulmen._pytorch.private import pytree

Function = Callable[..., Any]

# Requests to the tracer, never run.


def can_open_subgraph() -> bool:
    raise NotImplementedError


def inline_subgraphs() -> None:
    """Has the tracer start again, and open none."""
    raise NotImplementedError


def enter_subgraph(arguments: Tensors, indexing_forms: dict[Any, Function]) -> tuple[int, Tensors]:
    """Gives a depth, and what the function is to see in place of the arguments."""
    raise NotImplementedError


def leave_subgraph(depth: int, results: Tensors) -> tuple[Any, Tensors, tuple[Any, ...], bool]:
    """Gives the code, the tensors and numbers of its closure, and whether it draws random numbers."""
    raise NotImplementedError


def is_mapped(tensor: Tensor) -> bool:
    """Whether it may differ between the examples of a `vmap`."""
    raise NotImplementedError


REQUESTS = can_open_subgraph, inline_subgraphs, enter_subgraph, leave_subgraph, is_mapped


def _kinds(tensors: Sequence[Tensor]) -> list[Any]:
    return [(tuple(x.shape), x.dtype, x.device) for x in tensors]


class _Subgraph:
    def __init__(self, function: Function, arguments: Tensors) -> None:
        depth, seen = enter_subgraph(arguments, tensor_indices.FORMS)
        flat, self.structure = pytree.tree_flatten(function(*seen))
        results = [leaf for leaf in flat if isinstance(leaf, Tensor)]
        self.kinds = _kinds(results)
        self.constants = {at: leaf for at, leaf in enumerate(flat) if not isinstance(leaf, Tensor)}
        self.code, self.captured, self.numbers, self.is_random = leave_subgraph(depth, results)

    def carries(self, carry: Tensors) -> bool:
        return self.kinds[: len(carry)] == _kinds(carry) and all(at >= len(carry) for at in self.constants)

    def result_from(self, tensors: Sequence[Any]) -> Any:
        flat = list(tensors)
        for at, constant in self.constants.items():
            flat.insert(at, constant)
        return pytree.tree_unflatten(flat, self.structure)


def _run(name: str, parts: list[_Subgraph], kinds: list[Any], *operands: Any) -> Tensors:
    codes, closures = [part.code for part in parts], [(part.captured, part.numbers) for part in parts]
    is_random = any(part.is_random for part in parts)
    if not is_transforming():
        return (subgraphs.run_drawing if is_random else subgraphs.run)(name, codes, closures, *operands)
    if is_random and torch.is_grad_enabled():
        inline_subgraphs()
    return list(subgraphs.Nested(name, codes, is_random)(kinds, closures, *operands))


def _choose(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    if not isinstance(predicate, Tensor):
        return if_true(*operands) if predicate else if_false(*operands)
    if not can_open_subgraph():
        return _choose_inline(predicate, if_true, if_false, operands)
    first, second = _Subgraph(lambda: if_true(*operands), []), _Subgraph(lambda: if_false(*operands), [])
    types = [[kind[1:] for kind in branch.kinds] for branch in (first, second)]
    if first.structure != second.structure or list(first.constants) != list(second.constants) or types[0] != types[1]:
        untraceable("the branches of `torch.cond` give results of different types")
    if first.constants != second.constants or (is_transforming() and first.kinds != second.kinds):
        inline_subgraphs()
    tensors = [leaf for leaf in pytree.tree_leaves(operands) if isinstance(leaf, Tensor)]
    return first.result_from(_run("cond", [first, second], first.kinds, predicate, tensors))


def _choose_inline(predicate: Tensor, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    if is_mapped(predicate):
        holds = predicate.reshape(()).bool()
        return pytree.tree_map(lambda a, b: torch.where(holds, a, b), if_true(*operands), if_false(*operands))
    # Eager gives zero gradients to the tensors that only the other branch reads.
    if torch.is_grad_enabled() and not is_transforming():
        untraceable("a branch of `torch.cond`, or a loop's body, reads a value or has a side effect")
    results = if_true(*operands) if predicate else if_false(*operands)
    return pytree.tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, results)


def _loop(goes_on: Function, step: Function, carry: list[Any], structure: Any) -> Any:
    if not can_open_subgraph():
        carry = [x.clone() if isinstance(x, Tensor) else x for x in carry]
        while goes_on(*carry):
            carry, structure = pytree.tree_flatten(step(*carry))
        return pytree.tree_unflatten(carry, structure)

    # A counter is carried as a tensor. Arithmetic on that has only float32's digits.
    counters = [at for at, x in enumerate(carry) if not isinstance(x, Tensor)]
    if any(type(carry[at]) is not int for at in counters):
        inline_subgraphs()
    start = [x.clone() if isinstance(x, Tensor) else torch.full((), x, dtype=torch.int64, device="cpu") for x in carry]
    test, body = _Subgraph(goes_on, start), _Subgraph(step, start)
    fits = body.carries(start) and len(body.kinds) == len(start) and not body.constants
    is_double = any(x.dtype == torch.float64 for x in (*start, *test.captured, *body.captured))
    if test.constants or (counters and (is_double or not fits)):
        inline_subgraphs()
    if not fits or [kind[:2] for kind in test.kinds] != [((), torch.bool)]:
        untraceable("the functions of `torch.while_loop` give results of the wrong types")
    results = _run("while_loop", [test, body], body.kinds, start)
    return body.result_from([x.item() if at in counters else x for at, x in enumerate(results)])


def _scan(step: Function, carry: Tensors, xs: Tensors) -> Any:
    length = xs[0].shape[0]
    if any(x.shape[0] != length for x in xs):
        untraceable("it scans tensors of different lengths")
    if not can_open_subgraph():
        rows = []
        for at in range(length):
            flat, structure = pytree.tree_flatten(step(*carry, *[x[at] for x in xs]))
            carry = flat[: len(carry)]
            rows.append(flat[len(carry) :])
        ys = [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]
        return pytree.tree_unflatten([*[x.clone() for x in carry], *ys], structure)

    carry = [x.clone() for x in carry]  # Dense, as those of later steps are.
    body = _Subgraph(step, [*carry, *[x[0] for x in xs]])
    if not body.carries(carry) or any(constant is not None for constant in body.constants.values()):
        untraceable("the function of a `scan` or a `map` gives results of the wrong types")
    kinds = [*_kinds(carry), *[((length, *shape), *rest) for shape, *rest in body.kinds[len(carry) :]]]
    return body.result_from(_run("scan", [body], kinds, carry, xs))


# The stand-ins. Arguments that PyTorch refuses are left to it.


def _cond(pred: Any, true_fn: Function, false_fn: Function, operands: Any = ()) -> Any:
    is_valid = isinstance(pred, Tensor) and pred.numel() == 1 and isinstance(operands, tuple | list)
    is_valid = is_valid and all(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(operands))
    if not isinstance(pred, bool | int | float) and not (is_valid and callable(true_fn) and callable(false_fn)):
        return torch.cond(pred, true_fn, false_fn, operands)
    return _choose(pred, true_fn, false_fn, operands)


def _while_loop(cond_fn: Function, body_fn: Function, carried_inputs: Any) -> Any:
    flat, structure = pytree.tree_flatten(carried_inputs)
    is_valid = isinstance(carried_inputs, tuple | list) and all(isinstance(x, Tensor | int) for x in flat)
    if not (is_valid and callable(cond_fn) and callable(body_fn)):
        return private.while_loop(cond_fn, body_fn, carried_inputs)
    return _loop(
        lambda *carry: cond_fn(*pytree.tree_unflatten(carry, structure)),
        lambda *carry: body_fn(*pytree.tree_unflatten(carry, structure)),
        flat,
        structure,
    )


def _without_dynamo(function: Function, *args: Any) -> Any:
    return function(*args)


def _cond_op(operator: Any, predicate: Any, if_true: Function, if_false: Function, operands: Any) -> Any:
    return _choose(predicate, if_true, if_false, operands)


def _while_loop_op(operator: Any, goes_on: Function, step: Function, carried: Any, extras: Any) -> Any:
    flat, structure = pytree.tree_flatten(tuple(carried))
    return _loop(lambda *carry: goes_on(*carry, *extras), lambda *carry: step(*carry, *extras), flat, structure)


def _scan_op(operator: Any, step: Function, init: Any, xs: Any, additional_inputs: Any) -> Any:
    may_detach = private.SCAN_DETACHES_CARRIES and torch.is_grad_enabled() and not is_transforming()
    detached = [at for at, first in enumerate(init) if may_detach and not first.requires_grad]

    def as_in_eager(*args: Tensor) -> Any:
        return step(*[x.detach() if at in detached else x for at, x in enumerate(args)], *additional_inputs)

    return _scan(as_in_eager, list(init), list(xs))


def _map_op(operator: Any, function: Function, xs: Any, extras: Any) -> Any:
    return _scan(lambda *items: function(*items, *extras), [], list(xs))


def _associative_scan_op(operator: Any, combine: Function, xs: Any, additional_inputs: Any) -> Any:
    """The function is pointwise, so it takes whole slices, in a number of rounds that is logarithmic."""
    structure = pytree.tree_structure(combine(*xs, *xs, *additional_inputs))
    results = private.generic_associative_scan(combine, list(xs), additional_inputs=additional_inputs)
    return pytree.tree_unflatten([x.clone() for x in results], structure)


_OPERATORS: dict[str, Function] = {
    "cond": _cond_op,
    "while_loop": _while_loop_op,
    "scan": _scan_op,
    "map_impl": _map_op,
    "associative_scan": _associative_scan_op,
}
LOOKASIDES: dict[Any, Function] = {
    torch.cond: _cond,
    private.while_loop: _while_loop,
    **dict.fromkeys(private.dynamo_entries_of_operators, _without_dynamo),
    **{call: _OPERATORS[name] for name, call in private.higher_order_calls(_OPERATORS).items()},
}
