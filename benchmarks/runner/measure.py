"""Measures one backend on one workload, in this process."""

import contextlib
import gc
import json
import math
import os
import statistics
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.runner import backends, meters
from benchmarks.runner.records import Job, Result
from benchmarks.workloads.cases import Case, Errors, Training
from benchmarks.workloads.table import WORKLOADS
from examples.agreement import check_agreement

# FP8 rounds to 3%, and each layer of random weights adds to that until little of a deep model's gradients agrees.
FP8_LOSS_TOLERANCE = 0.01
FP8_LAYER_TOLERANCE = 0.3


def check_fp8(job: Job, case: Case, loss: torch.Tensor) -> Errors:
    case.model.zero_grad()
    with torch.no_grad():
        check_agreement({"loss": loss}, {"loss": case.model(**case.inputs).loss}, FP8_LOSS_TOLERANCE)
    shallow = WORKLOADS[job.workload].build(job.device, job.small, layers=1)
    return shallow.check(shallow.results(shallow.run(backends.prepare(job.backend, shallow))), FP8_LAYER_TOLERANCE)


def check(job: Job, case: Case, model: Any) -> Errors:
    """Checks a warm call, because that is the path that was timed. A peer's error is reported, but has no limit."""
    workload, plugin = WORKLOADS[job.workload], backends.plugin_of(job.backend)
    case.prepare_check()
    output = case.run(model)
    if plugin == "fp8":
        return check_fp8(job, case, output)
    results, tolerance = case.results(output), workload.tolerance if backends.is_fulmen(job.backend) else math.inf
    if plugin or workload.large:
        # A model whose weights were packed still runs eagerly, and computes the same function.
        return case.check(results, tolerance)
    if workload.dtype == torch.float32:
        error = case.check(results, tolerance).against_eager
        return Errors(error, error, 0.0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return case.check(results, tolerance, case.in_float32())


def await_runner() -> None:
    """Standard input is a socket to the runner, which answers when this row's next turn begins."""
    os.write(sys.stdin.fileno(), b"\n")
    sys.stdin.readline()


def release_memory(case: Case) -> None:
    """Leaves it to the rows that run side by side with this one."""
    if isinstance(case, Training):
        case.model.zero_grad()
    torch.cuda.empty_cache()


def time_steady_calls(job: Job, step: meters.Step, estimate: float, await_turn: Callable[[], None]) -> float:
    medians, sample = [], min(WORKLOADS[job.workload].sample_seconds, job.duration)
    for turn in range(job.turns):
        if turn > 0:
            await_turn()
            step()
        medians.append(meters.median_seconds(step, job.device, estimate, job.duration / job.turns, sample))
    return statistics.median(medians)


def measure_case(job: Job, case: Case, await_turn: Callable[[], None]) -> Result:
    def yield_turn() -> None:
        release_memory(case)
        await_turn()

    if WORKLOADS[job.workload].eager_first:
        case.run(case.model)
        release_memory(case)
    result = Result.of(job)
    model = backends.prepare(job.backend, case)
    step = partial(case.run, model)
    result.first_call_seconds = meters.seconds_per_call(step, job.device)
    step()
    if backends.is_fulmen(job.backend):
        backends.require_compiled(model)
        if job.backend == "fulmen-symbolic":
            backends.require_symbolic(model)
        result.fallback = backends.fallback_reason(model)
    gc.collect()

    yield_turn()
    step()  # The third call takes back the memory that was given up, and may capture a CUDA graph.
    early = meters.early_calls(step, job.device, 2 * job.duration)
    result.slowest_early_seconds = max(early)
    meters.reset_peak_memory(job.device)
    result.median_seconds = time_steady_calls(job, step, min(early), yield_turn)
    result.peak_memory_bytes = meters.peak_memory_bytes(job.device)
    if job.profile:
        result.kernels = meters.profile_kernels(step, job.device)

    yield_turn()
    if job.baseline:
        return result
    errors = None
    # Other rows' checks may have taken the memory, which each of CUDA's libraries reports in its own way.
    with contextlib.suppress(RuntimeError):
        errors = check(job, case, model)
    if errors is None:
        gc.collect()
        yield_turn()
        errors = check(job, case, model)
    result.error_against_eager, result.error_against_float32, result.eager_error_against_float32 = errors
    return result


def measure(job: Job, await_turn: Callable[[], None] = lambda: None) -> Result:
    try:
        case = WORKLOADS[job.workload].build(job.device, job.small)
        with torch.set_grad_enabled(isinstance(case, Training)):
            return measure_case(job, case, await_turn)
    except backends.UnavailableError as error:
        return Result.of(job, "unavailable", str(error))
    except Exception as error:
        traceback.print_exc()
        return Result.of(job, "failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    job_json, result_path = sys.argv[1:]
    Path(result_path).write_text(json.dumps(asdict(measure(Job(**json.loads(job_json)), await_runner))))
