"""Python stand-ins for C code that calls back into the program. The interpreter runs these in its place.

`DEFAULT` always applies. `GENERAL` applies when an argument holds a tensor or an instance of a Python class;
on plain data the C original runs instead.
"""

from fulmen._lookasides import containers, functional, functions, intrinsics, objects
from fulmen._lookasides.tables import DEFAULT, GENERAL

__all__ = ["DEFAULT", "GENERAL", "containers", "functional", "functions", "intrinsics", "objects"]
