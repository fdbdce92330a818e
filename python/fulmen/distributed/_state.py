"""Between a rank's share of a model's state and the state of the plain model."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fulmen.distributed._weight import Weight, local


class DividedModel(Protocol):
    model: torch.nn.Module
    channels: dict[str, Any]

    def weight_at(self, module: torch.nn.Module, key: str) -> Weight | None: ...


def named_weights(layout: DividedModel) -> Iterator[tuple[str, Weight]]:
    """Under each of their names, and those of other stages too."""
    for prefix, module in layout.model.named_modules(remove_duplicate=False):
        for key in module._parameters:
            if weight := layout.weight_at(module, key):
                yield f"{prefix}.{key}" if prefix else key, weight


def share_buffers(layout: DividedModel) -> None:
    if link := layout.channels.get("pp"):
        for name, owner in link.buffer_owners.items():
            link.broadcast(layout.model.get_buffer(name), owner)


def whole_state(layout: DividedModel, to_cpu: bool) -> dict[str, Any]:
    """Every rank must call it, and every rank gets all of it."""
    share_buffers(layout)
    state = layout.model.state_dict()
    link = layout.channels.get("pp")
    wholes: dict[Weight, Tensor] = {}
    for name, weight in named_weights(layout):
        if weight not in wholes:
            whole = state[name] if weight.is_held else weight.leaf.detach().new_empty(weight.shape)
            whole = weight.gathered(local(whole)) if isinstance(whole, DTensor) else whole
            if link is not None:
                link.broadcast(whole, weight.stage)
            wholes[weight] = whole.cpu() if to_cpu else whole
        state[name] = wholes[weight]
    for name, value in state.items():
        value = value.full_tensor() if isinstance(value, DTensor) else value
        state[name] = value.cpu() if to_cpu and isinstance(value, Tensor) else value
    return state


def own_state(layout: DividedModel, whole: Mapping[str, Any]) -> dict[str, Any]:
    state = dict(whole)
    for name, weight in named_weights(layout):
        if name not in state:
            continue
        if tuple(state[name].shape) != weight.shape:
            raise ValueError(f"{name} has the shape {list(weight.shape)}, not {list(state[name].shape)}")
        if not weight.is_held:
            del state[name]
        elif not isinstance(state[name], DTensor):
            part = weight.own_part(state[name].detach()).to(weight.parameter.device)
            with torch.no_grad():
                state[name] = weight.distributed(part.contiguous())
    return state
