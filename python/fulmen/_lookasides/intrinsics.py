"""Functions that the interpreter calls by name, or models."""

import itertools
import types
import warnings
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


def enter_profiled_block(name: str) -> None:
    """The interpreter marks the operations that follow with the name."""


def leave_profiled_block() -> None:
    pass


def sorted_order(keys: list[Any]) -> list[int]:
    return sorted(range(len(keys)), key=keys.__getitem__)


def attribute_names(value: Any) -> list[str]:
    kind: Any = type(value)
    return sorted(kind.__dir__(value))


def getter_arguments(getter: Any) -> tuple[Any, ...]:
    return getter.__reduce__()[1]


def make_relay(code: types.CodeType, line: int, namespace: dict[str, Any]) -> Function:
    """Calls its first argument with the others, from a frame that passes for the program's at that line."""
    relay = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731
    disguised = relay.__code__.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_qualname=code.co_qualname, co_firstlineno=line
    )
    return types.FunctionType(disguised, namespace)


def is_error(text: str, category: type, module: str | None, line: int, filters: list[Any]) -> bool | None:
    """Whether the filters turn a warning into an error. None if that depends on an origin that is not given."""
    answers = set()
    for action, message, kind, origin, at_line in filters:
        if (message is not None and not message.match(text)) or not issubclass(category, kind):
            continue
        if module is None and (origin is not None or at_line != 0):
            answers.add(action == "error")
            continue
        is_from_there = origin is None or (origin == module if isinstance(origin, str) else origin.match(module))
        if is_from_there and at_line in (0, line):
            answers.add(action == "error")
            break
    else:
        answers.add(vars(warnings)["defaultaction"] == "error")
    return answers.pop() if len(answers) == 1 else None


def plain_sum(items: list[Any], start: Any) -> Any:
    return sum(items, start)
