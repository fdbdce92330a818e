"""Layers whose weights are divided among ranks that all see the same inputs."""

from collections.abc import Mapping
from typing import Any

import torch

from fulmen._precision.packed_layers import PackedLayer
from fulmen.distributed import _operators
from fulmen.distributed._channel import Channel
from fulmen.distributed._layout import Layout
from fulmen.distributed._weight import Step, Weight

_BUCKET_BYTES = 1 << 20  # Below this, a collective costs its latency and little else.


def refuse_packed(module: torch.nn.Module) -> None:
    if any(isinstance(layer, PackedLayer) for layer in module.modules()):
        raise ValueError("tensor parallelism cannot divide quantized weights; have Quantize skip the layers to divide")


def layer_cuts(model: torch.nn.Module, name: str, by_columns: bool) -> dict[str, int]:
    """The dimension that divides each of a layer's parameters, by its name in the model."""
    try:
        layer = model.get_submodule(name)
    except AttributeError:
        raise ValueError(f"the model has no submodule named {name!r}") from None
    prefix = f"{name}." if name else ""
    if isinstance(layer, torch.nn.Linear):
        refuse_packed(layer)
    if not isinstance(layer, torch.nn.Linear | torch.nn.Embedding) or "weight" not in layer._parameters:
        raise TypeError(f"{name!r} is a {type(layer).__name__}; only a Linear or an Embedding can be divided")
    has_bias = by_columns and getattr(layer, "bias", None) is not None
    return {f"{prefix}weight": 0 if by_columns else 1} | ({f"{prefix}bias": 0} if has_bias else {})


def check_cuts(layout: Layout, cuts: Mapping[str, int], ranks: int) -> None:
    chosen = {id(w.parameter): dim for w in layout.weights for _, dim in w.cuts if dim is not None}
    for name, dim in cuts.items():
        parameter = layout.model.get_parameter(name)
        if chosen.setdefault(id(parameter), dim) != dim:
            raise ValueError(f"{name} cannot be divided both by columns and by rows")
        if parameter.shape[dim] % ranks:
            raise ValueError(
                f"{name} has {parameter.shape[dim]} along dimension {dim}, which {ranks} ranks do not divide"
            )


def _share_random_state(channel: Channel, device: torch.device) -> None:
    """What the ranks compute in common includes dropout and sampling."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index or 0])
    for generator in generators:
        state = generator.get_state()
        channel.broadcast(state, 0)
        generator.set_state(state)


def divide(layout: Layout, group: Any, cuts: Mapping[str, int], device: torch.device | None) -> None:
    if "tp" not in layout.channels:
        layout.add("tp", Channel("tp", group, averages=False, bucket_bytes=_BUCKET_BYTES), device)
        layout.broadcast(layout.channels["tp"], 0)
        _share_random_state(layout.channels["tp"], device or layout.device())
    channel = layout.channels["tp"]
    weights = {id(weight.parameter): weight for weight in layout.manage_weights()}
    dims: dict[Weight, int] = {}
    for name, dim in cuts.items():
        weight = weights[id(layout.model.get_parameter(name))]
        if not weight.steps:
            arguments = (channel.name, dim, weight.shape[dim], weight.name, "", False)
            weight.steps = (Step(_operators.all_gather, arguments),)
            dims[weight] = dim
    layout.divide(channel, dims, device)
