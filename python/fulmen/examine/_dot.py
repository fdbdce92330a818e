"""A trace as a graph for Graphviz."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from fulmen._trace import op_facts
from fulmen._trace.op_facts import Layout


class Dot:
    """A graph in the DOT language, in `source`. Drawing it takes Graphviz's `dot` program."""

    def __init__(self, source: str) -> None:
        self.source = source

    def save(self, filename: str | os.PathLike[str] = "trace.gv") -> str:
        Path(filename).write_text(self.source, encoding="utf-8")
        return os.fspath(filename)

    def pipe(self, format: str = "pdf") -> bytes:
        """The drawing."""
        if shutil.which("dot") is None:
            raise RuntimeError("drawing a graph takes Graphviz's `dot`, which is not on the PATH")
        done = subprocess.run(["dot", f"-T{format}"], input=self.source.encode(), capture_output=True, check=False)
        if done.returncode:
            raise RuntimeError(f"dot failed: {done.stderr.decode(errors='replace').strip()}")
        return done.stdout

    def render(self, filename: str | os.PathLike[str] = "trace", *, format: str = "pdf") -> str:
        """Draw it into `filename.format`, and return that path."""
        path = f"{os.fspath(filename)}.{format}"
        Path(path).write_bytes(self.pipe(format))
        return path

    def _repr_svg_(self) -> str | None:
        return self.pipe("svg").decode() if shutil.which("dot") else None

    def __repr__(self) -> str:
        return self.source


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def make_trace_dot(trace: Any, show_metadata: bool = False) -> Dot:
    """A node for each input, op and result, and an edge for each tensor. `show_metadata` adds types to the edges."""
    lines = [
        "digraph trace {",
        '  node [shape=box, fontname="sans-serif"]',
        '  edge [fontname="sans-serif", fontsize=10]',
    ]
    makers: dict[str, int] = {}

    def add(label: list[str], style: str, reads: list[Layout], makes: list[Layout]) -> None:
        node = len(lines)
        lines.append(f"  n{node} [label={_quoted(*label)}{style}]")
        for name, text in {tensor.name: tensor.text for tensor in reads}.items():
            lines.append(f"  n{makers[name]} -> n{node} [label={_quoted(name, *[text] * show_metadata)}]")
        makers.update((tensor.name, node) for tensor in makes)

    for segment in op_facts.segments_of(trace):
        for tensor in op_facts.inputs(segment):
            if tensor.name not in makers:
                add([tensor.name], ", shape=ellipse", [], [tensor])
        for op in segment.ops:
            label = [op.name, ", ".join(op_facts.operations_of(op))] if op.is_fusion else [op.name]
            label += [f"{Path(file).name}:{line}" for file, line in op_facts.places_of(op)]
            style = ', style=filled, fillcolor="#ffe9b3"' if op.is_fusion else ""
            add(label, style, op_facts.operands(op), op_facts.results(op))
        add(["return"], ", shape=ellipse", op_facts.outputs(segment), [])
    return Dot("\n".join([*lines, "}\n"]))
