"""Guards fail when something that was read changes, and hold otherwise."""

import collections
import contextvars
import dataclasses
import enum
import functools
import gc
import os
import sys
import threading
import types
import typing
import weakref

import pytest
from harness import Box, CallKind, Traced, Tracer

SCALE = 2


class Thing:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)

    def __repr__(self):
        return f"Thing({self.a})"


@dataclasses.dataclass(unsafe_hash=True)
class Key:
    number: int


class Color(enum.Enum):
    RED = 1
    BLUE = 2


# A program, an argument, one that must pass the guards, and one that must fail them.
CASES = {
    "int and bool": (lambda x: x, 1, 1, True),
    "int and float": (lambda x: x, 1, 1, 1.0),
    "signed zero": (lambda x: x, 0.0, 0.0, -0.0),
    "nan": (lambda x: x, float("nan"), float("nan"), 0.0),
    "nested tuple": (lambda x: x, (1, (0.0,)), (1, (0.0,)), (1, (-0.0,))),
    "list item": (lambda x: x[0], [1, 2], [1, 3, 4], [2, 2]),
    "last item": (lambda x: x[-1], [1, 2], [5, 2], [1, 2, 3]),
    "list length": (lambda x: len(x), [1], [2], []),
    "iteration": (lambda x: [*x], [1, 2], [1, 2], [1, 2, 3]),
    "container type": (lambda x: x[0], [1], [1], (1,)),
    "dict item": (lambda x: x["a"], {"a": 1}, {"b": 0, "a": 1}, {"a": 2}),
    "absent key": (lambda x: x.get("a"), {}, {"b": 1}, {"a": None}),
    "membership": (lambda x: "a" in x, {"a": 1}, {"a": 2}, {}),
    "key order": (lambda x: list(x), {"a": 1, "b": 2}, {"a": 0, "b": 0}, {"b": 2, "a": 1}),
    "values": (lambda x: sum(x.values()), {"a": 1}, {"a": 1}, {"a": 2}),
    "set member": (lambda x: 1 in x, {1}, {1, 2}, {2}),
    "deque": (lambda x: x[0], collections.deque([1]), collections.deque([1]), collections.deque([2])),
    "attribute": (lambda x: x.a, Thing(a=1), Thing(a=1, b=2), Thing(a=2)),
    "absent attribute": (lambda x: hasattr(x, "a"), Thing(), Thing(b=1), Thing(a=1)),
    "empty table": (lambda x: bool(x.a), Thing(a={}), Thing(a={}), Thing(a={1: 2})),
    "repr": (lambda x: repr(x), [[1]], [[1]], [[2]]),
    "dataclass repr": (lambda x: repr([x]), Key(1), Key(1), Key(2)),
    "format field": (lambda x: "{0.a}".format(x), Thing(a=1), Thing(a=1), Thing(a=2)),  # noqa: UP030, UP032
    "repr called by C": (lambda x: "%r" % x, Thing(a=1), Thing(a=1), Thing(a=2)),  # noqa: UP031
    "hash called by C": (lambda x: x in {Key(1)}, Key(1), Key(1), Key(2)),
    "callback": (lambda x: list(map(lambda t: t.a, x)), [Thing(a=1)], [Thing(a=1)], [Thing(a=2)]),  # noqa: C417
    "sort key": (lambda x: min(x, key=len), [[1], []], [[1], []], [[1], [2, 3]]),
    "enum": (lambda x: x is Color.RED, Color.RED, Color.RED, Color.BLUE),
    "other enum": (lambda x: x == Color.RED, Color.BLUE, Color.BLUE, Color.RED),
    "slice": (lambda x: "abc"[x], slice(1), slice(1), slice(2)),
    "class": (lambda x: x(), int, int, float),
    "bound method": (lambda x: x("k"), {"k": 1}.get, {"k": 1}.get, {"k": 1}.pop),
    "partial": (lambda x: x(), functools.partial(abs, 1), functools.partial(abs, 1), functools.partial(abs, 2)),
    "exception": (lambda x: str(x), KeyError(1), KeyError(1), KeyError(2)),
    "tensor": (lambda x: x + 1, Box(1), Box(5), Box(1, size=2)),
    "length after append": (lambda x: (x.append(0), len(x)), [1], [2], []),
    "length after store": (lambda x: (x.__setitem__("a", 0), len(x)), {"a": 1}, {"a": 2}, {"b": 1}),
    "store after length": (lambda x: (len(x), x.__setitem__("a", 0), len(x)), {"a": 1}, {"a": 2}, {"b": 1}),
}


@pytest.mark.parametrize("name", CASES)
def test_argument(name):
    program, argument, same, different = CASES[name]
    traced = Traced(program, argument)
    assert traced.failure(same) is None
    assert traced.failure(different)


def assert_noticed(traced, change):
    assert traced.failure() is None
    change()
    assert traced.failure()


class OtherThing(Thing):
    a = property(lambda self: 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x.part, "a", 2),
        lambda x: setattr(x.part, "b", 2),
        lambda x: x.part.hooks.update(hook=1),
        lambda x: setattr(x.part, "__class__", OtherThing),
        lambda x: setattr(x.part, "__dict__", {"a": 2, "hooks": {}}),
        lambda x: setattr(x, "part", Thing(a=2, hooks={})),
        lambda x: x.table.update(key=1),
    ],
)
def test_a_change_is_noticed_after_many_calls_without_one(change):
    x = Thing(part=Thing(a=1, hooks={}), table={})
    traced = Traced(lambda x: (x.part.a, hasattr(x.part, "b"), bool(x.part.hooks), "key" in x.table), x)
    for unrelated in range(3):
        x.part.unread = unrelated
        for _ in range(20):
            assert traced() == (1, False, False, False)
    change(x)
    with pytest.raises(Exception, match="guard"):
        traced()


def test_an_equal_replacement_is_used_after_many_calls():
    x = Thing(part=Thing(a=[]))
    traced = Traced(lambda x: x.part.a, x)
    for calls in (20, 1, 20, 2, 3):
        x.part = Thing(a=[])
        assert all(traced() is x.part.a for _ in range(calls))


def test_global_and_shadowed_builtin(monkeypatch):
    assert_noticed(Traced(lambda: SCALE), lambda: monkeypatch.setitem(globals(), "SCALE", 3))
    assert_noticed(Traced(lambda: len("")), lambda: monkeypatch.setitem(globals(), "len", abs))


@pytest.mark.parametrize(
    ("field", "value"),
    [("__defaults__", (5,)), ("__kwdefaults__", {"b": 5}), ("__code__", (lambda a=0, *, b=0: 0).__code__)],
)
def test_function_fields(field, value):
    def function(a=1, *, b=2):
        return a + b

    assert_noticed(Traced(lambda: function()), lambda: setattr(function, field, value))


def test_closures_with_the_same_code():
    def make(value):
        return lambda: value

    traced = Traced(lambda f: f(), make(1))
    assert traced.failure(make(1)) is None
    assert traced.failure(make(2))


def test_class_attributes_and_overrides():
    class Base:
        value = 1

        def get(self):
            return self.value

    class Derived(Base):
        def get(self):
            return super().get()

    instance = Derived()
    changes = [(Base, "value", 2), (Derived, "value", 3), (instance, "value", 4), (Base, "get", lambda self: 0)]
    for change in [*changes, (instance, "__dict__", {"get": int}), (instance, "__class__", Base)]:
        assert_noticed(Traced(lambda: instance.get()), functools.partial(setattr, *change))


def test_store_by_specialized_bytecode_is_noticed():
    def store(thing, value):
        thing.a = value

    thing = Thing(a=1)
    traced = Traced(lambda x: x.a, thing)
    for _ in range(100):
        assert_noticed(traced, lambda: store(thing, 2))
        store(thing, 1)


def test_reordered_ordered_dict():
    table = collections.OrderedDict(a=1, b=2)
    assert_noticed(Traced(lambda: list(table.values())), lambda: table.move_to_end("a"))


def test_registration_with_an_abstract_class():
    class Local:
        pass

    traced = Traced(lambda x: isinstance(x, collections.abc.Sequence), Local())
    assert_noticed(traced, lambda: collections.abc.Sequence.register(Local))


def test_an_abstract_class_with_a_protocol_among_its_subclasses():
    class Walkable(collections.abc.Iterable, typing.Protocol):
        def walk(self): ...

    class Local:
        pass

    assert Traced(lambda x: isinstance(x, collections.abc.Iterable), Local())() is False


def test_environment(monkeypatch):
    assert_noticed(Traced(lambda: os.getenv("FULMEN_TEST")), lambda: monkeypatch.setenv("FULMEN_TEST", "1"))


def test_context_variable_and_thread_local():
    variable, local = contextvars.ContextVar("variable"), threading.local()
    assert_noticed(Traced(lambda: variable.get([])), lambda: variable.set(1))
    assert_noticed(Traced(lambda: getattr(local, "a", 0)), lambda: setattr(local, "a", 1))


def test_weak_proxy():
    target = Thing(a=1)
    assert_noticed(Traced(lambda x: x.a, weakref.proxy(target)), lambda: setattr(target, "a", 2))


def test_query_is_repeated():
    state = [1]

    def outside():
        return state[0]

    assert_noticed(Traced(lambda: outside(), tracer=Tracer({outside: CallKind.QUERY})), lambda: state.insert(0, 2))


def test_lazy_import_leaves_the_guards_true(tmp_path, monkeypatch):
    (tmp_path / "part.py").write_text("VALUE = 7")
    package = types.ModuleType("lazy_package")
    package.__path__ = [str(tmp_path)]

    def load(name):
        import importlib

        return importlib.import_module(f"lazy_package.{name}")

    package.__getattr__ = load
    package.__file__ = "lazy_package"
    monkeypatch.setitem(sys.modules, "lazy_package", package)
    monkeypatch.delitem(sys.modules, "lazy_package.part", raising=False)
    assert Traced(lambda: package.part.VALUE + package.part.VALUE)() == 14


def write_then_read(a, b):
    a["k"] = 1
    return b["k"]


@pytest.mark.parametrize("program", [write_then_read, lambda a, b: a is b])
def test_aliasing_must_not_change(program):
    one, two = {"k": 0}, {"k": 0}
    assert "same object" in Traced(program, one, two).failure(one, one)
    assert "same object" in Traced(program, one, one).failure(one, two)


def test_objects_that_are_only_read_may_come_to_alias():
    one = [1]
    assert Traced(lambda a, b: a[0] + b[0], [1], [1]).failure(one, one) is None


def test_object_is_pinned_once_its_address_matters():
    thing = Thing()
    assert Traced(lambda x: len({id(x)}), thing).failure(Thing()) is None
    for program in (id, lambda x, known={id(thing): 1}: known.get(id(x))):  # noqa: B008
        traced = Traced(program, thing)
        assert traced() == program(thing)
        assert traced.failure(Thing())


def test_tensors_stay_distinct():
    box = Box(1)
    assert Traced(lambda a, b: a + b, Box(1), Box(1)).failure(box, box)


def test_tensors_are_named_after_their_paths():
    class Model:
        def __init__(self):
            self._children = {"0": Thing(weight=Box(1))}

        def __call__(self, x, *, mask):
            return self._children["0"].weight + x + mask

    tracer = Tracer()
    Traced(Model(), Box(2), mask=Box(3), tracer=tracer)
    assert tracer.names == ["x", "mask", "t_0_weight"]


def test_failure_names_the_path_and_the_line():
    def program(config):
        return config.layers[0].width

    failure = Traced(program, Thing(layers=[Thing(width=4)])).failure(Thing(layers=[Thing(width=8)]))
    assert failure == f"config.layers[0].width was 4 and is now 8 ({__file__}:{program.__code__.co_firstlineno + 1})"


def test_repeated_reads_add_no_guards():
    def program(thing, times):
        return [thing.a + SCALE for _ in range(times)]

    counts = [Traced(program, Thing(a=1), times).recording.guard_count for times in (1, 50)]
    assert counts[0] == counts[1]


def test_printed_code_keeps_keys_as_text():
    key = '"]\nraise SystemExit #'
    recording = Traced(lambda x: (x[key].a, {key: key}), {key: Thing(a=1)}).recording
    exec(recording.prologue + recording.epilogue, {})


def test_recording_keeps_nothing_alive():
    class Local:
        def method(self):
            @functools.cache
            def cyclic(depth):
                return cyclic(0) if depth else self

            cyclic(1).last = box + 1
            return self, Local()

    box, instance = Box(1), Local()
    recording = Traced(instance.method).recording
    references = [weakref.ref(value) for value in (box, instance, Local)]
    box = instance = Local = None
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert recording.prologue
