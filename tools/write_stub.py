"""Writes the type stub of the extension, which must be built. Run it after changing `src/bindings`."""

import re
import subprocess
import sys
from pathlib import Path

from nanobind.stubgen import StubGen

from fulmen import _C

STUB = Path(__file__).resolve().parents[1] / "python" / "fulmen" / "_C.pyi"
HEAD = """# Written by tools/write_stub.py.
import enum
from collections.abc import Sequence
from typing import Any, overload

_inspection: Any
_interpreter: Any

"""


def stub_text() -> str:
    generator = StubGen(_C, include_private=True, include_docstrings=False)
    generator.put(_C)
    text = generator.get()
    text = text[re.search(r"^(class|def) ", text, re.MULTILINE).start() :]
    text = re.sub(r"^(class SymbolicNode:)\n(.*?)^(?=\S)", r"\1 ...\n", text, flags=re.M | re.S)  # Only torch calls it.
    text = re.sub(r"\bobject\b", "Any", text)  # nanobind says `object` of what C++ holds as it is.
    text = re.sub(r"(\*args|\*\*kwargs)(?=[,)])", r"\1: Any", text).replace("): ...", ") -> Any: ...")
    text = re.sub(r"(def __eq__\(self, arg: )\w+", r"\1object", text)
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(ruff, input=HEAD + text, text=True, capture_output=True, check=True).stdout


if __name__ == "__main__":
    STUB.write_text(stub_text())
