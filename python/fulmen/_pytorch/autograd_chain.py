"""A compiled graph as a chain of autograd nodes, each of which runs a stretch of the backward pass.

Autograd accumulates a node's gradients, and calls their hooks, before it goes on to the next. The nodes are linked by
empty tensors. The pass travels on the gradient of a link, so it is freed wherever autograd stops.
"""

from typing import Any

import torch

from fulmen._pytorch.accumulation import unobserved_total
from fulmen._pytorch.autograd_node import CompiledGraph, begin_backward, plain_apply

_LINK_DTYPE = torch.float32


def _finish_stretch(ctx: Any, backward_pass: Any) -> list[Any]:
    """The gradients of a node's tracked inputs, and then that of its link to the next node."""
    if isinstance(backward_pass, dict):
        found = [backward_pass.pop(i) for i in ctx.stretch]
    else:
        totals = [
            unobserved_total(node) if backward_pass.could_add_to_total(i) else None
            for i, (node, _) in zip(ctx.stretch, ctx.next_functions, strict=False)
        ]
        found = backward_pass.finish(ctx.stretch, totals)
    if ctx.link_device is not None:
        baton: Any = torch.empty(0, dtype=_LINK_DTYPE, device=ctx.link_device)
        baton.backward_pass = backward_pass
        found.append(baton)
    return found


class CompiledGraphHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Any, inputs: list[Any], numbers: bytes, stretch: list[int], *tracked: Any) -> Any:
        ctx.stretch, ctx.link_device = stretch, tracked[-1].device
        return CompiledGraph.forward(ctx, graph, inputs, numbers)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        saved, replayed = begin_backward(ctx, cotangents)
        if replayed is None:
            backward_pass = ctx.graph.start_backward(saved, cotangents, ctx.numbers)
        else:
            backward_pass = dict(zip(ctx.graph.differentiable_inputs, replayed, strict=True))
        return None, None, None, None, *_finish_stretch(ctx, backward_pass)


class CompiledGraphStretch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stretch: list[int], *tracked: torch.Tensor) -> torch.Tensor:
        ctx.stretch, ctx.link_device = stretch, tracked[-1].device if len(tracked) > len(stretch) else None
        # The device decides the thread and the stream on which autograd runs the node.
        return torch.empty(0, dtype=_LINK_DTYPE, device=tracked[0].device)

    @staticmethod
    def backward(ctx: Any, *baton: Any) -> Any:
        return None, *_finish_stretch(ctx, baton[0].backward_pass)


_apply_head = plain_apply(CompiledGraphHead)
_apply_stretch = plain_apply(CompiledGraphStretch)


def apply_graph_in_stretches(graph: Any, inputs: list[torch.Tensor], numbers: bytes) -> Any:
    first, *later = graph.stretches
    link: list[torch.Tensor] = []
    for stretch in reversed(later):
        link = [_apply_stretch(stretch, *(inputs[i] for i in stretch), *link)]
    return _apply_head(graph, inputs, numbers, first, *(inputs[i] for i in first), *link)
