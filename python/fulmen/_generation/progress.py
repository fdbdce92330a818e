"""How the host learns what the steps did, without making a GPU wait."""

import collections
from typing import Any, NamedTuple

import torch

from fulmen._generation.workspace import Workspace

# How many steps are launched beyond the one that the host waits for.
STEPS_AHEAD = {"cpu": 0, "cuda": 1}


class _Report(NamedTuple):
    goes_on: torch.Tensor
    tokens: torch.Tensor | None
    arrival: Any
    generator_state: torch.Tensor | None


class Progress:
    def __init__(self, device: torch.device, streamer: Any, samples: bool) -> None:
        self.steps = 0  # Those that count, of the steps whose reports have been read.
        self.has_ended = False
        self._streamer = streamer
        self._ahead = STEPS_AHEAD[device.type]
        is_cuda = device.type == "cuda"
        self._stream = torch.cuda.current_stream(device) if is_cuda else None
        self._generator = None
        if samples and self._ahead:
            self._generator = torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator
        self._unread: collections.deque[_Report] = collections.deque()

    def note_step(self, workspace: Workspace) -> None:
        # From a GPU, these go to pinned memory and do not block.
        goes_on = workspace.goes_on.to("cpu", non_blocking=True, copy=True)
        tokens = None if self._streamer is None else workspace.chosen.to("cpu", non_blocking=True, copy=True)
        arrival = None if self._stream is None else self._stream.record_event()
        state = None if self._generator is None else self._generator.get_state()
        self._unread.append(_Report(goes_on, tokens, arrival, state))
        if len(self._unread) > self._ahead:
            self._read()

    def finish(self) -> None:
        while self._unread and not self.has_ended:
            self._read()

    def _read(self) -> None:
        report = self._unread.popleft()
        if report.arrival is not None:
            report.arrival.synchronize()
        self.steps += 1
        self.has_ended = not report.goes_on.item()
        if self.has_ended and self._unread and self._generator and report.generator_state is not None:
            self._generator.set_state(report.generator_state)  # Eager never drew for the steps after the end.
        if report.tokens is not None:
            self._streamer.put(report.tokens.clone())
