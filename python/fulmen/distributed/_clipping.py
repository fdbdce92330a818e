"""The two halves of `torch.nn.utils.clip_grad_norm_`, which torch has apart only from 2.6 on."""

from typing import Any

import torch
from torch import Tensor

from fulmen.distributed._weight import local


def _total_norm(gradients: list[Tensor], norm_type: float) -> Tensor:
    norms = [torch.linalg.vector_norm(gradient.detach(), norm_type) for gradient in gradients]
    return torch.linalg.vector_norm(torch.stack(norms), norm_type) if norms else torch.zeros(())


@torch.no_grad()
def _clip(parameters: list[Any], max_norm: float, norm: Tensor) -> None:
    factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for parameter in parameters:
        local(parameter.grad).mul_(factor.to(parameter.device))


get_total_norm = getattr(torch.nn.utils, "get_total_norm", _total_norm)
clip_grads_with_norm_ = getattr(torch.nn.utils, "clip_grads_with_norm_", _clip)
