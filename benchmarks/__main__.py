"""Times Fulmen and its peers, each in a fresh process with empty caches."""

import argparse
import json
import signal
import sys
from dataclasses import asdict
from itertools import chain
from pathlib import Path

import torch

from benchmarks.figures.store import Store
from benchmarks.runner import report
from benchmarks.runner.backends import is_fulmen
from benchmarks.runner.isolation import ROOT, measure_in_fresh_processes
from benchmarks.runner.provenance import Provenance
from benchmarks.runner.records import Job, Result
from benchmarks.workloads.table import WORKLOADS

BACKENDS = list(dict.fromkeys(backend for workload in WORKLOADS.values() for backend in workload.backends))
SUITES = list(dict.fromkeys(workload.suite for workload in WORKLOADS.values()))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="%(choices)s (default: the device's)")
    add("-s", "--suite", choices=SUITES, help="only the workloads of this suite")
    add("-b", "--backends", nargs="+", choices=BACKENDS, metavar="NAME", help="%(choices)s (default: the workload's)")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--small", action="store_true", help="shrink the models, to try every workload on any device")
    add("--profile", action="store_true", help="also print GPU time by kernel (on the CPU, by PyTorch op)")
    add("--baseline", type=Path, metavar="FOLDER", help="also time the build of the package fulmen that is in here")
    add("--json", type=Path, metavar="FILE", help="write the results here too, after every row")
    add("--duration", type=float, default=1.0, metavar="SECONDS", help="time each row this long (default: 1)")
    add("--together", type=int, default=1, metavar="ROWS", help="compile this many side by side, and time each alone")
    add("--turns", type=int, default=1, help="time those rows in this many rounds, for a host whose speed drifts")
    add("--timeout", type=float, default=600.0, metavar="SECONDS", help="give up on a row after this (default: 600)")
    return parser


def select_jobs(options: argparse.Namespace) -> list[Job]:
    names = options.workloads or [name for name, w in WORKLOADS.items() if options.small or w.device == options.device]
    baselines = [str(options.baseline.resolve())] if options.baseline else []
    return [
        Job(name, backend, options.device, options.small, options.profile, options.duration, options.turns, baseline)
        for name in names
        if options.suite in (None, WORKLOADS[name].suite)
        for backend in WORKLOADS[name].backends
        if options.backends is None or backend in options.backends
        for baseline in (None, *(baselines if is_fulmen(backend) else ()))
    ]


def published_peers(results: list[Result], machine: str) -> list[Result]:
    """The published figures of this kind of machine, for the workloads that ran with no peer."""
    alone = {row.workload for row in results} - {row.workload for row in results if not is_fulmen(row.backend)}
    return [row for row in Store.load(ROOT).on(machine) if row.workload in alone and not is_fulmen(row.backend)]


def print_summary(results: list[Result], provenance: Provenance, options: argparse.Namespace) -> None:
    peers = [] if options.small else published_peers(results, provenance.machine)
    print(f"\n{provenance.describe()}\n\n{report.summary_table(results, peers)}\n")
    if peers:
        print("Workloads that ran with no peer are compared with the published figures, which are from another run.")
    for suite in SUITES:
        rows = [row for row in (*results, *peers) if WORKLOADS[row.workload].suite == suite]
        if line := report.suite_summary(suite, rows):
            print(line)
    if options.baseline:
        print(f"\n{report.baseline_table(results)}")


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if min(options.together, options.turns) < 1:
        parser.error("--together and --turns must be at least 1")
    if options.baseline and not (options.baseline / "fulmen" / "__init__.py").is_file():
        parser.error(f"{options.baseline} does not hold the package fulmen")
    jobs = select_jobs(options)
    if not jobs:
        parser.error("none of these workloads is measured with these backends")

    provenance = Provenance.here(options.device)
    results = []
    groups = (jobs[first : first + options.together] for first in range(0, len(jobs), options.together))
    for result in chain.from_iterable(measure_in_fresh_processes(group, options.timeout) for group in groups):
        results.append(result)
        print(report.progress_line(result), flush=True)
        if result.kernels:
            print(f"\n{report.kernel_table(result)}\n", flush=True)
        if options.json:
            document = {**asdict(provenance), "small": options.small, "results": [asdict(row) for row in results]}
            options.json.write_text(json.dumps(document, indent=2) + "\n")

    order = [(job.workload, job.backend, job.baseline is not None) for job in jobs]
    results.sort(key=lambda row: order.index((row.workload, row.backend, row.is_baseline)))
    print_summary(results, provenance, options)
    return 1 if any(result.status == "failed" for result in results) else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are stopped too.
    sys.exit(main())
