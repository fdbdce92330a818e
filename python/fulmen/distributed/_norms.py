"""The norm of gradients that are divided among ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fulmen.distributed._clipping import get_total_norm
from fulmen.distributed._weight import local


def across(group: Any, norm: Tensor, order: float) -> Tensor:
    """Combines each rank's norm of its own part."""
    norms = norm.new_empty(group.size())
    dist.all_gather_into_tensor(norms, norm.reshape(1), group)
    return torch.linalg.vector_norm(norms, order)


def _dividing_groups(x: Tensor) -> tuple[Any, ...]:
    if not isinstance(x, DTensor):
        return ()
    return tuple(x.device_mesh.get_group(dim) for dim, place in enumerate(x.placements) if place.is_shard())


def total_norm(gradients: Sequence[Tensor], order: float, device: torch.device) -> Tensor:
    """In float32, with one collective for each way in which they are divided."""
    alike: dict[tuple[Any, ...], list[Tensor]] = {(): []}
    for gradient in gradients:
        alike.setdefault(_dividing_groups(gradient), []).append(local(gradient))
    norms = []
    for groups, parts in alike.items():
        norm = get_total_norm([part for part in parts if part.numel()], order).to(device, torch.float32)
        for group in groups:
            norm = across(group, norm, order)
        norms.append(norm)
    return torch.linalg.vector_norm(torch.stack(norms), order)
