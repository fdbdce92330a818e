"""The nodes by which compiled code joins PyTorch's autograd. `src/driver/autograd` has their logic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private


def plain_apply(function: type[torch.autograd.Function]) -> Any:
    """`Function.apply` adds checks for torch.func, under which nothing is compiled."""
    return vars(private.FunctionBase)["apply"].__get__(None, function)


class CompiledGraph(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, node: Any, outputs: list[Tensor], *edges: Tensor) -> Any:
        ctx.node = node
        ctx.set_materialize_grads(False)
        # A library may give a view of its own temporary, which autograd would not let the caller write to.
        return tuple([out.detach() if private.is_view(out) else out for out in outputs])

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        return None, None, *ctx.node.backward(cotangents)


apply_node = plain_apply(CompiledGraph)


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
