"""Traces, symbols and proxies, and the base classes of what users write."""

from fulmen._lazy import submodule_getter as _submodule_getter

__getattr__ = _submodule_getter(__name__)
