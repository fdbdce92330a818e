"""Draws the results of `python -m benchmarks --json FILE`: `python -m benchmarks.chart FILE > chart.svg`."""

import json
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from benchmarks.runner.backends import is_fulmen
from benchmarks.runner.records import Result
from benchmarks.runner.report import duration

WIDTH, ROW, LABELS, BARS, TOP = 760, 26, 150, 330, 44


def comparisons(results: Sequence[Result]) -> list[tuple[str, float, str]]:
    """For each workload that has both: its name, Fulmen's speed over the fastest peer's, and a caption."""
    rows = []
    for ours in results:
        peers = [(r.median_seconds, r.backend) for r in results if r.workload == ours.workload and r.median_seconds]
        peers = [peer for peer in peers if not is_fulmen(peer[1])]
        if ours.backend == "fulmen" and ours.median_seconds and peers:
            seconds, peer = min(peers)
            caption = f"{duration(ours.median_seconds)} against {duration(seconds)} ({peer})"
            rows.append((ours.workload, seconds / ours.median_seconds, caption))
    return rows


def draw(results: Sequence[Result], machine: str) -> str:
    rows = comparisons(results)
    if not rows:
        raise ValueError("no workload has a time for both Fulmen and a peer")
    scale = BARS / max(1, *(ratio for _, ratio, _ in rows))
    height = TOP + ROW * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        f'<rect width="{WIDTH}" height="{height}" fill="white"/>',
        f'<text x="8" y="22" font-weight="bold">Speed over the fastest peer: {escape(machine)}</text>',
    ]
    for index, (name, ratio, caption) in enumerate(rows):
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
