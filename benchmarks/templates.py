"""Runs a kernel template over many shapes and configurations, checks each, and times it beside PyTorch.

Each is compiled as a user's program would be, with FULMEN_TEMPLATES forcing the template.
"""

import argparse
import functools
import itertools
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fulmen
from benchmarks.template_problems import Problem, family_of

DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
TOLERANCES = {torch.bfloat16: 2**-5, torch.float16: 2**-8, torch.float32: 2**-12}
LAUNCHES = 12  # Of one turn. Each has a weight of its own, which as in a model is not in the cache.
ROUNDS = 8  # The first is not counted.

Function = Callable[..., Any]


class Row(NamedTuple):
    shape: str
    variant: str
    dtype: str
    make: Callable[[], Problem]


def compiled_with(setting: str, function: Function, *arguments: Any) -> Function:
    with mock.patch.dict(os.environ, FULMEN_TEMPLATES=setting):
        compiled: Function = fulmen.jit(function, fullgraph=True, cuda_graphs=False)
        compiled(*arguments)
    return compiled


def compile_together(setting: str, problems: Sequence[Problem]) -> None:
    """The kernels of one program are compiled in parallel, and later programs find them in memory."""
    functions = [problem.function for problem in problems]
    compiled_with(
        setting,
        lambda *each: [function(*arguments) for function, arguments in zip(functions, each, strict=True)],
        *(problem.arguments for problem in problems),
    )


def offers(template: str, problem: Problem) -> tuple[dict[str, float], str]:
    """The estimate for each configuration that all of the problem's ops offer, or else why there is none."""
    choices = fulmen.explain(compiled_with(template, problem.function, *problem.arguments)).kernel_choices
    each = [{x.configuration: x.microseconds for x in choice.candidates if x.name == template} for choice in choices]
    if taken := [estimates for estimates in each if estimates]:
        return {name: sum(x[name] for x in taken) for name in taken[0] if all(name in x for x in taken)}, ""
    reasons = (reason for choice in choices for name, reason in choice.refusals if name == template)
    return {}, next(reasons, "it was not asked")


def error_of(function: Function, problem: Problem) -> float:
    """The largest, relative to the element's size plus that of a typical one."""
    wide = [x.float() if x.is_floating_point() else x for x in problem.arguments]
    errors = []
    for got, want in zip(function(*problem.arguments), (problem.reference or problem.function)(*wide), strict=True):
        size = want.float().abs() + want.float().square().mean().sqrt()
        errors.append(((got.float() - want.float()).abs() / size).nan_to_num(math.inf).max().item())
    return max(errors)


def turn_of(function: Function, calls: Sequence[Sequence[Tensor]]) -> Callable[[], object]:
    def turn() -> None:
        for arguments in calls:
            function(*arguments)

    turn()
    if not calls[0][0].is_cuda:
        return turn
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    turn()
    graph.capture_end()
    return graph.replay


def take_turns(turns: Sequence[tuple[Callable[[], object], int]], device: str) -> list[float]:
    """Takes each turn so many times, with no pause. Gives the microseconds of one call in each."""

    def now() -> Any:
        return (
            torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
            if device == "cuda"
            else time.perf_counter()
        )

    marks = [now()]
    for turn, count in turns:
        for _ in range(count):
            turn()
        marks.append(now())
    if device == "cuda":
        marks[-1].synchronize()
        marks = [marks[0].elapsed_time(mark) / 1e3 for mark in marks]
    spans = zip(itertools.pairwise(marks), turns, strict=True)
    return [(end - start) * 1e6 / count / LAUNCHES for (start, end), (_, count) in spans]


def microseconds(functions: Sequence[Function], problem: Problem, device: str, duration: float) -> list[float]:
    """At its power limit a GPU's clock swings within a second, so the functions take turns.

    Turns under about 50 ms share one clock, which flatters the kernel that draws the most power.
    """
    calls = [
        [x.clone() if place in problem.weights else x for place, x in enumerate(problem.arguments)]
        for _ in range(LAUNCHES)
    ]
    turns = [turn_of(function, calls) for function in functions]
    estimates = take_turns([(turn, 1) for turn in turns] * 2, device)[len(turns) :]
    counts = [max(1, round(duration * 1e6 / ROUNDS / LAUNCHES / estimate)) for estimate in estimates]
    times = take_turns(list(zip(turns, counts, strict=True)) * ROUNDS, device)
    return [statistics.median(times[place + len(turns) :: len(turns)]) for place in range(len(turns))]


def measure(rows: Sequence[Row], options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    template, problems = options.template, [row.make() for row in rows]
    compile_together(template, problems)
    answers = [offers(template, problem) for problem in problems]
    offered = dict.fromkeys(name for estimates, _ in answers for name in estimates)
    wanted = [name for name in offered if not options.configurations or name in options.configurations]
    for name in wanted:
        suited = [problem for problem, (estimates, _) in zip(problems, answers, strict=True) if name in estimates]
        compile_together(f"{template}:{name}", suited)
    for row, problem, (estimates, refusal) in zip(rows, problems, answers, strict=True):
        place = {"shape": row.shape, "variant": row.variant, "dtype": row.dtype}
        names = [name for name in wanted if name in estimates]
        if not names:
            yield place | {"refusal": refusal or f"it offers only {', '.join(map(repr, estimates))}"}
            continue
        kernels = [compiled_with(f"{template}:{name}", problem.function, *problem.arguments) for name in names]
        # New values for each, or a tile that is never written could hold the answer of the kernel before.
        errors = [error_of(kernel, row.make()) for kernel in kernels]
        library, *times = microseconds([problem.function, *kernels], problem, options.device, options.duration)
        for name, error, taken in zip(names, errors, times, strict=True):
            figures = {"estimate": estimates[name], "time": taken, "library": library, "error": error}
            yield place | {"configuration": name, "is_right": error <= TOLERANCES[DTYPES[row.dtype]]} | figures


def table_line(record: dict[str, Any]) -> str:
    if "refusal" in record:
        cells = [f"Not used: {record['refusal']}", *[""] * 5]
    else:
        cells = [
            record["configuration"] or "default",
            *(f"{record[name]:.1f}" for name in ("estimate", "time", "library")),
            f"{record['library'] / record['time']:.2f}x",
            f"{record['error']:.1e}{'' if record['is_right'] else ' WRONG'}",
        ]
    return f"| {' | '.join([record['shape'], record['variant'], record['dtype'], *cells])} |"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.templates", description=__doc__)
    add = parser.add_argument
    add("template", help="its name, as `fulmen.explain` shows it")
    add(
        "-s", "--shapes", nargs="+", metavar="SHAPE", help="names, or sizes such as 512x768x768 (default: the family's)"
    )
    add("-v", "--variants", nargs="+", metavar="VARIANT", help="epilogues, layouts or masks (default: the first two)")
    add("-c", "--configurations", nargs="+", metavar="CONFIGURATION", help="default: all that it offers")
    add("--dtypes", nargs="+", choices=DTYPES, help="default: bf16 on a GPU, and f32 on the CPU")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--duration", type=float, default=0.15, metavar="SECONDS", help="time each kernel this long (default: 0.15)")
    add("--output", type=Path, help="also write the rows here, as JSON")
    return parser


def list_rows(options: argparse.Namespace) -> list[Row]:
    family = family_of(options.template)
    variants = options.variants or family.variants[:2]
    if unknown := [variant for variant in variants if variant not in family.variants]:
        raise ValueError(f"{unknown[0]!r} is none of the variants {', '.join(family.variants)}")
    choices = itertools.product(
        options.shapes or family.shapes[options.device],
        variants,
        options.dtypes or ["bf16" if options.device == "cuda" else "f32"],
    )
    return [
        Row(
            shape,
            variant,
            dtype,
            functools.partial(family.make, family.sizes(shape), variant, DTYPES[dtype], options.device),
        )
        for shape, variant, dtype in choices
    ]


def main(arguments: list[str] | None = None) -> int:
    """Fails if a result is wrong, or if the template ran nothing."""
    parser = make_parser()
    options = parser.parse_args(arguments)
    try:
        rows = list_rows(options)
        compiled_with(options.template, lambda: None)  # Checks the name.
    except ValueError as error:
        parser.error(str(error))
    print("| Shape | Variant | Type | Configuration | Estimate, us | Time, us | PyTorch, us | Speed | Error |")
    print("|---" * 9 + "|")
    records = []
    # The default stream cannot be captured.
    with torch.cuda.stream(torch.cuda.Stream() if options.device == "cuda" else None):
        for record in measure(rows, options):
            print(table_line(record), flush=True)
            records.append(record)
    if options.output:
        options.output.write_text(json.dumps(records))
    verdicts = [record["is_right"] for record in records if "is_right" in record]
    return int(not verdicts or not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
