"""The built-in executors that are written in Python, and passes for transforms."""

from fulmen._lazy import submodule_getter as _submodule_getter

__getattr__ = _submodule_getter(__name__)
