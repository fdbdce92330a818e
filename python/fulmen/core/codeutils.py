"""The signature of a trace that is put together by hand."""

import dataclasses
from typing import Any

__all__ = ["SigInfo"]


@dataclasses.dataclass
class SigInfo:
    """The function's name, and a `(name, default)` pair for each of its parameters, which names a proxy."""

    name: str
    args: list[tuple[str, Any]] = dataclasses.field(default_factory=list)
