"""Tracing leaves existing objects alone, and the epilogue makes the writes in order."""

import collections
import contextvars
import logging
import warnings

import pytest
from harness import Box, CallKind, Traced, Tracer, assert_agrees

COUNT = 0


class Thing:
    def __init__(self, **attributes):
        self.__dict__.update(attributes)

    def __repr__(self):
        return f"Thing({vars(self)})"


class Slotted:
    __slots__ = ("a", "b")

    def __init__(self):
        self.a = 1


def edit_list(values):
    values.append([len(values)])
    values[0], values[-1] = values[-1], values[0]
    values += [values.pop(1)]
    values.remove(3)
    values.insert(0, 5)
    values[1].append("later")
    return values


def edit_dict(table):
    table["new"] = table.pop("a")
    table["a"] = 1
    table["b"] += 1
    table["b"] += 1
    table.setdefault("c", []).append(list(table))
    del table["new"]
    table.update(z=table.popitem())
    table["b"] = 0


def edit_ordered(table):
    table["c"] = 3
    table.move_to_end("a")
    return table.popitem(last=False)


def edit_set(items):
    items.add(3)
    items -= {1}
    return 3 in items, len(items)


def edit_deque(window):
    window.append(3)
    return window.popleft()


def edit_while_iterating(values):
    for i, value in enumerate(values):
        if i + 1 < len(values):
            values[i + 1] += value
    return values, sum(values), str([values, {"again": values}])


def edit_ends(jobs):
    jobs.append("new")
    first, second = jobs.popleft(), jobs.popleft()
    jobs.appendleft(second)
    return first, jobs.pop(), len(jobs), list(jobs)


def edit_list_ends(values):
    taken = values.pop(), values.pop(-1), values.pop(0)
    values[-1] = taken
    return values[0], values.pop(), values


def edit_members(items):
    items.add(1)
    items.add(7)
    items.discard(2)
    return 1 in items, 2 in items, 3 in items, len(items), items | {9}


def edit_under_a_view(table):
    values = table.values()
    table["a"] = 5
    return list(values), {**table}, table == {"a": 5, "b": 1}


def edit_attributes(thing):
    thing.child = Thing(parent=thing)
    thing.child.value = thing.a
    del thing.a


def edit_slots(slotted):
    slotted.b = slotted.a + 1
    del slotted.a
    return slotted.b, hasattr(slotted, "a")


@pytest.mark.parametrize(
    ("program", "argument"),
    [
        (edit_list, [1, 2, 3]),
        (edit_dict, {"a": 0, "b": 1}),
        (edit_ordered, collections.OrderedDict(a=1, b=2)),
        (edit_set, {1, 2}),
        (edit_deque, collections.deque([1, 2], maxlen=2)),
        (edit_while_iterating, [1, 2, 3]),
        (edit_ends, collections.deque([1, 2, 3])),
        (edit_ends, collections.deque([1, 2, 3], maxlen=3)),
        (edit_list_ends, [1, 2, 3, 4, 5]),
        (edit_members, {1, 2, 3}),
        (edit_under_a_view, {"a": 0, "b": 1}),
        (edit_attributes, Thing(a=1, b=2)),
        (edit_slots, Slotted()),
        (lambda table: table["k"].append(1), collections.defaultdict(list)),
        (lambda values: values.sort(reverse=True), [1, 3, 2]),
    ],
)
def test_agrees_with_cpython(program, argument):
    assert_agrees(program, argument)


def test_c_code_is_shown_containers_that_hold_themselves():
    def program(log, ring):
        log.append(1)
        return str(ring), str([log, log])

    ring = []
    ring += [ring, ring]
    assert Traced(program, [], ring)() == program([], ring)


def test_blind_writes_need_no_guards():
    def program(log, thing):
        log.append(1)
        thing.last = 2
        return log[-1] + thing.last

    log, thing = [], Thing()
    traced = Traced(program, log, thing)
    assert (traced(), traced(), log, thing.last) == (3, 3, [1, 1], 2)


def test_globals_cells_and_classes(monkeypatch):
    class Base:
        total = 0

    class Derived(Base):
        pass

    def program():
        global COUNT
        nonlocal cell
        COUNT += 1
        cell += 1
        Base.total += 1
        return Derived.total

    monkeypatch.setitem(globals(), "COUNT", 0)
    cell = 0
    traced = Traced(program)
    assert (COUNT, cell, Base.total) == (0, 0, 0)
    assert (traced(), COUNT, cell, Derived.total) == (1, 1, 1, 1)
    globals()["COUNT"] = cell = Base.total = 0
    assert traced.failure() is None
    Derived.total = 5
    assert traced.failure()


def test_context_variable_stays_set():
    variable = contextvars.ContextVar("variable", default=0)
    traced = Traced(lambda: variable.set([1]))
    assert variable.get() == 0
    token = traced()
    assert variable.get() == [1]
    variable.reset(token)


def test_writes_are_rolled_back_after_an_error():
    def program(log):
        log.append(1)
        raise KeyError

    log = []
    with pytest.raises(KeyError):
        Traced(program, log)
    assert log == []


def test_replaced_value_is_not_built():
    def program(thing):
        thing.stream = stream = (n for n in range(3))
        thing.stream = next(stream)

    assert_agrees(program, Thing())


def test_results_are_fresh_on_each_call():
    traced = Traced(lambda: ([], {1: {2}}))
    first, second = traced(), traced()
    assert first == second
    assert first[0] is not second[0]
    assert first[1][1] is not second[1][1]


def test_attribute_set_on_a_proxy_reaches_the_result():
    def program(x):
        y = x + 1
        y.label = "made"
        return y, y.label, x

    box = Box(1)
    result, label, same = Traced(program, box)()
    assert (result.value, result.label, label) == (2, "made", "made")
    assert same is box


def test_print_shows_values_as_they_were(capsys):
    def program(log):
        fresh = Thing(items=[1])
        log.append(1)
        print(log, fresh, sep="|")
        log.append(2)
        fresh.items.append(2)

    traced = Traced(program, [])
    assert capsys.readouterr().out == ""
    traced([])
    assert capsys.readouterr().out == "[1]|Thing({'items': [1]})\n"


def test_logging_and_warnings_happen_on_each_call(caplog):
    def program():
        logging.getLogger("fulmen.test").warning("step %d", 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("hidden", stacklevel=1)
        warnings.warn("careful", stacklevel=1)

    with pytest.warns(UserWarning) as seen:
        traced = Traced(program)
        traced()
        traced()
    assert [str(warning.message) for warning in seen] == ["careful"] * 2
    assert caplog.messages == ["step 1"] * 2


def test_tracer_can_defer_a_call():
    calls = []

    def note(value):
        calls.append(value)

    traced = Traced(lambda: note([1]), tracer=Tracer({note: CallKind.DEFERRED}))
    assert calls == []
    traced()
    assert calls == [[1]]


def test_lookaside_can_call_the_original():
    def original(x):
        return x + 1

    assert Traced(lambda: original(1), lookasides={original: lambda x: original(x) * 10})() == 20
