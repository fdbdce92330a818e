"""The plugin "profile"."""

import os
import threading
import time
import weakref
from pathlib import Path
from typing import Any

import torch

from fulmen._tools.compile_data import compile_data
from fulmen._tools.tables import format_seconds, format_table
from fulmen._trace import op_facts
from fulmen.core.recipe import Plugin, PluginPolicy
from fulmen.core.transform_common import Transform
from fulmen.plugins._html_report import render
from fulmen.plugins._timings import LastRun, Row, Span, bytes_moved, describe

_MOST_LISTED = 4


class _Stopwatch:
    """On a GPU it reads the stream's clock, and marks a range for NVTX."""

    def __init__(self, name: str, gpu: torch.device | None) -> None:
        self._stream = torch.cuda.current_stream(gpu) if gpu is not None else None
        if self._stream is not None:
            torch.cuda.nvtx.range_push(name)
        self._start = self._stop = self._now()

    def _now(self) -> Any:
        if self._stream is None:
            return time.perf_counter()
        return self._stream.record_event(torch.cuda.Event(enable_timing=True))

    def stop(self) -> None:
        self._stop = self._now()
        if self._stream is not None:
            torch.cuda.nvtx.range_pop()

    def seconds(self) -> float:
        if self._stream is None:
            return float(self._stop - self._start)
        self._stop.synchronize()
        return float(self._start.elapsed_time(self._stop)) / 1e3


def _shortened(items: list[str]) -> str:
    rest = len(items) - _MOST_LISTED
    return ", ".join(items) if rest <= 1 else f"{', '.join(items[:_MOST_LISTED])} and {rest} more"


class Profile(Plugin, Transform):
    """Times each kernel and library call of compiled code, forward and backward. Print it for a table."""

    policy = PluginPolicy.POST  # Its hooks are the nearest to each op.
    changes_results = False

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()
        self._rows: dict[tuple[Any, ...], Row] = {}
        self._rows_of_ops: dict[Any, tuple[Row, torch.device | None]] = {}
        self._last_runs: dict[Any, LastRun] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @classmethod
    def of(cls, compiled: Any) -> "Profile":
        """The instance that `plugins="profile"` made for a compiled callable."""
        data = compile_data(compiled)
        for transform in data.transforms if data else ():
            if isinstance(transform, cls):
                return transform
        raise TypeError('expected the result of fulmen.compile(..., plugins="profile")')

    @property
    def rows(self) -> list[Row]:
        """One for each kernel or library call that has run, the slowest first."""
        with self._lock:
            return sorted((row for row in self._rows.values() if row.calls), key=lambda row: -row.seconds)

    def reset(self) -> None:
        """Forget the calls so far, such as those that warmed up."""
        with self._lock:
            self._rows, self._rows_of_ops, self._last_runs = {}, {}, {}

    def table(self, limit: int | None = 30) -> str:
        """The slowest `limit` rows as text."""
        rows = self.rows
        if not rows:
            return "No compiled code has run."
        total = sum(row.seconds for row in rows) or 1
        cells = [("Kernel", "Pass", "Calls", "Total", "Share", "Mean", "GB/s", "Operations", "Lines")]
        cells += [
            (
                row.name,
                row.direction,
                str(row.calls),
                format_seconds(row.seconds),
                f"{row.seconds / total:.1%}",
                format_seconds(row.seconds / row.calls),
                f"{row.bandwidth / 1e9:.1f}",
                _shortened(list(row.operations)),
                _shortened([f"{Path(file).name}:{line}" for file, line in row.lines]),
            )
            for row in rows[:limit]
        ]
        rest = rows[len(cells) - 1 :]
        more = f"\nand {len(rest)} more, which take {sum(row.seconds for row in rest) / total:.1%}" if rest else ""
        return format_table(cells, range(2, 7)) + more

    def save_html(self, path: str | os.PathLike[str], title: str = "Fulmen profile") -> None:
        """Write one page with the table, a timeline, the kernels and the traces. It needs no other file or script."""
        with self._lock:
            runs = list(self._last_runs.values())
        Path(path).write_text(render(title, self.rows, runs), encoding="utf-8", errors="backslashreplace")

    def __str__(self) -> str:
        return self.table()

    def setup_transforms(self) -> list[Transform]:
        return [self]

    def before_run(self, run: Any, inputs: list[Any]) -> None:
        self._running[run] = []

    def before_op(self, run: Any, op: Any, inputs: list[Any]) -> None:
        row, gpu = self._rows_of_ops.get(op) or self._add_row(op, run.is_backward)
        record = [row, op.sym.name, 0, None]
        self._running[run].append(record)
        record[-1] = _Stopwatch("fulmen::" + "+".join(row.operations), gpu)

    def after_op(self, run: Any, op: Any, inputs: list[Any], outputs: list[Any]) -> None:
        record = self._running[run][-1]
        record[-1].stop()
        record[-2] = bytes_moved(op_facts.native_op(op), inputs, outputs, run.symbols)

    def after_run(self, run: Any, outputs: list[Any]) -> None:
        records = self._running.pop(run)
        spans = [Span(row, name, stopwatch.seconds()) for row, name, _, stopwatch in records]
        with self._lock:
            for span, (row, _, moved, _) in zip(spans, records, strict=True):
                row.calls, row.seconds, row.bytes = row.calls + 1, row.seconds + span.seconds, row.bytes + moved
            if spans:
                self._last_runs[run.traces[-1]] = LastRun(run.traces, run.is_backward, spans)

    def _add_row(self, op: Any, is_backward: bool) -> tuple[Row, torch.device | None]:
        native = op_facts.native_op(op)
        key, row = describe(native, is_backward)
        devices = (tensor.device for tensor in op_facts.results(native) + op_facts.operands(native))
        gpu = next((device for device in devices if device.type == "cuda"), None)
        with self._lock:
            return self._rows_of_ops.setdefault(op, (self._rows.setdefault(key, row), gpu))
