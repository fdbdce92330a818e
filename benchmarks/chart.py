"""Draws the results of `python -m benchmarks --json FILE`: `python -m benchmarks.chart FILE > chart.svg`."""

import json
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from benchmarks.runner.comparisons import with_fastest_peers
from benchmarks.runner.records import Result
from benchmarks.runner.report import duration

WIDTH, ROW, LABELS, BARS, TOP = 760, 26, 150, 330, 44


def draw(results: Sequence[Result], machine: str) -> str:
    rows = with_fastest_peers(results)
    if not rows:
        raise ValueError("no workload has a time for both Fulmen and a peer")
    scale = BARS / max(1, rows[0].speedup)
    height = TOP + ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="8" y="22" font-weight="bold">Speed over the fastest peer: {escape(machine)}</text>',
    ]
    for index, row in enumerate(rows):
        name, ratio = row.ours.workload, row.speedup
        caption = (
            f"{duration(row.ours.median_seconds)} against {duration(row.peer.median_seconds)} ({row.peer.backend})"
        )
        y, length = TOP + ROW * index, ratio * scale
        parts += [
            f'<text x="8" y="{y + 14}">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length:.0f}" height="18" fill="#{"27a" if ratio >= 1 else "c63"}"/>',
            f'<text x="{LABELS + max(length, scale) + 8:.0f}" y="{y + 14}">{ratio:.2f}x: {escape(caption)}</text>',
        ]
    parts.append(f'<path d="M{LABELS + scale:.0f} {TOP - 6}V{height - 6}" stroke="black" stroke-dasharray="3"/>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    document = json.loads(Path(sys.argv[1]).read_text())
    print(draw([Result(**row) for row in document["results"]], document["machine"]))
