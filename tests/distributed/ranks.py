"""Runs a test in several processes, over Gloo on loopback."""

import datetime
import faulthandler
import functools
import importlib
import os
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import fulmen
from processes import PATIENCE, context


def _run_rank(module, name, rank, count, folder, backend, timeout, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    faulthandler.enable(2)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("error", fulmen.FallbackWarning)
    try:
        if backend:
            store = dist.FileStore(f"{folder}/store", count)
            limit = datetime.timedelta(seconds=timeout)
            dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=limit)
        function = getattr(importlib.import_module(module), name)
        getattr(function, "__wrapped__", function)(**arguments)
        if dist.is_initialized() and not getattr(function, "may_lose_ranks", False):
            dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def launch(function, count, backend="gloo", timeout=120, **arguments):
    """Gives the ranks' exit codes. Fails if any of them raises."""
    with tempfile.TemporaryDirectory() as folder:
        identity = function.__module__, function.__name__
        ranks = [
            context.Process(target=_run_rank, args=(*identity, rank, count, folder, backend, timeout, arguments))
            for rank in range(count)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + PATIENCE
        for rank in ranks:
            rank.join(max(0, deadline - time.monotonic()))
        codes = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
        errors = sorted(Path(folder).glob("*.error"), key=os.path.getmtime)
        assert not errors, f"rank {errors[0].stem}: {errors[0].read_text()}"
        return codes


def on_ranks(count, **options):
    """A decorator. A parameter named `ranks` overrides the count."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            codes = launch(test, arguments.get("ranks", count), **options, **arguments)
            assert set(codes) == {0}, codes

        return run

    return decorate
