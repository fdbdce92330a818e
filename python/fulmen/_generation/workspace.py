"""The buffers that decoding works in. They outlive a call, so that their addresses stay the same."""

import collections
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from fulmen._marks import mark_dynamic, mark_static
from fulmen._pytorch.tensors import mark_scratch

_LEAST_CAPACITY = 128
LARGEST_CONSTANT_BATCH = 16  # Up to here, kernels are written for the exact number of rows.
_MOST_IDLE_WORKSPACES = 12  # A call has one for the search and one for the model, and two more if it speculates.
_MOST_IDLE_BYTES = 2 << 30

# `max_new_tokens` is often far more than is used, so the buffers grow, by at least this many tokens at a time.
# On a GPU each size costs a CUDA graph, and on the CPU attention reads the empty part too.
_ROOM = {"cpu": 32, "cuda": 1024}


def rounded_length(length: int) -> int:
    """Rounds up, to one of four sizes for each doubling."""
    granule = max(_LEAST_CAPACITY, 1 << max(length.bit_length() - 3, 0))
    return -(-length // granule) * granule


def capacity_for(length: int, tokens_left: int, device: torch.device) -> int:
    return rounded_length(length + min(tokens_left, _ROOM[device.type]))


class Place(NamedTuple):
    device: torch.device
    stream: int
    is_inference: bool

    @staticmethod
    def current(device: torch.device) -> "Place":
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        return Place(device, stream, torch.is_inference_mode_enabled())


def marked(tensor: torch.Tensor, varying: Iterable[int], writable: bool = True) -> torch.Tensor:
    """One compilation serves all sizes of the `varying` dimensions."""
    mark_dynamic(mark_static(tensor) if writable else tensor, varying)
    return mark_scratch(tensor) if writable else tensor


class Workspace:
    """Made from a layout, which has a `place`. Calls with equal layouts can use the same workspace."""

    def __init__(self, layout: Any) -> None:
        self.layout = layout
        self.nbytes = 0

    def new(
        self, shape: Sequence[int], dtype: torch.dtype = torch.int64, varying: Iterable[int] = (), writable: bool = True
    ) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.layout.place.device)
        self.nbytes += tensor.nbytes
        return marked(tensor, varying, writable)


_Kind = TypeVar("_Kind", bound=Workspace)


class WorkspacePool:
    """A workspace belongs to one call at a time."""

    def __init__(self) -> None:
        self._idle: collections.deque[Workspace] = collections.deque()
        self._lock = threading.Lock()

    def take(self, kind: type[_Kind], layout: Any) -> _Kind:
        with self._lock:
            for workspace in reversed(self._idle):
                if isinstance(workspace, kind) and workspace.layout == layout:
                    self._idle.remove(workspace)
                    return workspace
        return kind(layout)

    def give_back(self, workspace: Workspace) -> None:
        if workspace.nbytes > _MOST_IDLE_BYTES:
            return
        with self._lock:
            self._idle.append(workspace)
            while len(self._idle) > _MOST_IDLE_WORKSPACES or sum(idle.nbytes for idle in self._idle) > _MOST_IDLE_BYTES:
                self._idle.popleft()
