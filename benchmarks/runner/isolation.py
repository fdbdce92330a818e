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

ROOT = Path(__file__).resolve().parents[2]
CACHE_VARIABLES = ("FULMEN_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


def cold_environment(job: Job, scratch: Path) -> dict[str, str]:
    caches = {name: str(scratch / name.lower()) for name in CACHE_VARIABLES}
    # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
    environment = {**os.environ, **caches, "TMPDIR": str(scratch)}
    if job.baseline:
        environment["PYTHONPATH"] = os.pathsep.join([job.baseline, os.environ.get("PYTHONPATH", "")])
    return environment


class Worker:
    """A process that works in turns: it says when it has finished one, and waits to be told to start the next."""

    def __init__(self, job: Job, timeout: float, cleanup: ExitStack) -> None:
        self.job, self.timeout = job, timeout
        self.started, self.is_late = time.monotonic(), False
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory("-benchmark", ignore_cleanup_errors=True)))
        self.result_path = scratch / "result.json"
        self.channel, theirs = socket.socketpair()
        cleanup.enter_context(self.channel)
        command = [sys.executable, "-m", "benchmarks.runner.measure", json.dumps(asdict(job)), str(self.result_path)]
        # Its output goes to stderr, which keeps the table clean. Its own group lets us stop its compile workers too.
        with theirs:
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=cold_environment(job, scratch), stdin=theirs, stdout=2, process_group=0
            )
        cleanup.callback(self.stop)

    def seconds_left(self) -> float:
        return max(0, self.started + self.timeout - time.monotonic())

    def await_end_of_turn(self) -> bool:
        """Whether the process wants another turn. It may have ended instead, and one that takes too long is stopped."""
        if select.select([self.channel], [], [], self.seconds_left())[0]:
            with suppress(OSError):
                return bool(self.channel.recv(1))
        else:
            self.is_late = True
            self.stop()
        return False

    def start_turn(self) -> None:
        self.started = time.monotonic()
        with suppress(OSError):  # It has ended already.
            self.channel.send(b"\n")

    def take_last_turn(self) -> Result:
        self.start_turn()
        try:
            status = self.process.wait(self.timeout)
        except subprocess.TimeoutExpired:
            self.is_late = True
            self.stop()
        if self.is_late:
            return Result.of(self.job, "failed", f"no result after {self.timeout:g} s")
        if status != 0:
            return Result.of(self.job, "failed", f"the process ended with status {status}")
        return Result(**json.loads(self.result_path.read_text()))

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


def first_to_finish(workers: Sequence[Worker]) -> Worker:
    """The first whose turn ends, or whose time runs out."""
    soonest = min(workers, key=Worker.seconds_left)
    ready = select.select([worker.channel for worker in workers], [], [], soonest.seconds_left())[0]
    return next((worker for worker in workers if worker.channel in ready), soonest)


def measure_in_fresh_processes(jobs: Sequence[Job], timeout: float) -> Iterator[Result]:
    """The jobs compile side by side, are each timed while the others wait, and check their results side by side.

    Results come as their checks end. A check that fails for lack of memory is repeated alone, in a last turn.
    """
    with ExitStack() as cleanup:
        workers = [Worker(job, timeout, cleanup) for job in jobs]
        for worker in workers:
            worker.await_end_of_turn()
        for turn in range(max(job.turns for job in jobs)):
            for worker in workers:
                if turn < worker.job.turns:
                    worker.start_turn()
                    worker.await_end_of_turn()
        for worker in workers:
            worker.start_turn()
        short_of_memory = []
        while workers:
            workers.remove(worker := first_to_finish(workers))
            if worker.await_end_of_turn():
                short_of_memory.append(worker)
            else:
                yield worker.take_last_turn()
        for worker in short_of_memory:
            yield worker.take_last_turn()
