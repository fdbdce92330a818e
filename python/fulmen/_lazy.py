"""Submodules that are imported when they are first named."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any


def submodule_getter(package: str) -> Callable[[str], Any]:
    """A package's `__getattr__`."""

    def get(name: str) -> Any:
        if name.startswith("_") or not name.isidentifier() or importlib.util.find_spec(f"{package}.{name}") is None:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return get
