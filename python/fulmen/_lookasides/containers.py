"""Stand-ins for the methods of sequences and mappings."""

import collections
import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from typing import Any

from fulmen._lookasides.tables import DEFAULT, GENERAL, Function, generalizes, replaces, same


def _elements(sequence: Any) -> list[Any]:
    base = list if isinstance(sequence, list) else tuple if isinstance(sequence, tuple) else deque
    return list(base.__iter__(sequence))


@generalizes(list.__contains__, tuple.__contains__, deque.__contains__)
def _contains(self: Any, value: Any, /) -> bool:
    return any(same(item, value) for item in _elements(self))


@generalizes(list.count, tuple.count, deque.count)
def _count(self: Any, value: Any, /) -> int:
    return len([item for item in _elements(self) if same(item, value)])


@generalizes(list.index, tuple.index, deque.index)
def _index(self: Any, value: Any, start: int = 0, stop: int | None = None, /) -> int:
    for index, item in list(enumerate(_elements(self)))[start:stop]:
        if same(item, value):
            return index
    raise ValueError(f"{type(self).__name__}.index(x): x not in {type(self).__name__}")


@replaces(list.remove, deque.remove)
def _remove(self: Any, value: Any, /) -> None:
    base: Any = list if isinstance(self, list) else deque
    if not base.__contains__(self, value):
        raise ValueError(f"{base.__name__}.remove(x): x not in {base.__name__}")
    base.__delitem__(self, base.index(self, value))


@replaces(list.sort)
def _sort(self: list[Any], /, *, key: Function | None = None, reverse: bool = False) -> None:
    list.__setitem__(self, slice(None), sorted(list.__iter__(self), key=key, reverse=reverse))


def _sequence_comparison(base: type, compare: Function) -> Function:
    def method(self: Any, other: Any, /) -> Any:
        if not isinstance(other, base):
            return NotImplemented
        left, right = _elements(self), _elements(other)
        is_equality = compare is operator.eq or compare is operator.ne
        if not (is_equality and base is not tuple and len(left) != len(right)):
            for a, b in zip(left, right, strict=False):
                if not same(a, b):
                    return compare is operator.ne if is_equality else compare(a, b)
        return compare(len(left), len(right))

    return method


for _base, _name in itertools.product((list, tuple, deque), ("eq", "ne", "lt", "le", "gt", "ge")):
    GENERAL[getattr(_base, f"__{_name}__")] = _sequence_comparison(_base, getattr(operator, _name))

GENERAL[list.__repr__] = lambda self: f"[{', '.join(map(repr, _elements(self)))}]"
GENERAL[tuple.__repr__] = lambda self: f"({', '.join(map(repr, _elements(self)))}{',' * (len(self) == 1)})"


GENERAL[dict.__repr__] = lambda self: "{" + ", ".join(f"{key!r}: {value!r}" for key, value in dict.items(self)) + "}"


@generalizes(dict.__eq__)
def _dict_equal(self: dict[Any, Any], other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    return dict.__len__(self) == dict.__len__(other) and all(
        dict.__contains__(other, key) and same(value, dict.get(other, key)) for key, value in dict.items(self)
    )


@generalizes(dict.__ne__)
def _dict_differs(self: dict[Any, Any], other: Any, /) -> Any:
    return not _dict_equal(self, other) if isinstance(other, dict) else NotImplemented


@replaces(dict.__dict__["fromkeys"], OrderedDict.__dict__["fromkeys"])
def _fromkeys(cls: Any, iterable: Iterable[Any], value: Any = None) -> Any:
    mapping = cls()
    for key in iterable:
        mapping[key] = value
    return mapping


def _merged(result: Any, other: Any) -> Any:
    result.update(other)
    return result


DEFAULT[dict.__or__] = lambda self, other: {**self, **other} if isinstance(other, dict) else NotImplemented
DEFAULT[dict.__ror__] = lambda self, other: {**other, **self} if isinstance(other, dict) else NotImplemented
DEFAULT[dict.__ior__] = DEFAULT[OrderedDict.__ior__] = _merged
DEFAULT[OrderedDict.__or__] = lambda self, other: _merged(self.copy(), other)
DEFAULT[OrderedDict.__ror__] = lambda self, other: _merged(type(self)(other), self)
DEFAULT[OrderedDict.copy] = lambda self: _merged(type(self)(), self)
DEFAULT[OrderedDict.__reduce__] = lambda self: (type(self), (), self.__getstate__(), None, iter(self.items()))
DEFAULT[defaultdict.copy] = DEFAULT[defaultdict.__copy__] = lambda self: type(self)(self.default_factory, self)
DEFAULT[defaultdict.__reduce__] = lambda self: (type(self), (self.default_factory,), None, None, iter(self.items()))
DEFAULT[set.__reduce__] = DEFAULT[frozenset.__reduce__] = lambda self: (type(self), (list(self),), self.__getstate__())


@replaces(OrderedDict.__init__, OrderedDict.update)
def _ordered_update(self: Any, other: Any = (), /, **keywords: Any) -> None:
    for key, value in [(key, other[key]) for key in other.keys()] if hasattr(other, "keys") else other:  # noqa: SIM118
        self[key] = value
    for key, value in keywords.items():
        self[key] = value


@replaces(OrderedDict.setdefault)
def _ordered_setdefault(self: Any, key: Any, default: Any = None) -> Any:
    if key in self:
        return self[key]
    self[key] = default
    return default


@replaces(OrderedDict.popitem)
def _ordered_popitem(self: Any, last: bool = True) -> tuple[Any, Any]:
    for key in OrderedDict.__reversed__(self) if last else OrderedDict.__iter__(self):
        return key, OrderedDict.pop(self, key)
    raise KeyError("dictionary is empty")


@replaces(collections._count_elements)  # type: ignore[attr-defined]
def _count_elements(counts: Any, iterable: Iterable[Any], /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@replaces(defaultdict.__init__)
def _defaultdict_init(self: Any, factory: Function | None = None, /, *args: Any, **kwargs: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    self.default_factory = factory
    dict.__init__(self, *args, **kwargs)


@replaces(defaultdict.__missing__)
def _defaultdict_missing(self: Any, key: Any, /) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    self[key] = value = self.default_factory()
    return value
