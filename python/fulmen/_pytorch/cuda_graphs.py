"""Capturing CUDA graphs, through PyTorch so that its allocator and its generator take part."""

import contextlib
import functools
import sys
import threading
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch

from fulmen import _C
from fulmen._pytorch import private

# A thread whose innermost frame is in one of these is waiting, the last of them for a backward pass.
_WAITING_FILES = {"threading.py", "queue.py", "selectors.py", "connection.py", "socket.py", "thread.py", "graph.py"}

_one_at_a_time = threading.Lock()


def can_capture_now() -> bool:
    """During a capture, CUDA refuses another thread's `synchronize()`, and PyTorch its random numbers."""
    frames = sys._current_frames()
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    busy = [frames.get(thread.ident or 0) for thread in others if not thread.daemon]
    return all(frame is None or Path(frame.f_code.co_filename).name in _WAITING_FILES for frame in busy)


def warn_of_failed_capture(error: BaseException) -> None:
    if not isinstance(error, torch.OutOfMemoryError):
        warnings.warn(f"Fulmen runs without a CUDA graph, whose capture raised {error!r}", RuntimeWarning, stacklevel=2)


@functools.cache
def _lanes(device: int) -> list[torch.cuda.Stream]:
    """PyTorch's own streams come from a small pool, so the program could be using any of them."""
    return [torch.cuda.ExternalStream(_C.new_stream(device), device) for _ in range(_C.LANE_COUNT)]


class GraphPool:
    """Memory that lasts as long as any of its graphs."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self) -> "Capture":
        return Capture(_lanes(self._device), self._graphs)


class Capture:
    def __init__(self, lanes: list[torch.cuda.Stream], graphs: weakref.WeakSet[torch.cuda.CUDAGraph]) -> None:
        self._lanes = lanes
        self._graphs = graphs
        self._graph = torch.cuda.CUDAGraph()
        self._forked = 1
        self._error: Exception | None = None

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_one_at_a_time)
            stack.enter_context(torch.cuda.stream(self._lanes[0]))
            # cuBLAS's workspaces go back to the pool, or they would outlive it.
            stack.callback(private.clear_cublas_workspaces)
            sibling: Any = next(iter(self._graphs), None)
            # The generator keeps tensors for graphs, which later calls must be able to write to.
            with torch.inference_mode(False), torch.no_grad():
                self._graph.capture_begin(sibling and sibling.pool(), "relaxed")
            stack.callback(self._end)
            self._stack = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _end(self) -> None:
        try:
            self.join()
            self._graph.capture_end()
        except Exception as error:
            self._error = error

    def finish(self) -> torch.cuda.CUDAGraph:
        if self._error:
            raise self._error
        self._graphs.add(self._graph)
        return self._graph

    def fork(self, count: int) -> None:
        self._forked = count
        for lane in self._lanes[1:count]:
            lane.wait_stream(self._lanes[0])

    def switch(self, lane: int) -> None:
        torch.cuda.set_stream(self._lanes[lane])

    def join(self) -> None:
        self.switch(0)
        for lane in self._lanes[1 : self._forked]:
            self._lanes[0].wait_stream(lane)
        self._forked = 1
