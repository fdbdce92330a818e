"""Runs each job in a fresh process with empty caches."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path

from benchmarks.runner.records import Job, Result

ROOT = Path(__file__).resolve().parents[1]
CACHE_VARIABLES = ("FULMEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def cold_environment(scratch: Path) -> dict[str, str]:
    caches = {name: str(scratch / name.lower()) for name in CACHE_VARIABLES}
    # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
    return {**os.environ, **caches, "TMPDIR": str(scratch)}


class Worker:
    """A process that compiles and warms up, says so, and then waits for its turn to be timed."""

    def __init__(self, job: Job, timeout: float, cleanup: ExitStack) -> None:
        self.job, self.timeout = job, timeout
        self.started = time.monotonic()
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory("-benchmark", ignore_cleanup_errors=True)))
        self.result_path = scratch / "result.json"
        self.channel, theirs = socket.socketpair()
        cleanup.enter_context(self.channel)
        command = [sys.executable, "-m", "benchmarks.runner.measure", json.dumps(asdict(job)), str(self.result_path)]
        # Its output goes to stderr, which keeps the table clean. Its own group lets us stop its compile workers too.
        with theirs:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=cold_environment(scratch), stdin=theirs, stdout=2, process_group=0
            )
        cleanup.callback(self.stop)

    def is_ready(self) -> bool:
        """Waits until the process is ready or has ended. One that takes too long is stopped."""
        if select.select([self.channel], [], [], max(0, self.started + self.timeout - time.monotonic()))[0]:
            with suppress(OSError):
                self.channel.recv(1)
            return True
        self.stop()
        return False

    def start_turn(self) -> None:
        self.started = time.monotonic()
        with suppress(OSError):  # It has ended already.
            self.channel.send(b"\n")

    def take_turn(self) -> bool:
        self.start_turn()
        return self.is_ready()

    def take_last_turn(self) -> Result:
        self.start_turn()
        try:
            status = self.process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            self.stop()
            return self.timed_out()
        if status != 0:
            return Result(self.job.workload, self.job.backend, "failed", f"the process ended with status {status}")
        return Result(**json.loads(self.result_path.read_text()))

    def timed_out(self) -> Result:
        return Result(self.job.workload, self.job.backend, "failed", f"no result after {self.timeout:g} s")

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def measure_in_fresh_processes(jobs: Sequence[Job], timeout: float) -> Iterator[Result]:
    """The jobs compile side by side. Each is then timed while the others wait."""
    with ExitStack() as cleanup:
        workers = [Worker(job, timeout, cleanup) for job in jobs]
        are_ready = [worker.is_ready() for worker in workers]
        for turn in range(1, max(job.turns for job in jobs)):
            for position, worker in enumerate(workers):
                if are_ready[position] and turn < worker.job.turns:
                    are_ready[position] = worker.take_turn()
        for worker, is_ready in zip(workers, are_ready, strict=True):
            yield worker.take_last_turn() if is_ready else worker.timed_out()
