"""Corners in which an interpreter with stand-ins could differ from CPython."""

import contextlib
import itertools
import sys

import pytest
from harness import Traced, assert_agrees

UNSET = "a default that is compared by identity"


def test_new_bases_fail_the_guards():
    class First(Exception):
        def name(self):
            return "first"

    class Second(Exception):
        def name(self):
            return "second"

    class Child(First):
        def name(self):
            return super().name()

    def catches():
        try:
            raise Child
        except First:
            return True

    programs = [lambda: isinstance(Child(), First), lambda: issubclass(Child, First), lambda: Child().name(), catches]
    traces = [Traced(program) for program in programs]
    assert not any(traced.failure() for traced in traces)
    Child.__bases__ = (Second,)
    assert all(traced.failure() for traced in traces)


@pytest.mark.parametrize("make", [lambda: int("1000"), lambda: float("1.5"), lambda: "ab".upper(), lambda: (*"ab",)])
def test_equal_values_are_told_apart_by_is(make):
    def program(a, b):
        return a is b

    one, other = make(), make()
    assert Traced(program, one, one).failure(one, other)
    assert Traced(program, one, other).failure(one, one)
    assert Traced(program, one, one)() is True
    assert Traced(lambda a: program(a, a), one).failure(other) is None


def test_a_string_as_a_sentinel():
    traced = Traced(lambda value: value is UNSET, UNSET)
    assert traced.failure(UNSET) is None
    assert traced.failure("".join(list(UNSET)))


class Handler:
    def __init__(self, look):
        self.look = look

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        self.seen = self.look(traceback), self.look(sys.exc_info()[2])
        return True


def handle(look):
    with Handler(look) as handler, contextlib.ExitStack():
        raise KeyError
    return handler.seen


def test_a_handler_is_given_a_traceback():
    assert_agrees(lambda: handle(lambda traceback: (traceback is None, type(traceback))))


@pytest.mark.parametrize("look", [lambda traceback: traceback.tb_lineno, lambda traceback: traceback])
def test_a_traceback_cannot_be_read_or_kept(look):
    with pytest.raises(NotImplementedError, match="traceback"):
        Traced(handle, look)


def test_iterators_have_their_own_classes():
    def program():
        made = [
            filter(None, [0, 1]),
            itertools.accumulate([1, 2]),
            itertools.takewhile(bool, [1, 0]),
            itertools.starmap(max, [(1, 2)]),
            itertools.chain.from_iterable([[1], [2]]),
        ]
        return [type(iterator) for iterator in made], isinstance(made[0], filter), made

    def described(result):
        *kinds, made = result
        return kinds, [(type(iterator), list(iterator)) for iterator in made]

    assert described(Traced(program)()) == described(program())


def test_the_message_of_a_stand_ins_error_cannot_be_read():
    def program(look):
        try:
            filter()
        except TypeError as error:
            return look(error)

    assert Traced(program, type)() is TypeError
    for look in (str, lambda error: error.args, lambda error: error):
        with pytest.raises(NotImplementedError, match="message"):
            Traced(program, look)
