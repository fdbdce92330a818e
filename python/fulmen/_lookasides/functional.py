"""Stand-ins for `functools`, `itertools` and `operator`."""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any

from fulmen._lookasides.intrinsics import getter_arguments
from fulmen._lookasides.tables import DEFAULT, MISSING, Function, replaces, same


@replaces(functools.partial.__call__)
def _partial_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    rest = iter(args)
    placeholder = getattr(functools, "Placeholder", MISSING)
    bound = [next(rest) if value is placeholder else value for value in self.args]
    return self.func(*bound, *rest, **{**self.keywords, **kwargs})


@replaces(functools.reduce)
def _reduce(function: Function, iterable: Iterable[Any], /, initial: Any = MISSING) -> Any:
    for item in iterable:
        initial = item if initial is MISSING else function(initial, item)
    if initial is MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


@replaces(functools.cmp_to_key)
def _cmp_to_key(mycmp: Function) -> Function:
    return lambda value: _ComparedBy(mycmp, value)


class _ComparedBy:
    def __init__(self, compare: Function, obj: Any) -> None:
        self.compare, self.obj = compare, obj

    def __lt__(self, other: "_ComparedBy") -> Any:
        return self.compare(self.obj, other.obj) < 0

    def __gt__(self, other: "_ComparedBy") -> Any:
        return self.compare(self.obj, other.obj) > 0


@replaces(itertools.accumulate)
def _accumulate(iterable: Iterable[Any], func: Function | None = None, *, initial: Any = None) -> Iterator[Any]:
    total = MISSING
    for item in iterable if initial is None else itertools.chain([initial], iterable):
        total = item if total is MISSING else total + item if func is None else func(total, item)
        yield total


@replaces(itertools.takewhile)
def _takewhile(predicate: Function, iterable: Iterable[Any], /) -> Iterator[Any]:
    for item in iterable:
        if not predicate(item):
            return
        yield item


@replaces(itertools.dropwhile)
def _dropwhile(predicate: Function, iterable: Iterable[Any], /) -> Iterator[Any]:
    dropping = True
    for item in iterable:
        dropping = dropping and bool(predicate(item))
        if not dropping:
            yield item


@replaces(itertools.groupby)
def _groupby(iterable: Iterable[Any], key: Function | None = None) -> Iterator[tuple[Any, Iterator[Any]]]:
    keyed = ((item if key is None else key(item), item) for item in iterable)
    ahead = next(keyed, None)
    current_group = 0

    def group(number: int, label: Any) -> Iterator[Any]:
        nonlocal ahead
        while number == current_group and ahead is not None and same(ahead[0], label):
            yield ahead[1]
            if number == current_group:
                ahead = next(keyed, None)

    while ahead is not None:
        label = ahead[0]
        yield label, group(current_group, label)
        current_group += 1
        while ahead is not None and same(ahead[0], label):
            ahead = next(keyed, None)


DEFAULT[itertools.chain.__dict__["from_iterable"]] = lambda cls, parts: (item for part in parts for item in part)
DEFAULT[itertools.starmap] = lambda function, iterable: (function(*item) for item in iterable)
DEFAULT[itertools.compress] = lambda data, selectors: (a for a, keep in zip(data, selectors, strict=False) if keep)
DEFAULT[itertools.filterfalse] = lambda test, iterable: (a for a in iterable if not (a if test is None else test(a)))


_EXPRESSIONS: dict[str, Function] = {
    "abs": lambda a: abs(a),
    "add": lambda a, b: a + b,
    "and_": lambda a, b: a & b,
    "call": lambda function, /, *args, **kwargs: function(*args, **kwargs),
    "concat": lambda a, b: a + b,
    "contains": lambda a, b: b in a,
    "delitem": lambda a, b: type(a).__delitem__(a, b),
    "eq": lambda a, b: a == b,
    "floordiv": lambda a, b: a // b,
    "ge": lambda a, b: a >= b,
    "getitem": lambda a, b: a[b],
    "gt": lambda a, b: a > b,
    "inv": lambda a: ~a,
    "invert": lambda a: ~a,
    "is_": lambda a, b: a is b,
    "is_not": lambda a, b: a is not b,
    "le": lambda a, b: a <= b,
    "lshift": lambda a, b: a << b,
    "lt": lambda a, b: a < b,
    "matmul": lambda a, b: a @ b,
    "mod": lambda a, b: a % b,
    "mul": lambda a, b: a * b,
    "ne": lambda a, b: a != b,
    "neg": lambda a: -a,
    "not_": lambda a: not a,
    "or_": lambda a, b: a | b,
    "pos": lambda a: +a,
    "pow": lambda a, b: a**b,
    "rshift": lambda a, b: a >> b,
    "setitem": lambda a, b, c: type(a).__setitem__(a, b, c),
    "sub": lambda a, b: a - b,
    "truediv": lambda a, b: a / b,
    "truth": lambda a: bool(a),
    "xor": lambda a, b: a ^ b,
}
DEFAULT.update({getattr(operator, name): stand_in for name, stand_in in _EXPRESSIONS.items()})


@replaces(operator.itemgetter.__call__)
def _get_items(self: Any, container: Any, /) -> Any:
    values = tuple(container[key] for key in getter_arguments(self))
    return values[0] if len(values) == 1 else values


@replaces(operator.attrgetter.__call__)
def _get_attributes(self: Any, value: Any, /) -> Any:
    values = tuple(functools.reduce(getattr, path.split("."), value) for path in getter_arguments(self))
    return values[0] if len(values) == 1 else values


DEFAULT[operator.methodcaller] = lambda name, /, *args, **kwargs: lambda value: getattr(value, name)(*args, **kwargs)
