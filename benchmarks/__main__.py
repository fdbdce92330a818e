"""Times Fulmen and its peers, each in a fresh process with empty caches."""

import argparse
import json
import signal
import sys
from dataclasses import asdict
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import torch

from benchmarks.runner import report
from benchmarks.runner.isolation import measure_in_fresh_processes
from benchmarks.runner.records import Job
from benchmarks.workloads.table import WORKLOADS

BACKENDS = list(dict.fromkeys(backend for workload in WORKLOADS.values() for backend in workload.backends))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, metavar="NAME", help="%(choices)s (default: the device's)")
    add("-b", "--backends", nargs="+", choices=BACKENDS, metavar="NAME", help="%(choices)s (default: the workload's)")
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--small", action="store_true", help="shrink the models, to try every workload on any device")
    add("--profile", action="store_true", help="also print GPU time by kernel (on the CPU, by PyTorch op)")
    add("--json", type=Path, metavar="FILE", help="write the results here too, after every row")
    add("--duration", type=float, default=1.0, metavar="SECONDS", help="time each row this long (default: 1)")
    add("--together", type=int, default=1, metavar="ROWS", help="compile this many side by side, and time each alone")
    add("--turns", type=int, default=1, help="time those rows in this many rounds, for a host whose speed drifts")
    add("--timeout", type=float, default=600.0, metavar="SECONDS", help="give up on a row after this (default: 600)")
    return parser


def select_jobs(options: argparse.Namespace) -> list[Job]:
    names = options.workloads or [name for name, w in WORKLOADS.items() if options.small or w.device == options.device]
    return [
        Job(name, backend, options.device, options.small, options.profile, options.duration, options.turns)
        for name in names
        for backend in WORKLOADS[name].backends
        if options.backends is None or backend in options.backends
    ]


def describe_machine(device: str) -> str:
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{hardware}; torch {torch.__version__}; transformers {version('transformers')}"


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if min(options.together, options.turns) < 1:
        parser.error("--together and --turns must be at least 1")
    jobs = select_jobs(options)
    if not jobs:
        parser.error("none of these workloads is measured with these backends")

    machine = describe_machine(options.device)
    results = []
    groups = (jobs[first : first + options.together] for first in range(0, len(jobs), options.together))
    for result in chain.from_iterable(measure_in_fresh_processes(group, options.timeout) for group in groups):
        results.append(result)
        print(report.progress_line(result), flush=True)
        if result.kernels:
            print(f"\n{report.kernel_table(result)}\n", flush=True)
        if options.json:
            document = {"machine": machine, "small": options.small, "results": [asdict(row) for row in results]}
            options.json.write_text(json.dumps(document, indent=2) + "\n")

    print(f"\n{machine}\n\n{report.summary_table(results)}")
    return 1 if any(result.status == "failed" for result in results) else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are stopped too.
    sys.exit(main())
