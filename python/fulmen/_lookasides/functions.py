"""Stand-ins for built-in functions."""

import builtins
import math
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from fulmen._lookasides.intrinsics import plain_sum, run_class_body, sorted_order
from fulmen._lookasides.tables import GENERAL, MISSING, Function, generalizes, replaces


@replaces(any)
def _any(iterable: Iterable[Any], /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@replaces(all)
def _all(iterable: Iterable[Any], /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


@replaces(sum)
def _sum(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    return plain_sum(list(iterable), start)


@generalizes(plain_sum)
def _general_sum(items: list[Any], start: Any) -> Any:
    for item in items:
        start = start + item
    return start


@replaces(math.prod)
def _prod(iterable: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def _extreme(original: Function, beats: Function) -> Function:
    def choose(*args: Any, key: Function | None = None, default: Any = MISSING) -> Any:
        if not args or (len(args) > 1 and default is not MISSING):
            raise TypeError(f"{original.__name__} expected an iterable, or several values and no default")
        best = best_key = MISSING
        for item in args[0] if len(args) == 1 else args:
            item_key = item if key is None else key(item)
            if best is MISSING or beats(item_key, best_key):
                best, best_key = item, item_key
        if best is MISSING:
            return original(()) if default is MISSING else default
        return best

    return choose


GENERAL[min] = _extreme(min, operator.lt)
GENERAL[max] = _extreme(max, operator.gt)


@replaces(sorted)
def _sorted(iterable: Iterable[Any], /, *, key: Function | None = None, reverse: bool = False) -> list[Any]:
    items = list(iterable)
    keys = items.copy() if key is None else [key(item) for item in items]
    if not reverse:
        return [items[index] for index in sorted_order(keys)]
    return [items[-1 - index] for index in sorted_order(keys[::-1])][::-1]


@generalizes(sorted_order)
def _general_order(keys: list[Any]) -> list[int]:
    order: list[int] = []
    for index, key in enumerate(keys):
        low, high = 0, index
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if key < keys[order[middle]] else (middle + 1, high)
        order.insert(low, index)
    return order


@replaces(filter)
def _filter(function: Function | None, iterable: Iterable[Any], /) -> Iterator[Any]:
    return (item for item in iterable if (item if function is None else function(item)))


@replaces(reversed)
def _reversed(sequence: Any, /) -> Iterator[Any]:
    kind = type(sequence)
    method = getattr(kind, "__reversed__", MISSING)
    if method is None or (method is MISSING and not hasattr(kind, "__getitem__")):
        raise TypeError(f"'{kind.__name__}' object is not reversible")
    if method is MISSING:
        return (sequence[index] for index in range(len(sequence) - 1, -1, -1))
    return method(sequence)


@replaces(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else type(base).__pow__(base, exp, mod)


@replaces(divmod)
def _divmod(left: Any, right: Any, /) -> Any:
    for name, first, second in (("__divmod__", left, right), ("__rdivmod__", right, left)):
        method = getattr(type(first), name, None)
        if method is not None and (result := method(first, second)) is not NotImplemented:
            return result
    raise TypeError(f"unsupported operand type(s) for divmod(): '{type(left).__name__}' and '{type(right).__name__}'")


@replaces(type.__dict__["__dir__"])
def _class_dir(cls: type, /) -> list[str]:
    return list({name: None for base in cls.__mro__ for name in base.__dict__})


@replaces(object.__dir__)
def _object_dir(value: Any, /) -> list[str]:
    return list(dict.fromkeys([*getattr(value, "__dict__", ()), *_class_dir(value.__class__)]))


@replaces(types.ModuleType.__dir__)
def _module_dir(module: types.ModuleType, /) -> list[str]:
    names = module.__dict__
    return names["__dir__"]() if "__dir__" in names else list(names)


@replaces(builtins.__build_class__)
def _build_class(body: Function, name: str, /, *bases: Any, **keywords: Any) -> Any:
    resolved = types.resolve_bases(bases)
    metaclass, namespace, keywords = types.prepare_class(name, resolved, keywords)
    run_class_body(body, namespace)
    if resolved is not bases:
        namespace["__orig_bases__"] = bases
    return metaclass(name, resolved, namespace, **keywords)
