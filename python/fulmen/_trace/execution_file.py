"""A file that holds executed traces as Python, and whose edits are what runs."""

import hashlib
import inspect
import linecache
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fulmen._trace.op_facts import inputs, leaves, outputs, segments_of
from fulmen._trace.traces import Trace

_HEADER = """\
# Fulmen adds each trace that it compiles to this file, and runs what it finds here on every call. Edit freely, but
# keep each function's name, parameters and results. Delete a function to get Fulmen's version back.
"""

_path: Path | None = None
_lock = threading.Lock()


def set_execution_callback_file(path: str | os.PathLike[str] | None) -> None:
    """Write every trace that is compiled from now on to this Python file, and run the file's version of it.

    Edits take effect on the next call, and are kept for later processes. None turns this off for later compilations.
    """
    global _path
    chosen = None if path is None else Path(path).expanduser().absolute()
    if chosen is not None:
        with chosen.open("a", encoding="utf-8") as file:
            if file.tell() == 0:
                file.write(_HEADER)
    _path = chosen


def is_set() -> bool:
    return _path is not None


def _fingerprint(segment: Any) -> str:
    """Unchanged when the program only moves to other lines."""
    lines = [f"{layout.name} {layout.text}" for layout in inputs(segment) + outputs(segment)]
    lines += [*map(str, segment.ops), *map(str, leaves(segment.ops))]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:10]


class _EditedTrace:
    def __init__(self, trace: Trace, path: Path) -> None:
        (segment,) = segments_of(trace)
        original = inspect.unwrap(trace.python_callable())
        self._path = path
        self._name = f"{segment.name}_{_fingerprint(segment)}"
        self._source = re.sub(r"^def \w+", f"def {self._name}", trace.python(), count=1, flags=re.MULTILINE)
        self._globals = original.__globals__
        self._symbols = inspect.getfullargspec(original).kwonlyargs
        self._result_count = len(outputs(segment))
        self._loaded: tuple[str, Callable[..., Any]] | None = None

    def _current(self) -> Callable[..., Any]:
        with _lock:
            text = self._path.read_text(encoding="utf-8") if self._path.exists() else _HEADER
            if not re.search(rf"^def {self._name}\b", text, re.MULTILINE):
                text += f"\n\n{self._source}"
                self._path.write_text(text, encoding="utf-8")
        if self._loaded is None or self._loaded[0] != text:
            linecache.checkcache(str(self._path))
            namespace = dict(self._globals)
            exec(compile(text, str(self._path), "exec"), namespace)
            self._loaded = text, namespace[self._name]
        return self._loaded[1]

    def __call__(self, tensors: list[Any], symbols: dict[str, Any]) -> list[Any]:
        results = self._current()(*tensors, **{name: symbols[name] for name in self._symbols})
        if not isinstance(results, tuple | list) or len(results) != self._result_count:
            raise TypeError(f"{self._name} in {self._path} must return a tuple of {self._result_count} tensors")
        return list(results)


def edited_version(trace: Trace) -> _EditedTrace | None:
    """None if no file is set, or the trace computes nothing."""
    return _EditedTrace(trace, _path) if _path is not None and segments_of(trace)[0].ops else None
