"""Calling the trace hooks of transforms and fusion executors."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from fulmen._errors import TransformError
from fulmen._trace.running import RUN_HOOKS, stand_in_for
from fulmen._trace.traces import Listing
from fulmen.core import prims
from fulmen.core._context import recording_into
from fulmen.core.proxies import Editor
from fulmen.core.trace import TraceCtx, TraceTag
from fulmen.core.transform_common import Transform
from fulmen.core.utils import consumers

_EARLY = "transform_traces_pre_prologue"
_LATE = "transform_trace_post_optimization"


def overrides(transform: Transform, hook: str) -> bool:
    return getattr(getattr(transform, hook), "__func__", None) is not getattr(Transform, hook)


def has_trace_hooks(transform: Transform) -> bool:
    return overrides(transform, _EARLY) or overrides(transform, _LATE)


def changes_results(transforms: Sequence[Transform]) -> bool:
    """Whether eager, which applies no trace hooks, would compute something else."""
    return any(has_trace_hooks(each) and each.changes_results for each in transforms)


def _watchers(transforms: Sequence[Transform]) -> list[Transform]:
    return [each for each in transforms if any(overrides(each, hook) for hook in RUN_HOOKS)]


@contextlib.contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        with recording_into(None):
            yield
    except TransformError as error:
        raise TransformError(f"{name} made an invalid trace: {error}") from error.__cause__
    except Exception as error:
        error.add_note(f"Raised by {name}, while Fulmen was compiling")
        raise


def _name_saved_tensors(backward: TraceCtx, saved: Sequence[Any]) -> None:
    """A transform that changes what forward saves finds each in the first line, and in some line that reads it."""
    read = consumers(backward)
    backward.bound_symbols.insert(0, prims.unpack_sequence.bind(output=tuple(saved)))
    if unread := [x for x in saved if x not in read]:
        backward.add_bound_symbol(prims.comment.bind("not read by this pass", unread, output=None))


def _edit(
    name: str,
    hook: Callable[[TraceCtx], Any],
    editor: Any,
    native: Any,
    saved_count: int | None = None,
    shows_saved: bool = False,
) -> Any:
    trace = TraceCtx._of(Editor(editor), native, saved_count)
    if shows_saved and saved_count and TraceTag.BACKWARD in trace.tags:
        _name_saved_tensors(trace, trace.args[:saved_count])
    trace._add_return_line()
    with blamed_on(name):
        edited = hook(trace)
        if not isinstance(edited, TraceCtx):
            raise TransformError(f"it returned a {type(edited).__name__}, and not a trace")
        return edited._assemble()


class Pass(NamedTuple):
    """A hook that takes the trace that is about to run."""

    name: str
    hook: Callable[..., Any]
    follows_fusion: bool

    @staticmethod
    def of(name: str, hook: Callable[[TraceCtx], Any], follows_fusion: bool) -> "Pass":
        return Pass(name, functools.partial(_edit, name, hook), follows_fusion)


class Hooks:
    """The extension reaches these weakly, since a transform often keeps its module, and it would hide that cycle."""

    def __init__(self, transforms: Sequence[Transform], executors: Sequence[Any]) -> None:
        self._transforms, self._executors = transforms, executors

    def stand_in_finder(self) -> Callable[[Any], Any]:
        hooks, executors = weakref.ref(self), self._executors
        return lambda stages: stand_in_for(stages, _watchers(getattr(hooks(), "_transforms", ())), executors)

    def _each(self, hook: str) -> Iterator[tuple[str, Callable[[], Transform]]]:
        weak: Any = weakref.proxy(self)
        for index, transform in enumerate(self._transforms):
            if overrides(transform, hook):
                yield type(transform).__name__, functools.partial(lambda i: weak._transforms[i], index)

    def early(self) -> list[tuple[str, Callable[..., Any]]]:
        return [(name, functools.partial(_early, name, find)) for name, find in self._each(_EARLY)]

    def late(self) -> list[Pass]:
        hooks = ((name, functools.partial(_late, find)) for name, find in self._each(_LATE))
        return [Pass(name, functools.partial(_edit, name, hook, shows_saved=True), True) for name, hook in hooks]


def _early(
    name: str, find: Any, editor: Any, native: Any, examples: list[Any], literals: list[int], *texts: str
) -> Any:
    before, after = map(Listing, texts)

    def hook(trace: TraceCtx) -> Any:
        facts = {"example_inputs": list(examples), "constants": {trace.args[i]: examples[i] for i in literals}}
        traces = find().transform_traces_pre_prologue(before, trace, after, **facts)
        if (
            not isinstance(traces, tuple | list)
            or len(traces) != 3
            or traces[0] is not before
            or traces[2] is not after
        ):
            raise TransformError("it must return the prologue as it is, a computation, and the epilogue as it is")
        return traces[1]

    return _edit(name, hook, editor, native)


def _late(find: Any, trace: TraceCtx) -> Any:
    return find().transform_trace_post_optimization(trace)
