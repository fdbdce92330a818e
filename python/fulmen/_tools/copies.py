"""Copies of a call's arguments, for the tools that must leave the originals as they were."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def copy_tensors(tree: Any) -> Any:
    """Keeps strides, shared memory and `requires_grad`. A tensor that is no leaf gives one that can be written to."""
    storages: dict[tuple[torch.device, int], Any] = {}
    copies: dict[int, torch.Tensor] = {}

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return tensor
        if id(tensor) not in copies:
            key = tensor.device, tensor.untyped_storage().data_ptr()
            if key not in storages:
                storages[key] = tensor.untyped_storage().clone()
            twin = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            twin.set_(storages[key], tensor.storage_offset(), tensor.shape, tensor.stride())
            twin.requires_grad_(tensor.requires_grad)
            with torch.enable_grad():
                copies[id(tensor)] = twin if tensor.is_leaf else twin.clone()
            vars(copies[id(tensor)]).update(vars(tensor))
        return copies[id(tensor)]

    return tree_map_only(torch.Tensor, copy, tree)
