"""Whether the program looks at the gradient of a result from which compiled code computed another."""

import weakref
from collections import OrderedDict
from collections.abc import Container
from typing import Any

from torch import Tensor

from fulmen._autograd.accumulation import has_hooks
from fulmen._autograd.autograd_node import history_alone
from fulmen._pytorch import private


class BlindHook:
    """A tensor hook that only wants to know when backward arrives, and may be given None for the gradient."""


class Watch:
    __slots__ = ("base", "history", "hooks", "tensor")

    def __init__(self, tensor: Tensor, base: "Watch | None", is_returned: bool) -> None:
        self.base = base
        self.history: Any = history_alone(tensor)
        self.tensor = weakref.ref(tensor) if is_returned else None
        # A tensor's hooks outlive it, and its node does not list them, so their dict is put in place beforehand.
        self.hooks: OrderedDict[int, Any] = OrderedDict()
        if is_returned:
            private.install_hook_dict(tensor, self.hooks)

    def is_observed(self, asked: Container[tuple[Any, int]]) -> bool:
        """`asked` has the edges whose gradients `autograd.grad` is to return."""
        edge = self.history.grad_fn.next_functions[0]
        if edge in asked or (self.base is not None and self.base.is_observed(asked)):
            return True
        if self.tensor is None:
            return False
        if self.hooks and not all(isinstance(hook, BlindHook) for hook in self.hooks.values()):
            return True
        return ((tensor := self.tensor()) is not None and tensor.retains_grad) or has_hooks(edge[0])
