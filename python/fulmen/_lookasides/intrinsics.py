"""Functions that the interpreter calls by name, or models."""

import itertools
import re
import sys
import types
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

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


def relay_code(code: types.CodeType, line: int) -> types.CodeType:
    """Calls its first argument with the others, from a frame that passes for the program's at that line."""
    relay = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731
    return relay.__code__.replace(
        co_filename=code.co_filename, co_name=code.co_name, co_qualname=code.co_qualname, co_firstlineno=line
    )


def untraceable(cause: str = "", subject: object = None) -> None:
    """Has the call that leads here run for real. The warning names the subject. Without a cause there is none."""


def name_at(path: str, kind: type | None = None) -> str:
    """What users call the object that a guard finds at a path. Its class, or nothing, if they have no name for it."""
    name = re.sub(r"""\._(?:modules|parameters|buffers)\[['"](\w+)['"]\]""", r".\1", path).removeprefix("fn.")
    is_plain = re.fullmatch(r"[\w.]+", name) and not re.search(r"^(fn|operand\d.*)$|__", name)
    return f"`{name}`" if is_plain else f"a {kind.__name__}" if kind else ""


def _public_name(qualified_name: str) -> str:
    """By the shortest way that a package shows it. A constructor or a call goes by its class."""
    parts = re.sub(r"\.__(new|init|call)__$", "", qualified_name).split(".")
    count = max((n for n in range(len(parts)) if ".".join(parts[:n]) in sys.modules), default=0)
    modules, name = [".".join(parts[: n + 1]) for n in range(count)], parts[count]
    found = [getattr(sys.modules.get(module), "__dict__", {}).get(name) for module in modules]
    shown = next((module for module, value in zip(modules, found, strict=True) if value is found[-1]), "")
    shown = {"posix": "os", "__main__": ""}.get(shown, shown.removeprefix("_").partition("._")[0])
    return ".".join([shown, *parts[count:]]).removeprefix(".")


def describe_c_call(callee: str, entry: str) -> str:
    """`entry` is the function by which the program entered a library, if it is in one."""
    name = _public_name(callee)
    owner, _, last = name.rpartition(".")
    if entry:
        return f"{_public_name(entry)} runs C code whose effects are unknown"
    if last.startswith("__") and "._" not in f".{owner}":
        return f"an operation on a `{owner}` runs C code whose effects are unknown"
    if "._" in f".{name}":
        return f"this line runs C code of {name.partition('.')[0].strip('_')} whose effects are unknown"
    return f"{name} is C code whose effects are unknown"


class IteratorRecipe(NamedTuple):
    """As `__reduce__` gives it. An argument may be another."""

    function: Function
    arguments: tuple[Any, ...]
    state: Any = None


def remake_iterator(recipe: IteratorRecipe) -> Iterator[Any]:
    function, arguments, state = recipe
    iterator = function(*[remake_iterator(each) if type(each) is IteratorRecipe else each for each in arguments])
    if state is not None:
        iterator.__setstate__(state)
    return iterator


def iterate_over_rest(view: Function, mapping: dict[Any, Any], size: int, left: int) -> Iterator[Any]:
    if dict.__len__(mapping) != size:
        raise RuntimeError("dictionary changed size during iteration")
    iterator = iter(view(mapping))
    for _ in range(size - left):
        next(iterator)
    return iterator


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
