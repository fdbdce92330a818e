"""The private parts of `torch.utils.checkpoint` that Fulmen reads."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from fulmen._pytorch import private

_MODULE = "torch.utils.checkpoint"


class Checkpoint(NamedTuple):
    """A non-reentrant one whose function is running."""

    frame: Any  # The same in its first run and in each rerun.
    pack: Callable[..., Any]
    is_rerun: bool

    def saved_count(self) -> int:
        return len(self.frame.weak_holders)

    def stops_at(self, count: int) -> bool:
        """Whether the rerun ends once so many tensors have been saved."""
        return bool(self.frame.early_stop) and count == self.saved_count()


def innermost_checkpoint() -> Checkpoint | None:
    """The one whose saved-tensor hooks are in force. Before torch 2.8, those cannot be read."""
    hooks = private.saved_tensor_hooks()
    pack = hooks[0] if isinstance(hooks, tuple) else None
    if not inspect.isfunction(pack) or pack.__module__ != _MODULE:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return Checkpoint(cells["target_frame_ref"].cell_contents(), pack, is_rerun=True)
    return Checkpoint(cells["frame"].cell_contents, pack, is_rerun=False) if "frame" in cells else None


def is_under_checkpoint() -> bool | str:
    """Or why no call can be compiled here. Ask only where there are saved-tensor hooks."""
    if isinstance(private.saved_tensor_hooks(), tuple):
        return innermost_checkpoint() is not None
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != _MODULE:
        frame = frame.f_back
    return frame is not None and "compiled code under a checkpoint needs torch 2.8 or later"


def stops_early(asked: bool) -> bool:
    overriding = sys.modules[_MODULE]._enable_checkpoint_early_stop
    return bool(asked if overriding is None else overriding)


def has_contexts(context_fn: object) -> bool:
    return context_fn is not None and context_fn is not sys.modules[_MODULE].noop_context_fn
