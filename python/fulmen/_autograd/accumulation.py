"""When a matrix product may be added straight to a `.grad`, without passing through autograd."""

import threading
from typing import Any

import torch

from fulmen._pytorch import private
from fulmen._pytorch.tensors import is_plain_tensor


def note_hooks(node_class: Any) -> None:
    """Spares `has_hooks` its search on those nodes of a custom function that nobody has touched."""

    def noting(register: Any) -> Any:
        def register_and_note(node: Any, hook: Any) -> Any:
            node.may_have_hooks = True
            return register(node, hook)

        return register_and_note

    node_class.may_have_hooks = False
    node_class.register_prehook = noting(node_class.register_prehook)
    node_class.register_hook = noting(node_class.register_hook)


def has_hooks(node: Any) -> bool:
    """A node does not list its hooks, but the handle of a new one does."""
    if not getattr(node, "may_have_hooks", True):
        return False
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *grads: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def will_accumulate(node: Any) -> bool:
    try:
        return bool(private.will_run_node(node))
    except RuntimeError:  # It is among the inputs of `autograd.grad`.
        return False


def _could_race(total: torch.Tensor) -> bool:
    """Autograd has one thread for each GPU, but runs the CPU's nodes on whichever thread asks."""
    if total.is_cuda:
        return bool(torch.cuda.current_stream(total.device) != torch.cuda.default_stream(total.device))
    return threading.active_count() > 1


def unobserved_total(node: Any) -> torch.Tensor | None:
    """The `.grad` to which this node is about to add a gradient, if nothing else would see that gradient."""
    if type(node) is not private.AccumulateGrad:
        return None
    leaf = node.variable
    total: torch.Tensor | None = leaf.grad
    if total is None or total.requires_grad or not leaf.requires_grad or not is_plain_tensor(total):
        return None
    # The hooks of DistributedDataParallel are in C++, and cannot be seen from here.
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if is_distributed or torch.is_anomaly_enabled() or private.has_gradient_hooks(leaf) or _could_race(total):
        return None
    return total if will_accumulate(node) and not has_hooks(node) else None
