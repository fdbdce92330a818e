"""`copy.deepcopy` of a tensor, which copies its whole storage and so is left to PyTorch, between two segments."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_COPIED = "the tensors copied so far"


def copy_storage(tensor: Tensor, earlier: list[tuple[Tensor, Tensor]]) -> Tensor:
    """The copy shares memory with an earlier one if their originals do."""
    storage = tensor.untyped_storage()
    shared = next((twin.untyped_storage() for other, twin in earlier if other.untyped_storage() is storage), None)
    place = storage.clone() if shared is None else shared, tensor.storage_offset(), tensor.shape, tensor.stride()
    twin = tensor.new_empty(()).set_(*place)
    twin = twin.conj_physical() if tensor.is_conj() else twin
    return twin.neg() if tensor.is_neg() else twin


def _deepcopy(self: Tensor, memo: dict[Any, Any]) -> Any:
    if type(self) is not Tensor or not self.is_leaf or id(self) in memo:
        return Tensor.__deepcopy__(self, memo)
    earlier = memo.setdefault(_COPIED, [])
    twin = copy_storage(self, earlier)
    earlier.append((self, twin))
    twin.requires_grad_(self.requires_grad)
    if self.grad is not None:
        twin.grad = self.grad.__deepcopy__(memo)
    if attributes := vars(self):
        vars(twin).update(copy.deepcopy(attributes, memo))
    memo[id(self)] = twin
    return twin


LOOKASIDES: dict[Any, Callable[..., Any]] = {torch.Tensor.__deepcopy__: _deepcopy}
