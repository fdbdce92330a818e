"""A compiled graph as one node of PyTorch's autograd."""

from typing import Any

import torch

from fulmen._pytorch import private
from fulmen._pytorch.formulas import gradients
from fulmen._pytorch.snapshots import snapshot_generators
from fulmen._pytorch.tensors import is_plain_tensor


class _Replay:
    """Differentiates a graph with PyTorch, for `create_graph=True` and for cotangents that kernels cannot read."""

    def __init__(self, graph: Any, inputs: list[torch.Tensor], numbers: bytes) -> None:
        self.graph = graph
        self.numbers = numbers
        self.inputs = inputs
        self.versions: list[int] = []
        self.rewind = snapshot_generators([]) if graph.is_random else None

    def note_versions(self) -> None:
        self.versions = list(map(private.version_of, self.inputs))

    def gradients(self, cotangents: tuple[Any, ...]) -> Any:
        if self.versions != list(map(private.version_of, self.inputs)):
            raise RuntimeError("an input of a compiled function was modified by an inplace operation before backward")
        create_graph = torch.is_grad_enabled()
        resume = snapshot_generators([])
        with torch.enable_grad():
            # Aliases, since one input may have been computed from another.
            inputs = [x.view_as(x) if x.requires_grad else x for x in self.inputs]
            try:
                if self.rewind:
                    self.rewind()
                outputs = self.graph.replay(inputs, self.numbers)
            finally:
                resume()
        return gradients(outputs, cotangents, [inputs[i] for i in self.graph.differentiable_inputs], create_graph)


class _Leftovers:
    """Eager can run backward once for each of two outputs that share no history, but autograd frees a node whole."""

    def __init__(self, graph: Any, groups: set[int], saved: list[Any]) -> None:
        self.groups = groups
        is_read = graph.saved_values_read([group in groups for group in graph.output_groups])
        self.saved = [tensor.detach() if read else None for tensor, read in zip(saved, is_read, strict=True)]
        self.versions = self._versions()

    def _versions(self) -> list[int]:
        return [private.version_of(tensor) for tensor in self.saved if tensor is not None]

    def take(self) -> list[Any]:
        if self.versions != self._versions():
            raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
        return list(self.saved)


def _take_saved(ctx: Any, cotangents: tuple[Any, ...]) -> list[Any]:
    graph, leftovers = ctx.graph, ctx.leftovers
    groups = graph.output_groups
    used = {group for group, grad in zip(groups, cotangents, strict=True) if grad is not None}
    saved = leftovers.take() if leftovers and used <= leftovers.groups else list(ctx.saved_tensors)
    if not private.keeps_graph():
        left = leftovers.groups if leftovers else {g for i, g in enumerate(groups) if graph.output_requires_grad(i)}
        ctx.leftovers = _Leftovers(graph, left - used, saved) if left - used else None
        ctx.replay = None
        ctx.maybe_clear_saved_tensors()
    return saved


def begin_backward(ctx: Any, cotangents: tuple[Any, ...]) -> tuple[list[Any], Any]:
    """The saved tensors, and the gradients of the differentiable inputs if compiled code cannot give them."""
    replay = ctx.replay
    saved = _take_saved(ctx, cotangents)
    if not torch.is_grad_enabled() and all(grad is None or is_plain_tensor(grad) for grad in cotangents):
        return saved, None
    if replay is None:
        raise RuntimeError("Fulmen cannot differentiate twice under saved-tensor hooks, or after a first backward")
    return saved, replay.gradients(cotangents)


def _unlinked(saved: Any) -> Any:
    if saved is None or not saved.requires_grad:
        return saved
    return torch.nn.Parameter(saved, requires_grad=False) if isinstance(saved, torch.nn.Parameter) else saved.detach()


class CompiledGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Any, inputs: list[torch.Tensor], numbers: bytes, *tracked: torch.Tensor) -> Any:
        # Saved-tensor hooks are there to free memory, which holding the inputs would defeat.
        ctx.replay = None if private.has_saved_tensor_hooks() else _Replay(graph, inputs, numbers)
        results = graph.forward(inputs, numbers)
        if ctx.replay:
            ctx.replay.note_versions()
        # A library may give a view of its own temporary, which autograd would not let the caller write to.
        outputs = [out.detach() if private.is_view(out) else out for out in results[: graph.output_count]]
        ctx.graph, ctx.numbers, ctx.leftovers = graph, numbers, None
        saved = results[len(outputs) :]
        ctx.save_for_backward(*(map(_unlinked, saved) if private.UNPACKING_HARMS_LEAVES and not ctx.replay else saved))
        ctx.mark_non_differentiable(*(out for i, out in enumerate(outputs) if not graph.output_requires_grad(i)))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved, replayed = begin_backward(ctx, cotangents)
        if replayed is not None:
            return None, None, None, *replayed
        found = ctx.graph.backward(saved, cotangents, ctx.numbers)
        return None, None, None, *(found[i] for i in ctx.graph.differentiable_inputs)


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """`Function.apply` adds checks for torch.func, under which nothing is compiled."""
    return vars(private.FunctionBase)["apply"].__get__(None, function)


apply_graph = plain_apply(CompiledGraph)
