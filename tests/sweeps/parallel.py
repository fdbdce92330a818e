"""Runs many small jobs in worker processes, surviving the ones that crash or hang."""

import multiprocessing
import signal
from multiprocessing.connection import wait

import torch

TIMEOUT_SECONDS = 300


def _serve(run, pipe):
    torch.set_num_threads(1)
    while (job := pipe.recv()) is not None:
        signal.alarm(TIMEOUT_SECONDS)
        pipe.send(run(*job))


def run_jobs(run, jobs, workers):
    """Yields (job, result) as jobs finish. The result is None if the worker died."""
    context, pending, busy = multiprocessing.get_context("spawn"), list(reversed(jobs)), {}

    def start_worker():
        mine, theirs = context.Pipe()
        context.Process(target=_serve, args=(run, theirs), daemon=True).start()
        theirs.close()
        return mine

    def assign(pipe):
        pipe.send(pending[-1] if pending else None)
        if pending:
            busy[pipe] = pending.pop()

    for _ in range(workers):
        assign(start_worker())
    while busy:
        for pipe in wait(list(busy)):
            job = busy.pop(pipe)
            try:
                yield job, pipe.recv()
            except EOFError:
                yield job, None
                pipe = start_worker()
            assign(pipe)
