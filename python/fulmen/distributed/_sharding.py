"""Weights that each rank holds a share of, and that are gathered as they are used."""

import collections
import enum
import math
from typing import Any

import torch

from fulmen.distributed import _operators
from fulmen.distributed._channel import UNLIMITED, Channel
from fulmen.distributed._initialization import leave_meta_device
from fulmen.distributed._layout import Layout
from fulmen.distributed._weight import Step, Weight, local


class FSDPType(enum.Enum):
    """Whether gathered weights are kept until backward, or gathered again there."""

    ZERO2 = enum.auto()
    ZERO3 = enum.auto()


class FSDPBucketingStrategy(enum.Enum):
    """Which weights share a collective: none, those of a module, or those of an item of a `ModuleList`."""

    NONE = enum.auto()
    LAYER = enum.auto()
    BLOCK = enum.auto()


def _bucket(model: torch.nn.Module, name: str, strategy: FSDPBucketingStrategy) -> str:
    path = name.split(".")[:-1]
    if strategy is FSDPBucketingStrategy.NONE:
        return name
    for depth in range(len(path)) if strategy is FSDPBucketingStrategy.BLOCK else ():
        if isinstance(model.get_submodule(".".join(path[:depth])), torch.nn.ModuleList | torch.nn.Sequential):
            return ".".join(path[: depth + 1])
    return ".".join(path)


def shard(
    layout: Layout,
    group: Any,
    device: torch.device | None,
    source: int | None,
    sharding: FSDPType,
    bucketing: FSDPBucketingStrategy,
    prefetch_bytes: int | None,
) -> None:
    held = layout.manage_weights()
    buckets = {weight: _bucket(layout.model, weight.name, bucketing) for weight in held}
    sizes: dict[str, int] = collections.defaultdict(int)
    for weight in held:
        rows, *others = local(weight.parameter).shape or (1,)
        padded = -(-rows // group.size()) * group.size()
        sizes[buckets[weight]] += padded * math.prod(others) * weight.parameter.element_size()
    window = max(sizes.values(), default=0) if prefetch_bytes is None else prefetch_bytes
    channel = Channel("fsdp", group, averages=True, bucket_bytes=UNLIMITED, window_bytes=window)
    layout.add("fsdp", channel, device)
    if source is not None:
        layout.broadcast(channel, source)

    dims: dict[Weight, int] = {}
    for weight in held:
        shape = local(weight.parameter).shape
        # Vectors are small, and whether backward needs one depends on the sizes of the batch.
        again = sharding is FSDPType.ZERO3 and len(shape) > 1
        arguments = (channel.name, 0, shape[0] if shape else 0, weight.name, buckets[weight], again)
        weight.steps = (Step(_operators.unshard if shape else _operators.replicated, arguments), *weight.steps)
        if shape:
            dims[weight] = 0
        else:
            channel.broadcast(local(weight.parameter), source or 0)
    stays_meta = device is not None and device.type == "meta"
    layout.divide(channel, dims, None if stays_meta else device)
    if not stays_meta:
        leave_meta_device(layout, device or layout.device())
