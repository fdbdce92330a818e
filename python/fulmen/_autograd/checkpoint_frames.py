"""The private parts of `torch.utils.checkpoint` that Fulmen reads."""

import inspect
import sys
from typing import Any, NamedTuple

from fulmen._pytorch import private

_MODULE = "torch.utils.checkpoint"


class Checkpoint(NamedTuple):
    """A non-reentrant one whose function is running."""

    frame: Any  # The same in its first run and in each rerun.
    rerun: object = None  # Differs from one to the next. None in the first run.

    def saved_count(self) -> int:
        return len(self.frame.weak_holders)

    def stops_at(self, count: int) -> bool:
        """Whether the rerun ends once so many tensors have been saved."""
        return bool(self.frame.early_stop) and count == self.saved_count()


def innermost_checkpoint() -> Checkpoint | None:
    """The one whose saved-tensor hooks are in force. Ask only where there are such hooks."""
    hooks = private.saved_tensor_hooks()
    if not isinstance(hooks, tuple):
        return _checkpoint_on_the_stack()
    pack = hooks[0]
    if not inspect.isfunction(pack) or pack.__module__ != _MODULE:
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return Checkpoint(cells["target_frame_ref"].cell_contents(), rerun=pack)
    return Checkpoint(cells["frame"].cell_contents) if "frame" in cells else None


def _checkpoint_on_the_stack() -> Checkpoint | None:
    """Before torch 2.8, the hooks cannot be read."""
    caller: Any = sys._getframe()
    while (caller := caller.f_back) is not None:
        place = caller.f_globals.get("__name__"), caller.f_code.co_name
        if place == ("fulmen._autograd.checkpointed_calls", "_run_again"):  # It has hooks of its own.
            return None
        if place == (_MODULE, "unpack_hook"):
            return Checkpoint(caller.f_locals["frame"], rerun=caller.f_locals["gid"])
        if place == (_MODULE, "checkpoint") and "gen" in caller.f_locals:
            return Checkpoint(caller.f_locals["gen"].gi_frame.f_locals["new_frame"])
    return None


def stops_early(asked: bool) -> bool:
    overriding = sys.modules[_MODULE]._enable_checkpoint_early_stop
    return bool(asked if overriding is None else overriding)


def has_contexts(context_fn: object) -> bool:
    return context_fn is not None and context_fn is not sys.modules[_MODULE].noop_context_fn
