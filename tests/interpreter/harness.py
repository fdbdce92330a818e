"""Runs programs through the interpreter alone, and compares them with CPython. Nothing here needs torch."""

import copy
import types
from collections import deque

from fulmen import _lookasides
from fulmen._C._interpreter import CallKind, record


class Box:
    """A toy tensor: the tracer runs its arithmetic, and guards its size but not its value."""

    __slots__ = ("__dict__", "__weakref__", "size", "value")

    def __init__(self, value, size=1):
        self.value, self.size = value, size

    def __add__(self, other):
        return Box(self.value + getattr(other, "value", other), self.size)

    __radd__ = __add__

    def __eq__(self, other):
        return self.value == getattr(other, "value", other)

    def __bool__(self):
        return bool(self.value)

    def __hash__(self):
        return id(self)


class Tracer:
    tensor_type = Box

    def __init__(self, kinds=()):
        self.kinds = {Box.__add__: CallKind.TRACED, Box.__eq__: CallKind.TRACED, Box.__bool__: CallKind.TRACED}
        self.kinds.update(kinds)
        self.names = []

    def adopt(self, tensor, name):
        self.names.append(name)
        size = tensor.size
        return lambda other: other.size == size

    def classify(self, function):
        return next((kind for known, kind in self.kinds.items() if known is function), CallKind.UNKNOWN)


class Traced:
    """One recorded call."""

    def __init__(self, function, *args, tracer=None, lookasides=(), **kwargs):
        self.function, self.args, self.kwargs = function, args, kwargs
        stand_ins = {**_lookasides.DEFAULT, **dict(lookasides)}
        self.recording = record(tracer or Tracer(), stand_ins, function, args, kwargs)

    def failure(self, *args, **kwargs):
        """Why the guards reject these arguments, or the original ones; None if they pass."""
        return self.recording.failure(self.function, args or self.args, kwargs or self.kwargs)

    def __call__(self, *args, **kwargs):
        return self.recording.replay(self.function, args or self.args, kwargs or self.kwargs)


def outline(value, seen=None):
    """Plain data that is equal for two objects exactly if they have the same types, contents and sharing."""
    seen = {} if seen is None else seen
    kind = type(value)
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)):
        return getattr(value, "__qualname__", value.__name__)
    if kind in (tuple, slice):
        return kind.__name__, [outline(item, seen) for item in (value if kind is tuple else value.__reduce__()[1])]
    if kind.__module__ in ("builtins", "re") and not isinstance(value, (list, dict, set, frozenset, BaseException)):
        return kind.__name__, repr(value)
    if id(value) in seen:
        return "the same as", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    parts = []
    if isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, (set, frozenset)):
        parts = sorted(value, key=repr)
    elif isinstance(value, (list, tuple, deque)):
        parts = list(value)
    elif isinstance(value, BaseException):
        parts = [value.args, value.__cause__, value.__context__]
    elif isinstance(value, (int, float, str)):
        parts = [repr(value)]
    slots = [name for name in getattr(kind, "__slots__", ()) if not name.startswith("__")]
    state = [*getattr(value, "__dict__", {}).items(), *((name, getattr(value, name, "unset")) for name in slots)]
    return kind.__qualname__, [outline(part, seen) for part in parts + state]


def assert_agrees(function, *args):
    """The result and the effects on the arguments match CPython's, for the traced arguments and for fresh copies."""
    native_args, fresh_args = copy.deepcopy(args), copy.deepcopy(args)
    before = outline(args)
    expected = outline((function(*native_args), native_args))
    traced = Traced(function, *args)
    assert outline(args) == before, "the trace's writes were not rolled back"
    compile(traced.recording.prologue + traced.recording.epilogue, "<printed>", "exec")
    for arguments in (fresh_args, args):
        assert traced.failure(*arguments) is None
        assert outline((traced(*arguments), arguments)) == expected


def programs(namespace, prefix):
    return {name.removeprefix(prefix): value for name, value in namespace.items() if name.startswith(prefix)}
