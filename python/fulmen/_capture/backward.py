"""`backward()` and `torch.autograd.grad` inside compiled code. The interpreter runs this in place of autograd's engine.

The backward pass joins the trace if the trace has all of its history. Otherwise PyTorch runs it between two segments.
Either way the hooks of the tensors that the program has seen are interpreted, and `.grad` is set by the epilogue.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fulmen._autograd import engine
from fulmen._capture import checkpoints, user_autograd
from fulmen._lookasides.intrinsics import untraceable
from fulmen._pytorch import private


def find_history(roots: Sequence[Tensor], cotangents: Sequence[Tensor], targets: Sequence[Tensor]) -> Any:
    """Asks the tracer which tensors the roots' history in this segment starts from, and which targets it reaches."""
    raise NotImplementedError


def record_gradients(
    roots: Sequence[Tensor], cotangents: Sequence[Tensor], targets: Sequence[Tensor], earlier: Any, keeps_graph: bool
) -> list[Tensor]:
    """Has the tracer record the gradient of each target, plus its `earlier` one if there is one."""
    raise NotImplementedError


def record_graph(
    roots: Sequence[Tensor], cotangents: Sequence[Tensor], targets: Sequence[Tensor], allows_unused: bool
) -> list[Tensor | None] | None:
    """Has the tracer record gradients that can be differentiated again. None if only autograd can give eager's."""
    raise NotImplementedError


def make_leaf(tensor: Tensor) -> bool:
    """Has the tracer record `tensor.requires_grad_()`, if it can."""
    raise NotImplementedError


def tensors_requiring_grad() -> list[Tensor]:
    """Asks the tracer for those that the program has seen and that a real backward pass could reach."""
    raise NotImplementedError


def existed_before(tensor: Tensor) -> bool:
    """Asks the tracer whether a tensor came from outside the call."""
    raise NotImplementedError


class _Hooks(NamedTuple):
    before: list[Callable[..., Any]]
    after: list[Callable[..., Any]]  # Of accumulation.


def _hooks_of(tensor: Tensor, handles: list[Any]) -> _Hooks | None:
    before = [handle.hook for handle in handles if handle.tensor is tensor and handle.hook is not None]
    after: list[Callable[..., Any]] = []
    if existed_before(tensor) and tensor.is_leaf and not engine.has_real_hooks(tensor):
        old_before, old_after = private.gradient_hooks(tensor)
        before = [*(old_before or {}).values(), *before]
        after = [*(old_after or {}).values()]
    return _Hooks(before, after) if before or after else None


def _pass_through(hooks: list[Callable[..., Any]], gradient: Tensor) -> Tensor:
    for hook in hooks:
        changed = hook(gradient)
        if changed is None:
            continue
        if (changed.dtype, changed.device, changed.shape) != (gradient.dtype, gradient.device, gradient.shape):
            raise RuntimeError("a hook has changed the type or the size of a gradient")
        gradient = changed
    return gradient


def _accumulate(tensor: Tensor, gradient: Tensor, hooks: _Hooks) -> None:
    gradient = _pass_through(hooks.before, gradient)
    if tensor.grad is None:
        tensor.grad = torch.empty_like(tensor).copy_(gradient)
    elif torch.is_grad_enabled():
        tensor.grad = tensor.grad + gradient
    else:
        tensor.grad.add_(gradient)
    for hook in hooks.after:
        if hook(tensor) is not None:
            raise RuntimeError("Tensor post accumulate grad hooks should return None.")


def _is_plain_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf and not (existed_before(tensor) and engine.is_watched_by_autograd(tensor))


def _run_in_trace(call: engine.Call, sources: list[Tensor], reached: list[Tensor], handles: list[Any]) -> Any:
    targets = reached if call.inputs else sources
    hooks = [_hooks_of(target, handles) for target in targets]
    adds = [call.accumulates and own is None for own in hooks]
    earlier = [target.grad if add else None for target, add in zip(targets, adds, strict=True)]
    gradients = record_gradients(call.roots, call.cotangents, targets, earlier, call.keeps_graph)
    found = {}
    for target, gradient, old, own in zip(targets, gradients, earlier, hooks, strict=True):
        if not call.accumulates:
            found[id(target)] = gradient if own is None else _pass_through(own.before, gradient)
        elif own is not None:
            _accumulate(target, gradient, own)
        elif old is None:
            target.grad = gradient
        else:
            old.copy_(gradient)
    return tuple(found.get(id(tensor)) for tensor in call.inputs)


def _create_graph_in_trace(call: engine.Call, handles: list[Any]) -> Any:
    targets = list({id(tensor): tensor for tensor in call.inputs}.values())
    hooks = [_hooks_of(target, handles) for target in targets]
    gradients = record_graph(call.roots, call.cotangents, targets, call.allows_unused)
    if gradients is None:
        return _run_for_real(call, handles)
    found = {
        id(target): gradient if own is None or gradient is None else _pass_through(own.before, gradient)
        for target, gradient, own in zip(targets, gradients, hooks, strict=True)
    }
    return tuple(found[id(tensor)] for tensor in call.inputs)


def _run_inner_hooks(call: engine.Call, handles: list[Any]) -> list[tuple[Tensor, Tensor]]:
    """Gives the gradients that hooks put in place of those of non-leaf tensors. Each hook takes a pass of its own."""
    retained = {id(handle.tensor): handle for handle in handles if handle.hook is None and not handle.tensor.is_leaf}
    inner = [*(handle for handle in handles if handle.site is not None), *retained.values()]
    places = [handle.tensor if handle.site is None else handle.site for handle in inner]
    replaced: list[tuple[Tensor, Tensor]] = []
    for position in engine.latest_first(places) if len(places) > 1 else range(len(places)):
        place, hook = places[position], inner[position].hook
        probe = call._replace(inputs=(place,), keeps_graph=True, allows_unused=True, accumulates=False)
        (gradient,), _ = engine.run([], [], [], replaced, tuple(probe))
        if gradient is not None and hook is not None:
            replaced.append((place, _pass_through([hook], gradient)))
        elif gradient is not None:
            place.grad = gradient.clone() if place.grad is None else place.grad + gradient
    return replaced


def _run_for_real(call: engine.Call, handles: list[Any]) -> Any:
    replaced = _run_inner_hooks(call, handles)
    seen = [t for t in tensors_requiring_grad() if t.is_leaf or (existed_before(t) and t.retains_grad)]
    seen += [t for t in call.inputs if call.accumulates and not t.is_leaf and not any(t is other for other in seen)]
    hooks = [_hooks_of(tensor, handles) if tensor.is_leaf else None for tensor in seen]
    earlier = [tensor.grad if own is None else None for tensor, own in zip(seen, hooks, strict=True)]
    hooked = {id(tensor): own for tensor, own in zip(seen, hooks, strict=True) if own is not None}
    muted = [tensor for tensor in seen if id(tensor) in hooked]
    results, gradients = engine.run(earlier, seen, muted, replaced, tuple(call))
    for tensor, gradient, old, own in reversed(list(zip(seen, gradients, earlier, hooks, strict=True))):
        if own is not None and gradient is not None:
            _accumulate(tensor, gradient, own)
        elif own is None and gradient is not old:
            tensor.grad = gradient
    if call.accumulates:
        return None
    return tuple(
        _pass_through(hooked[id(tensor)].before, result) if result is not None and id(tensor) in hooked else result
        for tensor, result in zip(call.inputs, results, strict=True)
    )


def _fits_trace(call: engine.Call) -> bool:
    """PyTorch is also left all that it would refuse."""
    if call.creates_graph and (call.accumulates or not call.keeps_graph):
        return False
    if engine.has_settings_of_its_own() or not call.roots:
        return False
    if not all(tensor.requires_grad for tensor in (*call.roots, *call.inputs)):
        return False
    pairs = zip(call.roots, call.cotangents, strict=True)
    if not all(grad is not None and (grad.dtype, grad.device) == (root.dtype, root.device) for root, grad in pairs):
        return False
    return all(tensor.is_leaf for tensor in call.inputs) if call.accumulates else bool(call.inputs)


def _repeat_checkpointed_effects(call: engine.Call) -> None:
    for rerun in reversed(list(checkpoints.pending_reruns())):
        history = find_history(call.roots, (), rerun.tensors) if rerun.tensors and _fits_trace(call) else None
        if history is None or history[1] or not all(source.is_leaf for source in history[0]):
            rerun.run(call.keeps_graph)


def _run_backward(
    roots: Sequence[Tensor],
    cotangents: Sequence[Any],
    keeps_graph: bool,
    creates_graph: bool,
    inputs: Sequence[Tensor],
    allow_unreachable: bool,
    accumulate_grad: bool,
    **newer_options: object,
) -> Any:
    if any(newer_options.values()):
        untraceable("it gives an unknown option to backward")
    call = engine.Call(
        tuple(roots), tuple(cotangents), keeps_graph, creates_graph, tuple(inputs), allow_unreachable, accumulate_grad
    )
    _repeat_checkpointed_effects(call)
    handles = [handle for handle in user_autograd.hook_handles() if handle.tensor is not None]
    with torch.set_grad_enabled(creates_graph):
        is_eligible = _fits_trace(call) and all(handle.tensor.is_leaf for handle in handles)
        history = find_history(call.roots, call.cotangents, call.inputs) if is_eligible else None
        if history is not None and all(map(_is_plain_leaf, history[0])):
            sources, reached = history
            if creates_graph:
                return _create_graph_in_trace(call, handles)
            if allow_unreachable or len(reached) == len({id(tensor) for tensor in inputs}):
                return _run_in_trace(call, sources, reached, handles)
        return _run_for_real(call, handles)


LOOKASIDES: dict[Any, Callable[..., Any]] = {private.engine_entry: _run_backward}
