"""A compiled graph as one node of PyTorch's autograd."""

from typing import Any

import torch

from fulmen._pytorch import private
from fulmen._pytorch.formulas import gradients
from fulmen._pytorch.snapshots import snapshot_generators
from fulmen._pytorch.tensors import is_plain_tensor


class _Replay:
    """Differentiates a graph with PyTorch, for `create_graph=True` and for cotangents that kernels cannot read."""

    def __init__(self, graph: Any, inputs: list[torch.Tensor]) -> None:
        self.graph = graph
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
                outputs = self.graph.replay(inputs)
            finally:
                resume()
        return gradients(outputs, cotangents, [inputs[i] for i in self.graph.differentiable_inputs], create_graph)


class CompiledGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Any, inputs: list[torch.Tensor], *tracked: torch.Tensor) -> Any:
        # Saved-tensor hooks are there to free memory, which holding the inputs would defeat.
        ctx.replay = None if private.saved_tensor_hooks() else _Replay(graph, inputs)
        results = graph.forward(inputs)
        if ctx.replay:
            ctx.replay.note_versions()
        outputs = results[: graph.output_count]
        ctx.graph = graph
        ctx.save_for_backward(*results[len(outputs) :])
        ctx.mark_non_differentiable(*(out for i, out in enumerate(outputs) if not graph.output_requires_grad(i)))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved = list(ctx.saved_tensors)
        replay = ctx.replay
        if not private.keeps_graph():
            ctx.replay = None
            ctx.maybe_clear_saved_tensors()
        if torch.is_grad_enabled() or not all(grad is None or is_plain_tensor(grad) for grad in cotangents):
            if replay is None:
                raise RuntimeError("Fulmen cannot differentiate twice through a call made under saved-tensor hooks")
            return None, None, *replay.gradients(cotangents)
        del replay
        found = ctx.graph.backward(saved, cotangents)
        return None, None, *(found[i] for i in ctx.graph.differentiable_inputs)


# `Function.apply` adds checks for torch.func, under which nothing is compiled.
apply_graph = vars(private.FunctionBase)["apply"].__get__(None, CompiledGraph)
