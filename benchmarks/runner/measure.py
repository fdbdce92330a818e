"""Measures one backend on one workload, in this process."""

import gc
import json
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
from benchmarks.workloads.cases import Case, Training
from benchmarks.workloads.table import WORKLOADS
from examples.agreement import check_agreement

# FP8 rounds to 3%, and each layer of random weights adds to that until little of a deep model's gradients agrees.
FP8_LOSS_TOLERANCE = 0.01
FP8_LAYER_TOLERANCE = 0.3


def check_fulmen(job: Job, case: Case, output: Any) -> float:
    workload = WORKLOADS[job.workload]
    if backends.plugin_of(job.backend) != "fp8":
        # A model whose weights were packed still runs eagerly, and computes the same function.
        return case.check(case.results(output), workload.tolerance)
    case.model.zero_grad()
    with torch.no_grad():
        check_agreement({"loss": output}, {"loss": case.model(**case.inputs).loss}, FP8_LOSS_TOLERANCE)
    shallow = workload.build(job.device, job.small, layers=1)
    return shallow.check(shallow.results(shallow.run(backends.prepare(job.backend, shallow))), FP8_LAYER_TOLERANCE)


def await_runner() -> None:
    """Standard input is a socket to the runner, which answers when no other row is at work."""
    torch.cuda.empty_cache()
    os.write(sys.stdin.fileno(), b"\n")
    sys.stdin.readline()


def measure_case(job: Job, case: Case, await_turn: Callable[[], None]) -> Result:
    result = Result(job.workload, job.backend)
    model = backends.prepare(job.backend, case)
    step = partial(case.run, model)

    # Before the check, whose eager run would load the libraries that every other backend's first call pays for.
    result.first_call_seconds = meters.seconds_per_call(step, job.device)
    meters.warm_up(step, job.device)
    if isinstance(case, Training):
        case.model.zero_grad()  # Leaves the memory to other rows.
    await_turn()
    estimate = meters.warm_up(step, job.device)
    if backends.is_fulmen(job.backend):
        # Checks a warm call, because that is the path being timed.
        backends.require_compiled(model)
        if job.backend == "fulmen-symbolic":
            backends.require_symbolic(model)
        case.prepare_check()
        result.error_against_eager = check_fulmen(job, case, step())

    gc.collect()
    meters.reset_peak_memory(job.device)
    medians = []
    for turn in range(job.turns):
        if turn > 0:
            await_turn()
            step()
        medians.append(meters.median_seconds(step, job.device, estimate, job.duration / job.turns))
    result.median_seconds = statistics.median(medians)
    result.peak_memory_bytes = meters.peak_memory_bytes(job.device)
    if job.profile:
        result.kernels = meters.profile_kernels(step, job.device)
    return result


def measure(job: Job, await_turn: Callable[[], None] = lambda: None) -> Result:
    try:
        case = WORKLOADS[job.workload].build(job.device, job.small)
        with torch.set_grad_enabled(isinstance(case, Training)):
            return measure_case(job, case, await_turn)
    except backends.UnavailableError as error:
        return Result(job.workload, job.backend, "unavailable", str(error))
    except Exception as error:
        traceback.print_exc()
        return Result(job.workload, job.backend, "failed", f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    job_json, result_path = sys.argv[1:]
    Path(result_path).write_text(json.dumps(asdict(measure(Job(**json.loads(job_json)), await_runner))))
