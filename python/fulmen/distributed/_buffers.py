"""Keeps the buffers of replicas alike, as PyTorch's `broadcast_buffers` does."""

import collections

import torch
from torch import Tensor

from fulmen._precision.packed_layers import PackedLayer
from fulmen._precision.scaled_layers import HISTORIES
from fulmen.distributed._channel import Channel


def _is_the_models(module: torch.nn.Module, key: str) -> bool:
    """Packed weights never change, and a history of amaxes must be that of the rank's own batches."""
    return key not in HISTORIES and not (isinstance(module, PackedLayer) and key in module._setting.names)


def _is_writable(buffer: Tensor) -> bool:
    return buffer.layout == torch.strided and all(
        stride or size < 2 for size, stride in zip(buffer.shape, buffer.stride(), strict=True)
    )


class SharedBuffers:
    def __init__(self, model: torch.nn.Module, source: int) -> None:
        self._source = source
        self._places = [(each, key) for each in model.modules() for key in each._buffers if _is_the_models(each, key)]

    def broadcast(self, channel: Channel) -> None:
        """One whose size differs between the ranks, such as a cache that has grown on some, stays each rank's own."""
        if not self._places or channel.size == 1:
            return
        buffers = [module._buffers.get(key) for module, key in self._places]
        buffers = [x if x is not None and _is_writable(x) else None for x in buffers]
        types = ["" if x is None else f"{x.dtype} {x.device.type} {x.shape}" for x in buffers]
        kinds = collections.defaultdict(list)
        for buffer, is_alike in zip(buffers, channel.agreement.are_unanimous(types), strict=True):
            if buffer is not None and is_alike:
                kinds[buffer.dtype, buffer.device].append(buffer.data)
        with torch.inference_mode():  # An evaluation may have made one of them.
            for kind in kinds.values():
                flat = torch.cat([x.reshape(-1) for x in kind])
                channel.broadcast(flat, self._source)
                for buffer, values in zip(kind, flat.split([x.numel() for x in kind]), strict=True):
                    buffer.copy_(values.view(buffer.shape))
