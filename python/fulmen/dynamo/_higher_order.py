"""Dynamo's higher-order operators as plain PyTorch, which the interpreter can follow. Each has its operator's name."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

Graph = Callable[..., Any]


def tag_activation_checkpoint(body: Graph, /, *args: Any, **options: Any) -> Any:
    kept = {name: options[name] for name in ("context_fn", "preserve_rng_state") if name in options}
    return checkpoint(body, *args, use_reentrant=False, **kept)


def wrap(body: Graph, /, *args: Any, **kwargs: Any) -> Any:
    return body(*args, **kwargs)


def invoke_subgraph(body: Graph, identifier: str, /, *args: Any) -> Any:
    return body(*args)


def hints_wrapper(body: Graph, args: Sequence[Any], kwargs: dict[str, Any], hints: object) -> Any:
    return body(*args, **kwargs)


STAND_INS = {
    function.__name__: function for function in (tag_activation_checkpoint, wrap, invoke_subgraph, hints_wrapper)
}


def autograd_function(
    forward: Graph, backward: Graph, non_differentiable_idx: Sequence[int], saved_for_backward_idx: Sequence[int]
) -> type[torch.autograd.Function]:
    """The class behind an `autograd_function_apply`. `forward` gives its outputs and what `backward` also takes."""
    constant_outputs, checked = tuple(non_differentiable_idx), tuple(saved_for_backward_idx)

    def run_forward(ctx: Any, *args: Any) -> Any:
        outputs, kept = forward(*args)
        ctx.saved_places = tuple(i for i in checked if isinstance(kept[i], torch.Tensor))
        ctx.save_for_backward(*(kept[i] for i in ctx.saved_places))
        ctx.kept = tuple(None if i in ctx.saved_places else value for i, value in enumerate(kept))
        if constant_outputs:
            ctx.mark_non_differentiable(*(outputs[i] for i in constant_outputs))
        return outputs

    def run_backward(ctx: Any, *cotangents: Any) -> Any:
        kept = list(ctx.kept)
        for place, tensor in zip(ctx.saved_places, ctx.saved_tensors, strict=True):
            kept[place] = tensor
        return tuple(backward(*cotangents, *kept))

    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    return type("TracedFunction", (torch.autograd.Function,), methods)
