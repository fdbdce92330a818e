"""Runs many small jobs in worker processes, surviving the ones that crash or hang."""

import multiprocessing
import signal
from collections import deque
from multiprocessing.connection import wait

import torch

TIMEOUT_SECONDS = 300


def _serve(run, pipe):
    torch.set_num_threads(1)
    parent = multiprocessing.parent_process().sentinel
    while parent not in wait([pipe, parent]):
        job = pipe.recv()
        signal.alarm(TIMEOUT_SECONDS)
        pipe.send(run(*job))
        signal.alarm(0)


def run_jobs(run, jobs, workers):
    """Yields (job, result) as jobs finish. The result is None if the worker died.

    If `jobs` is a deque, the caller may add to it meanwhile.
    """
    # Forking saves each worker the imports, but CUDA does not survive it.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "fork")
    pending, idle, busy = jobs if isinstance(jobs, deque) else deque(jobs), [], {}
    processes = []

    def start_worker():
        mine, theirs = context.Pipe()
        processes.append(context.Process(target=_serve, args=(run, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        return mine

    try:
        while pending or busy:
            while pending and len(busy) < workers:
                pipe = idle.pop() if idle else start_worker()
                busy[pipe] = pending.popleft()
                pipe.send(busy[pipe])
            for pipe in wait(list(busy)):
                try:
                    result = pipe.recv()
                    idle.append(pipe)
                except (EOFError, ConnectionError):
                    result = None
                yield busy.pop(pipe), result
    finally:
        for process in processes:
            process.terminate()
