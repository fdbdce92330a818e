"""How the host learns what the steps did, without making a GPU wait."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fulmen._generation.search import Search

# How many steps are launched beyond the one that the host waits for.
STEPS_AHEAD = {"cpu": 0, "cuda": 1}


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """From a GPU, it goes to pinned memory and does not block."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class _Report(NamedTuple):
    goes_on: torch.Tensor
    tokens: torch.Tensor | None  # A row for each place in the sequences.
    filled: torch.Tensor | None = None  # How many of them a tree has filled.
    on_count: Callable[[int], None] | None = None
    generator_state: torch.Tensor | None = None
    on_end: Callable[[], None] | None = None


class Progress:
    def __init__(self, device: torch.device, streamer: Any, samples: bool) -> None:
        self.steps = 0  # The places in the sequences that have been filled, by the reports that have been read.
        self.has_ended = False
        self._streamer = streamer
        self._ahead = STEPS_AHEAD[device.type]
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._generator = default_generator(device) if samples and self._ahead else None
        self._unread: collections.deque[tuple[_Report, Any]] = collections.deque()

    @property
    def unread(self) -> int:
        return len(self._unread)

    def note_step(self, search: Search) -> None:
        tokens = None if self._streamer is None else _on_host(search.chosen)[None]
        state = None if self._generator is None else self._generator.get_state()
        self._note(_Report(_on_host(search.goes_on), tokens, generator_state=state, on_end=search.check_end))

    def note_tree(self, report: torch.Tensor, on_count: Callable[[int], None]) -> None:
        """`report` has whether the search goes on, the number of new tokens, and those tokens."""
        report = _on_host(report)
        self._note(_Report(report[0], report[2:, None], report[1], on_count))

    def _note(self, report: _Report) -> None:
        self._unread.append((report, None if self._stream is None else self._stream.record_event()))
        if len(self._unread) > self._ahead:
            self._read()

    def catch_up(self) -> bool:
        """Waits for the steps that have been launched. Returns whether the search goes on."""
        while self._unread and not self.has_ended:
            self._read()
        return not self.has_ended

    def _read(self) -> None:
        report, arrival = self._unread.popleft()
        if arrival is not None:
            arrival.synchronize()
        count = 1 if report.filled is None else int(report.filled)
        self.steps += count
        self.has_ended = not report.goes_on.item()
        if self.has_ended and self._unread and self._generator and report.generator_state is not None:
            self._generator.set_state(report.generator_state)  # Eager never drew for the steps after the end.
        if self.has_ended and report.on_end is not None:
            report.on_end()
        if report.on_count is not None:
            report.on_count(count)
        if self._streamer is not None and report.tokens is not None:
            for tokens in report.tokens[:count]:
                self._streamer.put(tokens.clone())
