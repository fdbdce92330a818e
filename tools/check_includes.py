"""Checks that includes under src/ point one way, and that the compiler proper is free of Python."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# A folder may include itself and the folders before it.
CORE = ("base", "symbolic", "ir", "ops", "passes", "loops", "codegen", "kernels", "fusion", "runtime", "executors")
LAYERS = (*CORE, "torch", "interpreter", "driver", "bindings")

INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)[">]')
PYTHON_HEADER = re.compile(
    r"(nanobind|pybind11|cpython|internal|python3[.\d]*)/|(Python|frameobject|opcode|structmember)\.h$"
)


def objection(layer: str, header: str, quoted: bool) -> str | None:
    """Why a file in `layer` may not include `header`, if it may not."""
    parts = PurePosixPath(header).parts
    if PYTHON_HEADER.match(header):
        return f"{layer}/ must build without Python" if layer in CORE else None
    if ".." in parts or (quoted and parts[0] not in LAYERS):
        return "name it by its path from src/"
    if parts[0] in LAYERS[LAYERS.index(layer) + 1 :]:
        return f"{layer}/ must not depend on {parts[0]}/"
    return None


def violations(source_root: Path) -> Iterator[str]:
    for path in sorted(source_root.rglob("*")):
        if path.suffix not in {".h", ".cpp", ".cu", ".cuh", ".inc"}:
            continue
        layer = path.relative_to(source_root).parts[0]
        if layer not in LAYERS:
            yield f"{path}: is in none of the folders {', '.join(LAYERS)}"
            continue
        for number, line in enumerate(path.read_text().splitlines(), start=1):
            if (match := INCLUDE.match(line)) and (reason := objection(layer, match[2], quoted=match[1] == '"')):
                yield f"{path}:{number}: includes {match[2]}: {reason}"


if __name__ == "__main__":
    root = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).resolve().parents[1] / "src"
    sys.exit("\n".join(violations(root)) or None)
