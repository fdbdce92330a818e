"""Finds the next gaps: runs models that nothing was tuned on, and lists where their time goes.

The list has what PyTorch still runs, and the generated kernels that are far from the speed of a copy.
"""

import argparse
import collections
import itertools
import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

import fulmen
from benchmarks.runner import meters
from benchmarks.workloads.cases import Case, Inference, Tensors, Training, median_error
from benchmarks.workloads.survey_models import MODELS
from fulmen.plugins import Profile

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32}
TOLERANCES = {"bf16": 0.3, "f32": 0.03}  # Deep random models magnify rounding, and cuDNN uses TF32.
MODES = {"inference": Inference, "training": Training}
SLOW_SHARE = 0.6  # Of a copy's speed.
COPIED_BYTES = 1 << 27
HEAD_START_CYCLES = 200_000_000

# Arithmetic bounds these, so their bandwidth says nothing.
TEMPLATES = ("matmul", "attention", "flash")


class QueuedProfile(Profile):
    """Keeps a GPU busy while the host queues a pass, so that no kernel's time includes a wait for its launch."""

    def before_run(self, run: Any, inputs: list[Any]) -> None:
        if any(isinstance(x, torch.Tensor) and x.is_cuda for x in inputs):
            torch.cuda._sleep(HEAD_START_CYCLES)
        super().before_run(run, inputs)


class Gap(NamedTuple):
    kernel: str
    model: str
    seconds: float
    bytes: int


def build(name: str, mode: str, dtype: str, options: argparse.Namespace) -> Case:
    torch.manual_seed(0)
    model, inputs = MODELS[name](options.small)
    wanted = DTYPES[dtype]
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.to(options.device, wanted if x.is_floating_point() else None), inputs
    )
    return MODES[mode](model.to(options.device, wanted).train(mode == "training"), inputs)


def error_of(case: Case, compiled: Any) -> float:
    def results(model: Any) -> Tensors:
        torch.manual_seed(1)
        return case.results(case.run(model))

    return median_error(results(compiled), results(case.model))


def seconds(case: Case, model: Any, options: argparse.Namespace) -> float:
    def step() -> None:
        case.run(model)

    return meters.median_seconds(step, options.device, meters.warm_up(step, options.device), options.duration)


def find_gaps(case: Case, name: str, copy_speed: float) -> list[Gap]:
    profile = QueuedProfile()
    profiled = fulmen.compile(case.model, plugins=profile)
    case.run(profiled)
    profile.reset()
    case.run(profiled)
    gaps = []
    for row in profile.rows:
        if not row.is_generated:
            gaps.append(Gap(f"PyTorch's `{row.name}`", name, row.seconds, row.bytes))
        elif row.bandwidth < SLOW_SHARE * copy_speed and not any(word in row.name for word in TEMPLATES):
            gaps.append(Gap(f"`{row.name}` of {', '.join(row.operations[:4])}", name, row.seconds, row.bytes))
    return gaps


def print_gaps(gaps: Iterable[Gap], total: float, copy_speed: float, count: int) -> None:
    by_kernel = collections.defaultdict(list)
    for gap in gaps:
        by_kernel[gap.kernel].append(gap)
    print("\n| Kernel | Time, ms | Share | Speed over a copy's | Most in |\n|---|---|---|---|---|")
    for kernel, each in sorted(by_kernel.items(), key=lambda item: -sum(gap.seconds for gap in item[1]))[:count]:
        by_model: dict[str, float] = collections.defaultdict(float)
        for gap in each:
            by_model[gap.model] += gap.seconds
        taken, moved = sum(by_model.values()), sum(gap.bytes for gap in each)
        worst = max(by_model, key=by_model.__getitem__)
        print(f"| {kernel} | {taken * 1e3:.2f} | {taken / total:.1%} | {moved / taken / copy_speed:.0%} | {worst} |")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    add = parser.add_argument
    add("-m", "--models", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL", help=", ".join(MODELS))
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--dtypes", nargs="+", choices=DTYPES, help="default: both on a GPU, and f32 on the CPU")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--small", action="store_true", help="small inputs and few layers, as the CPU always has")
    add("--duration", type=float, default=0.3, metavar="SECONDS", help="time each model this long (default: 0.3)")
    add("--kernels", type=int, default=30, metavar="COUNT", help="list so many (default: 30). 0 profiles nothing.")
    return parser


def main(arguments: list[str] | None = None) -> int:
    """Fails if a result differs from eager's."""
    options = make_parser().parse_args(arguments)
    options.small |= options.device == "cpu"
    dtypes = options.dtypes or (list(DTYPES) if options.device == "cuda" else ["f32"])
    source, target = torch.ones(2, COPIED_BYTES, dtype=torch.uint8, device=options.device)
    copy_speed = 2 * COPIED_BYTES / meters.warm_up(lambda: target.copy_(source), options.device)
    gaps: list[Gap] = []
    total, failures = 0.0, 0
    print("| Model | Mode | Type | First call, s | Eager, ms | Fulmen, ms | Speed | Error |\n" + "|---" * 8 + "|")
    for name, mode, dtype in itertools.product(options.models, options.modes, dtypes):
        case = build(name, mode, dtype, options)
        with torch.set_grad_enabled(mode == "training"):
            compiled, start = fulmen.compile(case.model), time.perf_counter()
            case.run(compiled)
            first = time.perf_counter() - start
            eager, taken = (seconds(case, model, options) for model in (case.model, compiled))
            gaps += find_gaps(case, name, copy_speed) if options.kernels else []
            error = error_of(case, compiled)
        is_wrong = not error <= TOLERANCES[dtype]
        failures += is_wrong
        fault = f"{error:.0e}{' WRONG' * is_wrong}{', fell back' * bool(fulmen.explain(compiled).fallbacks)}"
        total += taken
        cells = f"{first:.1f} | {eager * 1e3:.2f} | {taken * 1e3:.2f} | {eager / taken:.2f}x | {fault}"
        print(f"| {name} | {mode} | {dtype} | {cells} |", flush=True)
    if gaps:
        print_gaps(gaps, total, copy_speed, options.kernels)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
