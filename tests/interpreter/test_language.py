"""Each `program_` function gives the same result under the interpreter as under CPython."""

import abc
import sys

import pytest
from harness import Traced, assert_agrees, programs


def attempt(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


def kind_of_error(function, *args):
    return attempt(function, *args)[0]


def program_arithmetic():
    a, b = 17, 5
    results = [a + b, a - b, a * b, a / b, a // b, a % b, a**b, a << b, a >> 1, a & b, a | b, a ^ b, -a, +a, ~a, not a]
    a += 1
    a **= 2
    return results, a, 1 < b <= 5 != a, a and b, 0 or b, divmod(a, b), pow(a, b, 7), round(2.567, 1), abs(-0.0)


def program_loops():
    log = []
    for i in range(6):
        if i == 1:
            continue
        if i == 4:
            break
        log.append(i)
    else:
        log.append("unreached")
    while len(log) < 6:
        log.append(None)
    else:
        log.append("done")
    return log


def program_comprehensions():
    i = "outer"
    nested = [[i * j for j in range(3) if j] for i in range(3)]
    return i, nested, {k: v for k, v in zip("ab", nested, strict=False) if v}, {n % 3 for n in range(9)}, (y := 4) + y


def program_unpacking():
    first, *middle, last = range(5)
    (a, b), [c] = "xy", {1: 2}

    def pair(values):
        x, y = values
        return x, y

    errors = [kind_of_error(pair, bad) for bad in ([1], "abc", 7)]
    return first, middle, last, a, b, c, [*middle, *"ab"], {**{1: 2}, 3: 4}, (*middle,), {*middle}, errors


def program_slices():
    values = list(range(10))
    values[2:4] = "abc"
    del values[::4]
    values[-1] += 1
    return values, values[::-2], "hello"[1:-1], (1, 2, 3)[-1], range(10)[2::3], slice(1, None).indices(5)


def program_argument_binding():
    def f(a, b=2, /, c=3, *rest, d, e=5, **more):
        return a, b, c, rest, d, e, more

    good = f(1, d=4), f(1, 2, 3, 4, d=0, a=9), f(*"xy", **{"d": 1, "z": 2})
    return good, attempt(f), attempt(f, 1), attempt(f, 1, 2, 3, c=1, d=1), kind_of_error(lambda: f(1, d=1, **{"d": 2}))


def program_closures():
    def counter():
        count = 0

        def step(by=1):
            nonlocal count
            count += by
            return count

        return step

    def unbound():
        del_me = 1
        del del_me
        return del_me  # noqa: F821

    one, two = counter(), counter()
    late = [lambda: i for i in range(3)]  # noqa: B023
    return one(), one(5), two(), [f() for f in late], attempt(unbound), attempt(lambda: undefined)  # noqa: F821


def program_formatting():
    value, width, text = 3.14159, 8, "é"
    return f"{value:{width}.2f}|{text!r:>6}|{text!a}|{[value, text]}|{width=}", "%s %05d" % (text, width)  # noqa: UP031


def program_exceptions():
    log = []
    try:
        try:
            [].pop()
        except (KeyError, IndexError) as error:
            log.append(sys.exc_info()[0])
            raise ValueError("outer") from error
        finally:
            log.append("finally")
    except ValueError as error:
        log.append(error)
    try:
        try:
            raise KeyError
        except KeyError:
            log.append(1 / 0)
    except ZeroDivisionError as error:
        log.append(error)
    return log, sys.exc_info()


def program_finally_overrides():
    def run(fail):
        for _ in range(2):
            try:
                assert not fail, "failed"
                return "returned"
            except AssertionError:
                continue
            finally:
                log.append(fail)

    log = []
    return run(True), run(False), log


class Manager:
    def __init__(self, log, swallow):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("enter")
        return self.swallow

    def __exit__(self, kind, error, traceback):
        self.log.append(kind)
        return self.swallow


def program_with():
    log = []
    with Manager(log, True) as a, Manager(log, False) as b:
        log.append((a, b))
        raise KeyError("swallowed")
    return log


def program_generators():
    def echo():
        try:
            received = yield "first"
            while True:
                try:
                    received = yield received * 2
                except KeyError:
                    received = yield "recovered"
        finally:
            log.append("closed")

    log, generator = [], echo()
    log += [next(generator), generator.send(4), generator.throw(KeyError()), generator.send("a")]
    generator.close()
    return log, next(generator, "spent"), sum(n for n in range(5)), tuple(n for n in "ab"), type(generator).__name__


def program_yield_from():
    def inner():
        try:
            yield 1
        except ValueError:
            return "thrown"
        return (yield 2)

    def outer():
        yield (yield from inner())
        yield from [3, 4]

    a, b = outer(), outer()
    return next(a), next(a), a.send("sent"), list(a), next(b), b.throw(ValueError())


def program_dropped_generator_cleans_up():
    def numbers():
        try:
            yield from range(5)
        finally:
            log.append("cleanup")

    def leaks():
        yield next(iter(()))

    log = []
    for n in numbers():
        log.append(n)
        break
    log.append("after")
    return log, attempt(list, leaks())


class Shape(abc.ABC):
    sides = 0

    def __init__(self, name):
        self._name = name

    @abc.abstractmethod
    def area(self): ...

    @property
    def name(self):
        return self._name.title()

    @name.setter
    def name(self, value):
        self._name = value

    @classmethod
    def make(cls, *args):
        return cls(*args)

    @staticmethod
    def unit():
        return 1


class Square(Shape):
    sides = 4

    def __init__(self, side):
        super().__init__("square")
        self.side = side

    def area(self):
        return self.side**2 * super().unit()

    @classmethod
    def make(cls, *args):
        return super().make(*args)


def program_classes():
    square = Square.make(3)
    square.name = "box"
    checks = isinstance(square, (int, Shape)), issubclass(Square, Shape), isinstance(1, str | None), callable(square)
    errors = kind_of_error(Shape, "x"), attempt(getattr, square, "radius"), attempt(delattr, square, "name")
    return square, square.area(), square.name, checks, errors, vars(square), type(square).__mro__


class Dynamic:
    def __getattribute__(self, name):
        return "intercepted" if name == "secret" else object.__getattribute__(self, name)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return name.upper()

    def __setattr__(self, name, value):
        super().__setattr__(name, [value])


class Doubling:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner):
        return self.name if instance is None else getattr(instance, self.name)

    def __set__(self, instance, value):
        setattr(instance, self.name, value * 2)


class Slotted:
    __slots__ = ("_field", "spare")
    field = Doubling()


def program_attribute_hooks():
    dynamic, slotted = Dynamic(), Slotted()
    dynamic.stored = slotted.field = 2
    found = dynamic.secret, dynamic.other, dynamic.stored, hasattr(dynamic, "_private"), hasattr(slotted, "spare")
    return found, slotted, slotted.field, Slotted.field, kind_of_error(setattr, slotted, "other", 1)


class Number:
    def __init__(self, value):
        self.value = value

    def __add__(self, other):
        return Number(self.value + other) if isinstance(other, int) else NotImplemented

    def __rmul__(self, other):
        return "reflected"

    def __eq__(self, other):
        return self.value == getattr(other, "value", other)

    def __hash__(self):
        return hash(self.value)

    def __lt__(self, other):
        return self.value < other.value

    def __index__(self):
        return self.value

    def __repr__(self):
        return f"Number({self.value})"


class Eager(Number):
    def __radd__(self, other):
        return "subclass first"


def program_operator_protocol():
    two = Number(2)
    two += 0
    arithmetic = two + 1, two + Eager(1), [0] * two, attempt(lambda: two + "a"), attempt(lambda: -two)
    comparisons = two == 2, two != 2, Number(3) > two, attempt(lambda: two <= two)
    return arithmetic, comparisons, "abc"[two], list(range(two)), int(two), f"{[two]}", "%r" % two  # noqa: UP031


def program_instances_in_containers():
    items = [Number(3), Number(1), Number(2)]
    searches = Number(1) in items, items.index(2), items.count(Number(9)), items == [3, 1, 2], (items[1],) < (items[0],)
    return searches, sorted(items), max(items), {Number(1): "found"}[Number(1)], len({*items, Number(3)})


class Countdown:
    def __init__(self, start):
        self.left = start

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


class Indexed:
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return "abc"[index]


def program_iteration_protocol():
    zipped = list(zip(Countdown(3), enumerate(Indexed(), 1), map(str, Countdown(9)), strict=False))
    return zipped, "b" in Indexed(), list(reversed(Indexed())), "".join(Indexed()), list(iter(Countdown(4).__next__, 1))


def program_local_class():
    scale = 3

    class Meta(type):
        def __call__(cls, *args):
            return super().__call__(*args), cls.__name__

    class Local(Number, metaclass=Meta):
        factor: int = scale
        field = Doubling()

        def __init__(self, value):
            super().__init__(value * self.factor)
            self.field = value

    instance, name = Local(2)
    Local.factor += 1
    return instance.value, instance.field, name, Local.factor


class Point:
    __match_args__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


def program_match():
    def classify(value):
        match value:
            case 0 | None:
                return "nothing"
            case int(n) if n < 0:
                return "negative"
            case [first, *rest]:
                return first, rest
            case {"kind": kind, **others}:
                return kind, others
            case Point(0, y=y):
                return "axis", y
            case _:
                return "other"

    return [classify(v) for v in (None, -2, (1, 2, 3), {"kind": 1, "z": 2}, Point(0, 5), Point(1, 1), "text")]


def program_imports():
    import os.path
    from collections import abc as collections_abc

    try:
        import a_module_that_is_not_installed
    except ImportError:
        a_module_that_is_not_installed = None
    return os.path.basename("a/b"), collections_abc.Mapping, a_module_that_is_not_installed, locals().keys() >= {"os"}


def program_shared_and_cyclic_results():
    shared = [1]
    cycle = {"shared": (shared, shared), "point": Point(shared, None)}
    cycle["self"] = cycle["point"].y = (cycle,)
    return cycle


PROGRAMS = programs(globals(), "program_")


@pytest.mark.parametrize("name", PROGRAMS)
def test_agrees_with_cpython(name):
    assert_agrees(PROGRAMS[name])


def test_uncaught_error_keeps_its_type():
    with pytest.raises(KeyError, match="absent"):
        Traced(lambda: {}["absent"])


def test_returned_closures_share_a_fresh_cell():
    def make(start):
        def step(by=1, *, twice=False):
            nonlocal start
            start += by * (1 + twice)

        return step, lambda: start

    traced = Traced(make, 10)
    (step, read), (_, other) = traced(), traced()
    step(twice=True)
    assert (read(), other()) == (12, 10)


def test_returned_iterators_are_lazy():
    values = [1, 2]
    doubled, numbered, method = Traced(lambda: ((v * 2 for v in values), enumerate(values), values.append))()
    method(3)
    assert (list(doubled), list(numbered)) == ([2, 4, 6], [(0, 1), (1, 2), (2, 3)])
