"""Functions that the interpreter calls by name, or models."""

import itertools
from collections.abc import Iterator
from typing import Any

from fulmen._lookasides.tables import Function, same


def iterate_by_index(sequence: Any) -> Iterator[Any]:
    for index in itertools.count():
        try:
            item = sequence[index]
        except (IndexError, StopIteration):
            return
        yield item


def iterate_until(function: Function, sentinel: Any) -> Iterator[Any]:
    while True:
        try:
            item = function()
        except StopIteration:
            return
        if same(item, sentinel):
            return
        yield item


def run_class_body(body: Function, namespace: Any) -> Any:
    raise RuntimeError("only the interpreter can run a class body in a given namespace")


def sorted_order(keys: list[Any]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


def attribute_names(value: Any) -> list[str]:
    kind: Any = type(value)
    return sorted(kind.__dir__(value))


def getter_arguments(getter: Any) -> tuple[Any, ...]:
    return getter.__reduce__()[1]


def plain_sum(items: list[Any], start: Any) -> Any:
    return sum(items, start)
