"""Users' hooks on parameters, which must wait until a gradient is whole and averaged."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fulmen._autograd.engine import RealHook
from fulmen._pytorch import private


def _held(hook: Callable[..., Any], *args: object) -> None:
    """Keeps a hook's place in its table, so that its handle still removes it."""


def _is_own(hook: object) -> bool:
    return isinstance(hook, RealHook) and hook.func is not _held


def has_users_hooks(table: dict[int, Any] | None) -> bool:
    return table is not None and not all(map(_is_own, table.values()))


def take_over(table: dict[int, Any] | None) -> list[Callable[..., Any]]:
    """Gives the user's hooks in that table, which autograd no longer calls."""
    if not table:
        return []
    table.update({key: RealHook(_held, hook) for key, hook in table.items() if not isinstance(hook, RealHook)})
    return [hook.args[0] for hook in table.values() if not _is_own(hook)]


def put_first(table: dict[int, Any], key: int) -> None:
    """Autograd does not follow `move_to_end`."""
    entries = {key: table[key]} | dict(table)
    table.clear()
    table.update(entries)


def carry_over(old: Tensor, new: Tensor) -> None:
    """The tables themselves, without Fulmen's own hooks, which are registered anew."""
    tables = private.gradient_hooks(old)
    for table in filter(None, tables):
        for key in [key for key, hook in table.items() if _is_own(hook)]:
            del table[key]
    private.set_gradient_hooks(new, *tables)
