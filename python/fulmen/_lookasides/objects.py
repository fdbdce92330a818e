"""Stand-ins for the methods of descriptors, strings and `object`."""

import copyreg
import functools
import os
import string
import types
from collections.abc import Iterator
from typing import Any

from fulmen._lookasides.tables import DEFAULT, GENERAL, replaces


@replaces(property.__set__)
def _property_set(self: property, instance: Any, value: Any, /) -> None:
    if self.fset is None:
        return _no_accessor(self, instance, "setter")
    self.fset(instance, value)


@replaces(property.__delete__)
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


@replaces(functools.cached_property.__get__)
def _cached_property_get(self: Any, instance: Any, owner: type | None = None) -> Any:
    """Leaves out the lock that Python 3.11 takes here."""
    if instance is None:
        return self
    if self.attrname not in instance.__dict__:
        instance.__dict__[self.attrname] = self.func(instance)
    return instance.__dict__[self.attrname]


GENERAL[str.format] = lambda self, /, *args, **kwargs: string.Formatter().vformat(self, args, kwargs)
GENERAL[str.format_map] = lambda self, mapping, /: string.Formatter().vformat(self, (), mapping)


@replaces(object.__getstate__)
def _getstate(self: Any, /) -> Any:
    state = getattr(self, "__dict__", None) or None
    slots = {name: getattr(self, name) for name in _slot_names(type(self)) if hasattr(self, name)}
    return (state, slots) if slots else state


def _slot_names(cls: type) -> Iterator[str]:
    for base in cls.__mro__:
        if "__slots__" in base.__dict__:
            yield from (name for name, value in base.__dict__.items() if type(value) is types.MemberDescriptorType)


@replaces(object.__reduce_ex__)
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
