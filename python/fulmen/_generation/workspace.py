"""The buffers that decoding works in. They outlive a call, so that their addresses stay the same."""

import collections
import threading
from typing import NamedTuple

import torch

from fulmen._marks import mark_dynamic, mark_static

_LEAST_CAPACITY = 128
_LARGEST_CONSTANT_BATCH = 16  # Up to here, kernels are written for the exact number of rows.
_MOST_IDLE_WORKSPACES = 4
_MOST_IDLE_BYTES = 2 << 30


def capacity_for(length: int) -> int:
    """Rounds up, to one of four sizes for each doubling."""
    granule = max(_LEAST_CAPACITY, 1 << max(length.bit_length() - 3, 0))
    return -(-length // granule) * granule


class Layout(NamedTuple):
    """Calls with the same layout can use the same workspace."""

    batch: int
    capacity: int
    vocabulary: int
    states: tuple[tuple[int, int, torch.dtype], ...]  # Heads, width and dtype of each layer's keys, then its values.
    device: torch.device
    stream: int
    is_inference: bool


class Workspace:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        batch, capacity = layout.batch, layout.capacity
        self.states = [self._rows(heads, capacity, width, dtype=dtype) for heads, width, dtype in layout.states]
        self.sequences = self._rows(capacity)
        self.mask = self._rows(capacity)
        for state in self.states:
            mark_dynamic(state, 2)
        mark_dynamic(self.sequences, 1)
        mark_dynamic(self.mask, 1)

        self.tokens = self._rows(1)  # The next step's input.
        self.position_ids = self._rows(1)
        self.unfinished = self._rows(dtype=torch.bool)
        self.slot = self._new(1)  # Where in the cache that step writes.
        self.length = self._new(1)  # Of `sequences`.
        self.padding = self._new(1)
        self.is_end = self._new(layout.vocabulary, dtype=torch.bool)
        self.chosen = self._rows()  # The last step's tokens.
        self.goes_on = self._new(1, dtype=torch.bool)
        self._ban_tables: list[torch.Tensor] = []
        self.nbytes = sum(state.nbytes for state in self.states) + 16 * batch * capacity

    def _new(self, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return mark_static(torch.empty(shape, dtype=dtype, device=self.layout.device))

    def _rows(self, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        tensor = self._new(self.layout.batch, *shape, dtype=dtype)
        return mark_dynamic(tensor, 0) if self.layout.batch > _LARGEST_CONSTANT_BATCH else tensor

    def ban_table(self, index: int) -> torch.Tensor:
        while len(self._ban_tables) <= index:
            self._ban_tables.append(self._new(self.layout.vocabulary, dtype=torch.int32))
        return self._ban_tables[index]

    def fill(self, sequences: torch.Tensor, mask: torch.Tensor, states: list[torch.Tensor]) -> None:
        """Puts in the beginning of everything that has a length."""
        # Masking does not hide a NaN that an earlier call left.
        torch._foreach_zero_(self.states)
        for mine, given in zip(self.states, states, strict=True):
            mine.narrow(2, 0, given.shape[2]).copy_(given)
        # A repeated token changes nothing for the repetition penalty, which reads the row to its end.
        self.sequences.copy_(sequences[:, -1:])
        self.sequences[:, : sequences.shape[1]] = sequences
        # Each step hides the positions that are yet to come.
        self.mask.fill_(1)
        self.mask[:, : mask.shape[1]] = mask

    def take_over(self, smaller: "Workspace") -> None:
        self.fill(smaller.sequences, smaller.mask, smaller.states)
        for name in ("tokens", "position_ids", "unfinished", "slot", "length", "padding", "is_end"):
            getattr(self, name).copy_(getattr(smaller, name))


class WorkspacePool:
    """A workspace belongs to one call at a time."""

    def __init__(self) -> None:
        self._idle: collections.deque[Workspace] = collections.deque()
        self._lock = threading.Lock()

    def take(self, layout: Layout) -> Workspace:
        with self._lock:
            for workspace in reversed(self._idle):
                if workspace.layout == layout:
                    self._idle.remove(workspace)
                    return workspace
        return Workspace(layout)

    def give_back(self, workspace: Workspace) -> None:
        if workspace.nbytes > _MOST_IDLE_BYTES:
            return
        with self._lock:
            self._idle.append(workspace)
            while len(self._idle) > _MOST_IDLE_WORKSPACES or sum(idle.nbytes for idle in self._idle) > _MOST_IDLE_BYTES:
                self._idle.popleft()
