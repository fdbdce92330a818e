"""A user's replacement for a function."""

import dataclasses
import types
from collections.abc import Callable
from typing import Any


@dataclasses.dataclass(frozen=True)
class Lookaside:
    """Has the interpreter run `replace_with` wherever the program calls `fn`."""

    fn: Callable[..., Any]
    replace_with: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.fn) or not callable(self.replace_with):
            raise TypeError(f"a Lookaside takes two callables, not {self.fn!r} and {self.replace_with!r}")
        if isinstance(self.fn, types.MethodType):
            raise TypeError(f"a Lookaside replaces a class's function, not one object's method: {self.fn!r}")
