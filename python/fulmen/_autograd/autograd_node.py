"""The nodes by which compiled code joins PyTorch's autograd. `src/driver/autograd` has their logic."""

import sys
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from fulmen._autograd.accumulation import note_hooks
from fulmen._pytorch import private


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """`Function.apply` adds checks for torch.func, under which nothing is compiled."""
    return vars(private.FunctionBase)["apply"].__get__(None, function)


def _without_values(output: Tensor) -> tuple[Any, ...]:
    return output.shape, output.dtype, output.device


def _blank(kind: tuple[Any, ...]) -> Tensor:
    return torch.empty_strided(kind[0], [0] * len(kind[0]), dtype=kind[1], device=kind[2])


class CompiledGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Any, outputs: list[Tensor], noted: list[int], *edges: Tensor) -> Any:
        ctx.node = node
        ctx.set_materialize_grads(False)
        # A library may give a view of its own temporary, which autograd would not let the caller write to.
        results = tuple([out.detach() if private.is_view(out) else out for out in outputs])
        if noted:
            ctx.noted = noted
            ctx.save_for_backward(*[results[i] for i in noted])
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return None, None, None, *ctx.node.backward(cotangents)


note_hooks(private.node_class(CompiledGraph))
_apply_node = plain_apply(CompiledGraph)


def apply_node(node: Any, outputs: list[Tensor], noted: list[int], *edges: Tensor) -> Any:
    """Only a saved output can later give an edge to its node without a cycle. Its values need not be kept for that."""
    if not noted or not private.are_saved_tensor_hooks_allowed():
        return _apply_node(node, outputs, noted, *edges)
    private.push_saved_tensor_hooks(_without_values, _blank)
    try:
        return _apply_node(node, outputs, noted, *edges)
    finally:
        private.pop_saved_tensor_hooks()


def history_of_output(ctx: Any, position: int) -> Any:
    """None if it was not noted, or if a backward pass has freed the node."""
    try:
        return dict(zip(getattr(ctx, "noted", ()), ctx.saved_tensors, strict=True)).get(position)
    except RuntimeError:
        return None


def edges_asked_for() -> set[tuple[Any, int]] | None:
    """Those that the running pass was given as `inputs`. None if its caller cannot be found."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, "torch.autograd.function"):
        frame = frame.f_back
    # A GPU's thread has no frames of the caller, which is then one of the threads that are in a backward pass.
    frames = [frame] if frame else [each for top in sys._current_frames().values() for each, _ in walk_stack(top)]
    calls = [each.f_locals["args"] for each in frames if each.f_code is private.engine_entry.__code__]
    if not calls:
        return None
    asked = (x for _, _, _, inputs, *_ in calls for x in inputs)
    return {(x.grad_fn if isinstance(x, Tensor) else x.node, x.output_nr) for x in asked}


def _will_reach(node: Any) -> bool:
    try:
        return bool(private.will_run_node(node))
    except RuntimeError:  # It is a leaf's, and among the inputs of `autograd.grad`.
        return True


def edges_not_taken(ctx: Any, edges: Sequence[int]) -> list[int]:
    """Those of a node's edges along which the running backward pass wants no gradient."""
    try:
        targets = ctx.next_functions
    except RuntimeError:  # The program has kept the `ctx` of a node that is gone.
        return []
    return [edge for edge in edges if not _will_reach(targets[edge][0])]


def add_gradients(total: Tensor, addend: Tensor) -> Tensor:
    """Only the second operand of a sum may be the one sparse tensor."""
    return addend + total if total.is_sparse else total + addend


def history_alone(tensor: Tensor) -> Tensor:
    """A tensor that passes its gradient on to this one, and keeps none of its memory alive."""
    return with_history(tensor, tensor.new_empty_strided(tensor.shape, [0] * tensor.ndim))


def version_alone(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version, and keeps none of its memory alive."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def with_history(history: Tensor, values: Tensor) -> Tensor:
    """A tensor with those values, which passes its gradient on to `history`."""
    joined: Tensor = private.reshape_in_own_right(history, history.shape)
    joined.data = values
    return joined


class _Saved(torch.autograd.Function):
    """Has the user's saved-tensor hooks pack one tensor. Backward never reaches this node."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensor)
        return torch.empty(0, device="cpu")


_apply_saved = plain_apply(_Saved)
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)


def pack_saved(tensor: Tensor) -> Any:
    if private.UNPACKING_HARMS_LEAVES and tensor.requires_grad:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        tensor = torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor.detach()
    return _apply_saved(_ANCHOR, [tensor])


def unpack_saved(packed: Any) -> Any:
    return packed.grad_fn.saved_tensors[0]
