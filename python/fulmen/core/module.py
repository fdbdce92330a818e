"""Where Thunder keeps `ThunderModule`."""

from fulmen._module import ThunderModule

__all__ = ["ThunderModule"]
