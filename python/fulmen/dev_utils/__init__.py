"""Tools for developers."""

from fulmen.dev_utils import benchmark

__all__ = ["benchmark"]
