"""Python stand-ins for C code that calls back into the program. The interpreter runs these in its place.

`DEFAULT` always applies. `GENERAL` applies when an argument holds a tensor or an instance of a Python class;
on plain data the C original runs instead.
"""

import builtins
import collections
import copyreg
import functools
import itertools
import math
import operator
import os
import string
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Function = Callable[..., Any]

DEFAULT: dict[Any, Function] = {}
GENERAL: dict[Any, Function] = {}

_MISSING: Any = object()


def _replaces(*originals: Any, table: dict[Any, Function] = DEFAULT) -> Callable[[Function], Function]:
    def register(stand_in: Function) -> Function:
        table.update(dict.fromkeys(originals, stand_in))
        return stand_in

    return register


def _generalizes(*originals: Any) -> Callable[[Function], Function]:
    return _replaces(*originals, table=GENERAL)


# The interpreter calls these by name, or models them.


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
        if _same(item, sentinel):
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


# Built-in functions.


def _same(left: Any, right: Any) -> bool:
    return left is right or bool(left == right)


@_replaces(any)
def _any(iterable: Iterable[Any], /) -> bool:
    for item in iterable:  # noqa: SIM110
        if item:
            return True
    return False


@_replaces(all)
def _all(iterable: Iterable[Any], /) -> bool:
    for item in iterable:  # noqa: SIM110
        if not item:
            return False
    return True


@_replaces(sum)
def _sum(iterable: Iterable[Any], /, start: Any = 0) -> Any:
    return plain_sum(list(iterable), start)


@_generalizes(plain_sum)
def _general_sum(items: list[Any], start: Any) -> Any:
    for item in items:
        start = start + item
    return start


@_replaces(math.prod)
def _prod(iterable: Iterable[Any], /, *, start: Any = 1) -> Any:
    for item in iterable:
        start = start * item
    return start


def _extreme(original: Function, beats: Function) -> Function:
    def choose(*args: Any, key: Function | None = None, default: Any = _MISSING) -> Any:
        if not args or (len(args) > 1 and default is not _MISSING):
            raise TypeError(f"{original.__name__} expected an iterable, or several values and no default")
        best = best_key = _MISSING
        for item in args[0] if len(args) == 1 else args:
            item_key = item if key is None else key(item)
            if best is _MISSING or beats(item_key, best_key):
                best, best_key = item, item_key
        if best is _MISSING:
            return original(()) if default is _MISSING else default
        return best

    return choose


GENERAL[min] = _extreme(min, operator.lt)
GENERAL[max] = _extreme(max, operator.gt)


@_replaces(sorted)
def _sorted(iterable: Iterable[Any], /, *, key: Function | None = None, reverse: bool = False) -> list[Any]:
    items = list(iterable)
    keys = items.copy() if key is None else [key(item) for item in items]
    if not reverse:
        return [items[index] for index in sorted_order(keys)]
    return [items[-1 - index] for index in sorted_order(keys[::-1])][::-1]


@_generalizes(sorted_order)
def _general_order(keys: list[Any]) -> list[int]:
    order: list[int] = []
    for index, key in enumerate(keys):
        low, high = 0, index
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if key < keys[order[middle]] else (middle + 1, high)
        order.insert(low, index)
    return order


@_replaces(filter)
def _filter(function: Function | None, iterable: Iterable[Any], /) -> Iterator[Any]:
    return (item for item in iterable if (item if function is None else function(item)))


@_replaces(reversed)
def _reversed(sequence: Any, /) -> Iterator[Any]:
    kind = type(sequence)
    method = getattr(kind, "__reversed__", _MISSING)
    if method is None or (method is _MISSING and not hasattr(kind, "__getitem__")):
        raise TypeError(f"'{kind.__name__}' object is not reversible")
    if method is _MISSING:
        return (sequence[index] for index in range(len(sequence) - 1, -1, -1))
    return method(sequence)


@_replaces(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return base**exp if mod is None else type(base).__pow__(base, exp, mod)


@_replaces(divmod)
def _divmod(left: Any, right: Any, /) -> Any:
    for name, first, second in (("__divmod__", left, right), ("__rdivmod__", right, left)):
        method = getattr(type(first), name, None)
        if method is not None and (result := method(first, second)) is not NotImplemented:
            return result
    raise TypeError(f"unsupported operand type(s) for divmod(): '{type(left).__name__}' and '{type(right).__name__}'")


@_replaces(type.__dict__["__dir__"])
def _class_dir(cls: type, /) -> list[str]:
    return list({name: None for base in cls.__mro__ for name in base.__dict__})


@_replaces(object.__dir__)
def _object_dir(value: Any, /) -> list[str]:
    return list(dict.fromkeys([*getattr(value, "__dict__", ()), *_class_dir(value.__class__)]))


@_replaces(types.ModuleType.__dir__)
def _module_dir(module: types.ModuleType, /) -> list[str]:
    names = module.__dict__
    return names["__dir__"]() if "__dir__" in names else list(names)


@_replaces(builtins.__build_class__)
def _build_class(body: Function, name: str, /, *bases: Any, **keywords: Any) -> Any:
    resolved = types.resolve_bases(bases)
    metaclass, namespace, keywords = types.prepare_class(name, resolved, keywords)
    run_class_body(body, namespace)
    if resolved is not bases:
        namespace["__orig_bases__"] = bases
    return metaclass(name, resolved, namespace, **keywords)


# Descriptors and objects.


@_replaces(property.__set__)
def _property_set(self: property, instance: Any, value: Any, /) -> None:
    if self.fset is None:
        return _no_accessor(self, instance, "setter")
    self.fset(instance, value)


@_replaces(property.__delete__)
def _property_delete(self: property, instance: Any, /) -> None:
    if self.fdel is None:
        return _no_accessor(self, instance, "deleter")
    self.fdel(instance)


def _no_accessor(self: property, instance: Any, kind: str) -> None:
    name = getattr(self.fget, "__name__", "")
    raise AttributeError(f"property {name!r} of {type(instance).__qualname__!r} object has no {kind}")


DEFAULT[property.getter] = lambda self, function: type(self)(function, self.fset, self.fdel)
DEFAULT[property.setter] = lambda self, function: type(self)(self.fget, function, self.fdel)
DEFAULT[property.deleter] = lambda self, function: type(self)(self.fget, self.fset, function)
DEFAULT[staticmethod.__call__] = lambda self, /, *args, **kwargs: self.__func__(*args, **kwargs)
DEFAULT[types.GenericAlias.__call__] = lambda self, /, *args, **kwargs: self.__origin__(*args, **kwargs)
DEFAULT[types.SimpleNamespace.__init__] = lambda self, /, *args, **kwargs: self.__dict__.update(*args, **kwargs)
DEFAULT[os.fspath] = lambda path: path if isinstance(path, (str, bytes)) else type(path).__fspath__(path)


@_replaces(functools.cached_property.__get__)
def _cached_property_get(self: Any, instance: Any, owner: type | None = None) -> Any:
    """Leaves out the lock that Python 3.11 takes here."""
    if instance is None:
        return self
    if self.attrname not in instance.__dict__:
        instance.__dict__[self.attrname] = self.func(instance)
    return instance.__dict__[self.attrname]


GENERAL[str.format] = lambda self, /, *args, **kwargs: string.Formatter().vformat(self, args, kwargs)
GENERAL[str.format_map] = lambda self, mapping, /: string.Formatter().vformat(self, (), mapping)


@_replaces(object.__getstate__)
def _getstate(self: Any, /) -> Any:
    state = getattr(self, "__dict__", None) or None
    slots = {name: getattr(self, name) for name in _slot_names(type(self)) if hasattr(self, name)}
    return (state, slots) if slots else state


def _slot_names(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if "__slots__" in base.__dict__:
            yield from (name for name, value in base.__dict__.items() if type(value) is types.MemberDescriptorType)


@_replaces(object.__reduce_ex__)
def _reduce_ex(self: Any, protocol: int, /) -> Any:
    cls: Any = type(self)
    if cls.__reduce__ is not object.__reduce__:
        return self.__reduce__()
    if hasattr(cls, "__getnewargs_ex__"):
        args, kwargs = self.__getnewargs_ex__()
    else:
        args, kwargs = self.__getnewargs__() if hasattr(cls, "__getnewargs__") else (), {}
    return (
        copyreg.__newobj_ex__ if kwargs else copyreg.__newobj__,  # type: ignore[attr-defined]
        (cls, args, kwargs) if kwargs else (cls, *args),
        self.__getstate__(),
        iter(self) if isinstance(self, list) else None,
        iter(self.items()) if isinstance(self, dict) else None,
    )


# Sequences.


def _elements(sequence: Any) -> list[Any]:
    base = list if isinstance(sequence, list) else tuple if isinstance(sequence, tuple) else deque
    return list(base.__iter__(sequence))


@_generalizes(list.__contains__, tuple.__contains__, deque.__contains__)
def _contains(self: Any, value: Any, /) -> bool:
    return any(_same(item, value) for item in _elements(self))


@_generalizes(list.count, tuple.count, deque.count)
def _count(self: Any, value: Any, /) -> int:
    return len([item for item in _elements(self) if _same(item, value)])


@_generalizes(list.index, tuple.index, deque.index)
def _index(self: Any, value: Any, start: int = 0, stop: int | None = None, /) -> int:
    for index, item in list(enumerate(_elements(self)))[start:stop]:
        if _same(item, value):
            return index
    raise ValueError(f"{type(self).__name__}.index(x): x not in {type(self).__name__}")


@_replaces(list.remove, deque.remove)
def _remove(self: Any, value: Any, /) -> None:
    base: Any = list if isinstance(self, list) else deque
    if not base.__contains__(self, value):
        raise ValueError(f"{base.__name__}.remove(x): x not in {base.__name__}")
    base.__delitem__(self, base.index(self, value))


@_replaces(list.sort)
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
                if not _same(a, b):
                    return compare is operator.ne if is_equality else compare(a, b)
        return compare(len(left), len(right))

    return method


for _base, _name in itertools.product((list, tuple, deque), ("eq", "ne", "lt", "le", "gt", "ge")):
    GENERAL[getattr(_base, f"__{_name}__")] = _sequence_comparison(_base, getattr(operator, _name))

GENERAL[list.__repr__] = lambda self: f"[{', '.join(map(repr, _elements(self)))}]"
GENERAL[tuple.__repr__] = lambda self: f"({', '.join(map(repr, _elements(self)))}{',' * (len(self) == 1)})"


# Mappings.

GENERAL[dict.__repr__] = lambda self: "{" + ", ".join(f"{key!r}: {value!r}" for key, value in dict.items(self)) + "}"


@_generalizes(dict.__eq__)
def _dict_equal(self: dict[Any, Any], other: Any, /) -> Any:
    if not isinstance(other, dict):
        return NotImplemented
    return dict.__len__(self) == dict.__len__(other) and all(
        dict.__contains__(other, key) and _same(value, dict.get(other, key)) for key, value in dict.items(self)
    )


@_generalizes(dict.__ne__)
def _dict_differs(self: dict[Any, Any], other: Any, /) -> Any:
    return not _dict_equal(self, other) if isinstance(other, dict) else NotImplemented


@_replaces(dict.__dict__["fromkeys"], OrderedDict.__dict__["fromkeys"])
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


@_replaces(OrderedDict.__init__, OrderedDict.update)
def _ordered_update(self: Any, other: Any = (), /, **keywords: Any) -> None:
    for key, value in [(key, other[key]) for key in other.keys()] if hasattr(other, "keys") else other:  # noqa: SIM118
        self[key] = value
    for key, value in keywords.items():
        self[key] = value


@_replaces(OrderedDict.setdefault)
def _ordered_setdefault(self: Any, key: Any, default: Any = None) -> Any:
    if key in self:
        return self[key]
    self[key] = default
    return default


@_replaces(OrderedDict.popitem)
def _ordered_popitem(self: Any, last: bool = True) -> tuple[Any, Any]:
    for key in OrderedDict.__reversed__(self) if last else OrderedDict.__iter__(self):
        return key, OrderedDict.pop(self, key)
    raise KeyError("dictionary is empty")


@_replaces(collections._count_elements)  # type: ignore[attr-defined]
def _count_elements(counts: Any, iterable: Iterable[Any], /) -> None:
    for item in iterable:
        counts[item] = counts.get(item, 0) + 1


@_replaces(defaultdict.__init__)
def _defaultdict_init(self: Any, factory: Function | None = None, /, *args: Any, **kwargs: Any) -> None:
    if factory is not None and not callable(factory):
        raise TypeError("first argument must be callable or None")
    self.default_factory = factory
    dict.__init__(self, *args, **kwargs)


@_replaces(defaultdict.__missing__)
def _defaultdict_missing(self: Any, key: Any, /) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    self[key] = value = self.default_factory()
    return value


# functools, itertools and operator.


@_replaces(functools.partial.__call__)
def _partial_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    rest = iter(args)
    placeholder = getattr(functools, "Placeholder", _MISSING)
    bound = [next(rest) if value is placeholder else value for value in self.args]
    return self.func(*bound, *rest, **{**self.keywords, **kwargs})


@_replaces(functools.reduce)
def _reduce(function: Function, iterable: Iterable[Any], /, initial: Any = _MISSING) -> Any:
    for item in iterable:
        initial = item if initial is _MISSING else function(initial, item)
    if initial is _MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    return initial


@_replaces(functools.cmp_to_key)
def _cmp_to_key(mycmp: Function) -> Function:
    return lambda value: _ComparedBy(mycmp, value)


class _ComparedBy:
    def __init__(self, compare: Function, obj: Any) -> None:
        self.compare, self.obj = compare, obj

    def __lt__(self, other: "_ComparedBy") -> Any:
        return self.compare(self.obj, other.obj) < 0

    def __gt__(self, other: "_ComparedBy") -> Any:
        return self.compare(self.obj, other.obj) > 0


@_replaces(itertools.accumulate)
def _accumulate(iterable: Iterable[Any], func: Function | None = None, *, initial: Any = None) -> Iterator[Any]:
    total = _MISSING
    for item in iterable if initial is None else itertools.chain([initial], iterable):
        total = item if total is _MISSING else total + item if func is None else func(total, item)
        yield total


@_replaces(itertools.takewhile)
def _takewhile(predicate: Function, iterable: Iterable[Any], /) -> Iterator[Any]:
    for item in iterable:
        if not predicate(item):
            return
        yield item


@_replaces(itertools.dropwhile)
def _dropwhile(predicate: Function, iterable: Iterable[Any], /) -> Iterator[Any]:
    dropping = True
    for item in iterable:
        dropping = dropping and bool(predicate(item))
        if not dropping:
            yield item


@_replaces(itertools.groupby)
def _groupby(iterable: Iterable[Any], key: Function | None = None) -> Iterator[tuple[Any, Iterator[Any]]]:
    keyed = ((item if key is None else key(item), item) for item in iterable)
    ahead = next(keyed, None)
    current_group = 0

    def group(number: int, label: Any) -> Iterator[Any]:
        nonlocal ahead
        while number == current_group and ahead is not None and _same(ahead[0], label):
            yield ahead[1]
            if number == current_group:
                ahead = next(keyed, None)

    while ahead is not None:
        label = ahead[0]
        yield label, group(current_group, label)
        current_group += 1
        while ahead is not None and _same(ahead[0], label):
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


@_replaces(operator.itemgetter.__call__)
def _get_items(self: Any, container: Any, /) -> Any:
    values = tuple(container[key] for key in getter_arguments(self))
    return values[0] if len(values) == 1 else values


@_replaces(operator.attrgetter.__call__)
def _get_attributes(self: Any, value: Any, /) -> Any:
    values = tuple(functools.reduce(getattr, path.split("."), value) for path in getter_arguments(self))
    return values[0] if len(values) == 1 else values


DEFAULT[operator.methodcaller] = lambda name, /, *args, **kwargs: lambda value: getattr(value, name)(*args, **kwargs)
