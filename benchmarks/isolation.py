"""Runs a job in a fresh process with empty caches."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.records import Job, Result

ROOT = Path(__file__).resolve().parents[1]
CACHE_VARIABLES = ("FULMEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def cold_environment(scratch: Path) -> dict[str, str]:
    caches = {name: str(scratch / name.lower()) for name in CACHE_VARIABLES}
    # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
    return {**os.environ, **caches, "TMPDIR": str(scratch)}


def measure_in_fresh_process(job: Job, timeout: float) -> Result:
    with tempfile.TemporaryDirectory(prefix="fulmen-benchmark-", ignore_cleanup_errors=True) as scratch:
        result_path = Path(scratch) / "result.json"
        command = [sys.executable, "-m", "benchmarks.measure", json.dumps(asdict(job)), str(result_path)]
        # Its output goes to stderr, which keeps the table clean. Its own group lets us stop its compile workers too.
        process = subprocess.Popen(command, cwd=ROOT, env=cold_environment(Path(scratch)), stdout=2, process_group=0)
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            return Result(job.workload, job.backend, "failed", f"no result after {timeout:g} s")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if status != 0:
            return Result(job.workload, job.backend, "failed", f"the process ended with status {status}")
        return Result(**json.loads(result_path.read_text()))
