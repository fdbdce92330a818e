"""Compiled code under an eager `checkpoint(..., use_reentrant=False)`.

The checkpoint drops each saved tensor, and in backward runs the function again to get them back by position. That rerun
may find another compilation, which saves other tensors. So each call notes how it ran, and its rerun hands over what
that way would have saved.
"""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from fulmen._autograd.autograd_node import pack_saved
from fulmen._autograd.checkpoint_frames import Checkpoint
from fulmen._autograd.rewind import Rewind

# Makes the call, and gives its result and its `RecordedCall`. If it turns to eager, it calls its argument first, and
# has no such record.
Attempt = Callable[[Callable[[], None]], tuple[Any, Any]]


@dataclass
class _Call:
    start: int  # Among the checkpoint's saved tensors.
    end: int = 0  # Of those that compiled code saved. The first may be from attempts that were given up.
    recorded: Any = None
    successor: int = 0  # The next call that is not nested in it.


@dataclass
class _Log:
    calls: list[_Call] = field(default_factory=list)
    rerun: object = None
    position: int = 0


_logs: weakref.WeakKeyDictionary[Any, _Log] = weakref.WeakKeyDictionary()


def call_under_checkpoint(
    checkpoint: Checkpoint, attempt: Attempt, eagerly: Callable[[], Any], args: Any, kwargs: Any
) -> Any:
    log = _logs.setdefault(checkpoint.frame, _Log())
    if checkpoint.rerun is None:
        return _run_first(attempt, log, checkpoint)
    if log.rerun != checkpoint.rerun:
        log.rerun, log.position = checkpoint.rerun, 0
    if log.position >= len(log.calls):
        return attempt(lambda: None)[0]
    call = log.calls[log.position]
    if call.recorded is None:
        log.position += 1
        _hand_over([], call)
        return eagerly()
    log.position = call.successor
    return _run_again(attempt, call, checkpoint, (args, kwargs))


def _run_first(attempt: Attempt, log: _Log, checkpoint: Checkpoint) -> Any:
    call = _Call(checkpoint.saved_count())
    log.calls.append(call)

    def note_end() -> None:
        call.end = checkpoint.saved_count()

    result, call.recorded = attempt(note_end)
    if call.recorded is not None:
        note_end()
        call.successor = len(log.calls)
    return result


def _run_again(attempt: Attempt, call: _Call, checkpoint: Checkpoint, arguments: Any) -> Any:
    saved: list[torch.Tensor] = []

    def collect(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    first, count = call.recorded, call.end - call.start
    leaves = first.leaves(arguments)
    rewind = Rewind() if first.is_random else contextlib.nullcontext()
    skips_effects = count > 0 and first.has_only_late_effects and checkpoint.stops_at(call.end)
    with torch.autograd.graph.saved_tensors_hooks(collect, lambda tensor: tensor):
        result, again = (None, None) if skips_effects else attempt(lambda: None)
        if again is None or not again.took_same_way(first) or len(saved) != count:
            saved = []
            with rewind:
                first.repeat(leaves)
    _hand_over(saved, call)
    return result


def _hand_over(saved: list[torch.Tensor], call: _Call) -> None:
    abandoned = [torch.empty(0)] * (call.end - call.start - len(saved))
    for tensor in (*abandoned, *saved):
        pack_saved(tensor)
