"""Writing and registering executors."""

from collections.abc import Sequence as _Sequence
from typing import TypeVar as _TypeVar

from fulmen import _executors
from fulmen.extend import _symbols as _symbols  # `Symbol(...)` makes its class.
from fulmen.extend._executor import Executor
from fulmen.extend._executor import registered as _registered
from fulmen.extend._fusion import FusionExecutor, Region
from fulmen.extend._operators import OperatorExecutor, OpTags, TemporaryExecutor

__all__ = [
    "Executor",
    "FusionExecutor",
    "OpTags",
    "OperatorExecutor",
    "Region",
    "TemporaryExecutor",
    "add_always_executor",
    "add_default_executor",
    "deregister_executor",
    "get_all_executors",
    "get_always_executors",
    "get_default_executors",
    "get_executor",
    "register_executor",
    "remove_always_executor",
    "remove_default_executor",
    "set_always_executors",
    "set_default_executors",
]

_E = _TypeVar("_E", bound=Executor)


def register_executor(ex: _E) -> _E:
    """Make it available by its name, in place of any other executor of that name."""
    if not isinstance(ex, Executor):
        raise TypeError(f"expected an Executor, not {ex!r}")
    _registered.add(ex.name, ex)
    return ex


def deregister_executor(ex: Executor | str) -> None:
    """Forget its name, and take it off both lists."""
    found = get_executor(ex) if isinstance(ex, str) else ex
    if found is not None:
        remove_default_executor(found)
        remove_always_executor(found)
        _registered.entries = {name: each for name, each in _registered.entries.items() if each is not found}


def get_executor(name: str) -> Executor | None:
    return _registered.find(name)


def get_all_executors() -> tuple[Executor, ...]:
    return tuple(dict.fromkeys(_registered.entries.values()))


def get_default_executors() -> tuple[Executor, ...]:
    """Those of a compilation that names none."""
    return _executors.defaults


def set_default_executors(executors: _Sequence[Executor | str]) -> None:
    _executors.defaults = _executors.checked(executors)


def add_default_executor(ex: Executor | str) -> tuple[Executor, ...]:
    """Put it first."""
    set_default_executors([ex, *_executors.defaults])
    return _executors.defaults


def remove_default_executor(ex: Executor | str) -> tuple[Executor, ...]:
    set_default_executors([each for each in _executors.defaults if ex not in (each, each.name)])
    return _executors.defaults


def get_always_executors() -> tuple[Executor, ...]:
    """Those that join every compilation."""
    return _executors.always


def set_always_executors(executors: _Sequence[Executor | str]) -> None:
    _executors.always = _executors.checked(executors)


def add_always_executor(ex: Executor | str) -> tuple[Executor, ...]:
    set_always_executors([ex, *_executors.always])
    return _executors.always


def remove_always_executor(ex: Executor | str) -> tuple[Executor, ...]:
    set_always_executors([each for each in _executors.always if ex not in (each, each.name)])
    return _executors.always
