"""The tables of stand-ins, and the decorators that fill them."""

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]

DEFAULT: dict[Any, Function] = {}
GENERAL: dict[Any, Function] = {}

MISSING: Any = object()


def replaces(*originals: Any, table: dict[Any, Function] = DEFAULT) -> Callable[[Function], Function]:
    def register(stand_in: Function) -> Function:
        table.update(dict.fromkeys(originals, stand_in))
        return stand_in

    return register


def generalizes(*originals: Any) -> Callable[[Function], Function]:
    return replaces(*originals, table=GENERAL)


def resumable(stand_in: Function) -> Function:
    """Marks one whose rest can run for real from any point, as all those of this package can."""
    vars(stand_in)["is_resumable"] = True
    return stand_in


def same(left: Any, right: Any) -> bool:
    return left is right or bool(left == right)
