"""Reads and writes the file of published figures, which has one JSON object on each line."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.runner.provenance import Provenance
from benchmarks.runner.records import Result
from benchmarks.workloads.table import WORKLOADS

PATH = Path("benchmarks/figures/results.jsonl")  # From the repository's root.
SIGNIFICANT_DIGITS = 4


@dataclass(kw_only=True)
class Figure(Provenance, Result):
    """A row of `python -m benchmarks`."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.machine, self.workload, self.backend


@dataclass(kw_only=True)
class Table(Provenance):
    """What one of the other commands measured, as it is to be shown. The first row has the headings."""

    table: str
    rows: list[list[str]]


class Store(NamedTuple):
    figures: list[Figure]
    tables: list[Table]

    @classmethod
    def load(cls, root: Path) -> Self:
        entries = [json.loads(line) for line in (root / PATH).read_text().splitlines()]
        tables = [Table(**entry) for entry in entries if "table" in entry]
        return cls([Figure(**entry) for entry in entries if "table" not in entry], tables)

    def on(self, machine: str) -> list[Figure]:
        return [figure for figure in self.figures if figure.machine == machine]

    def updated(self, figures: Iterable[Figure]) -> Self:
        """A new figure replaces the one of the same machine, workload and backend."""
        by_key = {figure.key: figure for figure in (*self.figures, *figures)}
        order = list(WORKLOADS)
        figures = sorted(by_key.values(), key=lambda row: (row.machine, order.index(row.workload), row.backend))
        return self._replace(figures=figures)

    def text(self) -> str:
        entries = (
            *(replace(figure, kernels=None, status=None, is_baseline=None) for figure in self.figures),
            *self.tables,
        )
        return "".join(json.dumps(compact(asdict(entry))) + "\n" for entry in entries)


def compact(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        name: float(f"{value:.{SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value
        for name, value in entry.items()
        if value is not None
    }


def read_run(path: Path) -> list[Figure]:
    """The rows of `python -m benchmarks --json`, without those of a baseline. Raises ValueError if one is unfit."""
    run = json.loads(path.read_text())
    if run["small"]:
        raise ValueError("it was measured with --small")
    if not run["commit"]:
        raise ValueError('it names no commit; fill in its "commit"')
    provenance = {name: run[name] for name in ("machine", "versions", "commit")}
    figures = [Figure(**row, **provenance) for row in run["results"] if not row["is_baseline"]]
    if unfit := [f"{row.workload} / {row.backend}" for row in figures if row.status != "ok"]:
        raise ValueError(f"it has no time for {', '.join(unfit)}")
    return figures
