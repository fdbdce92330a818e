"""Compares results: a row with its peers, and a suite as a whole."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.runner.backends import is_fulmen
from benchmarks.runner.records import Result


class Comparison(NamedTuple):
    ours: Result
    peer: Result

    @property
    def speedup(self) -> float:
        return self.peer.median_seconds / self.ours.median_seconds


def peers_of(workload: str, results: Iterable[Result]) -> list[Result]:
    """Those that have a time, fastest first."""
    peers = (row for row in results if row.workload == workload and not is_fulmen(row.backend) and row.median_seconds)
    return sorted(peers, key=lambda peer: peer.median_seconds)


def with_fastest_peers(results: Sequence[Result]) -> list[Comparison]:
    """Plain Fulmen beside the fastest peer, for each workload that has both, from the largest speed-up down."""
    ours = (row for row in results if row.backend == "fulmen" and row.median_seconds and not row.is_baseline)
    comparisons = [Comparison(row, peers[0]) for row in ours if (peers := peers_of(row.workload, results))]
    return sorted(comparisons, key=lambda comparison: -comparison.speedup)


def with_baselines(results: Sequence[Result]) -> list[Comparison]:
    timed = [row for row in results if row.median_seconds]
    baselines = {(row.workload, row.backend): row for row in timed if row.is_baseline}
    ours = (row for row in timed if not row.is_baseline and (row.workload, row.backend) in baselines)
    return [Comparison(row, baselines[row.workload, row.backend]) for row in ours]


def mean_speedup(comparisons: Iterable[Comparison]) -> float:
    return statistics.geometric_mean(comparison.speedup for comparison in comparisons)
