"""What a backward pass inside compiled code asks of the real autograd, on real tensors."""

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fulmen._autograd.accumulation import has_hooks
from fulmen._autograd.autograd_node import history_alone, plain_apply
from fulmen._pytorch import private


class Call(NamedTuple):
    """The arguments of autograd's engine."""

    roots: tuple[Tensor, ...]
    cotangents: tuple[Any, ...]
    keeps_graph: bool
    creates_graph: bool
    inputs: tuple[Tensor, ...]
    allows_unused: bool
    accumulates: bool


def has_settings_of_its_own() -> bool:
    return torch.is_anomaly_enabled() or private.has_saved_tensor_hooks()


class RealHook(functools.partial[Any]):
    """A hook that cannot be interpreted. Autograd runs all the hooks of a tensor that has one."""


def has_real_hooks(leaf: Tensor) -> bool:
    return any(isinstance(hook, RealHook) for hooks in private.gradient_hooks(leaf) for hook in (hooks or {}).values())


def is_watched_by_autograd(leaf: Tensor) -> bool:
    """Whether a leaf has a gradient dtype of its own, real hooks, or hooks on its accumulator node."""
    if getattr(leaf, "grad_dtype", leaf.dtype) != leaf.dtype or has_real_hooks(leaf):
        return True
    # A node that is alive refers to its tensor.
    if private.use_count(leaf) == 1:
        return False
    with torch.enable_grad():
        return has_hooks(torch.autograd.graph.get_gradient_edge(leaf).node)


def hook_site(tensor: Tensor) -> Tensor:
    """Stands, in the functions below, for the place that a tensor now has in autograd's graph."""
    with torch.enable_grad():
        site: Any = history_alone(tensor)
    if private.gradient_hooks(tensor)[0] is None:
        private.install_hook_dict(tensor, OrderedDict())
    site.hooks_of_site = private.gradient_hooks(tensor)[0]
    return site


def _edge(place: Any) -> Any:
    is_site = hasattr(place, "hooks_of_site")
    return torch.autograd.graph.GradientEdge(*place.grad_fn.next_functions[0]) if is_site else place


def register_hook(place: Any, hook: Callable[..., Any]) -> Any:
    if not hasattr(place, "hooks_of_site"):
        return place.register_hook(hook)
    handle = RemovableHandle(place.hooks_of_site)
    place.hooks_of_site[handle.id] = hook
    return handle


def latest_first(places: Sequence[Any]) -> list[int]:
    """Their positions, in an order in which backward may reach them. Of one node, a site comes before its tensor."""
    nodes = [(place.grad_fn, 1) if _edge(place) is place else (_edge(place).node, 0) for place in places]
    return sorted(range(len(places)), key=lambda i: (-private.sequence_number(nodes[i][0]), nodes[i][1]))


def _gradients(tensors: Sequence[Tensor]) -> list[Any]:
    return [tensor.grad if tensor.is_leaf or tensor.retains_grad else None for tensor in tensors]


def _instead(replacement: Tensor, gradient: Tensor) -> Tensor:
    return replacement


def run(
    earlier: Sequence[Any], tensors: Sequence[Tensor], muted: Sequence[Tensor], replaced: Sequence[Any], call: Any
) -> tuple[Any, list[Any]]:
    """Runs the engine as if the tensors had the `earlier` gradients and the `muted` ones had no hooks.

    Gives its result and what the tensors' gradients became. They are left with those that they had.
    """
    originals = _gradients(tensors)
    with contextlib.ExitStack() as stack:
        for hooks in (hooks for tensor in muted for hooks in private.gradient_hooks(tensor) if hooks):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        for place, gradient in replaced:
            stack.enter_context(register_hook(place, functools.partial(_instead, gradient)))
        stack.callback(assign, "grad", tensors, originals)
        assign("grad", tensors, earlier)
        arguments = Call(*call)
        return private.engine_entry(*arguments._replace(inputs=tuple(map(_edge, arguments.inputs)))), _gradients(
            tensors
        )


def assign(name: str, tensors: Sequence[Tensor], values: Sequence[Any]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        setattr(tensor, name, value)


def assign_data(values: Sequence[Tensor], tensors: Sequence[Tensor]) -> None:
    assign("data", tensors, values)


class FreedGraph(torch.autograd.Function):
    """The history of a result that compiled code has already run backward through."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, result: list[Tensor]) -> Tensor:
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        raise second_backward_error()


def second_backward_error() -> RuntimeError:
    return RuntimeError(
        "Trying to backward through the graph a second time, after its saved values were freed. "
        "Pass retain_graph=True to the first call if you need that."
    )


_apply_freed = plain_apply(FreedGraph)


def with_freed_history(result: Tensor) -> Any:
    return _apply_freed(torch.empty((), device="cpu", requires_grad=True), [result])
