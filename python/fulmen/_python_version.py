"""Refuses a Python whose bytecode the interpreter cannot read, before the extension is loaded."""

import sys

if sys.implementation.name != "cpython" or not (3, 11) <= sys.version_info[:2] <= (3, 14):
    _found = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
    raise ImportError(f"Fulmen reads the bytecode of CPython 3.11 to 3.14, and this is {_found}")
