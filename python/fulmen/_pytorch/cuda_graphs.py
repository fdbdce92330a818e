"""Capturing CUDA graphs whose memory comes from PyTorch's allocator."""

import collections
import contextlib
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from fulmen import _C
from fulmen._pytorch import private
from fulmen._pytorch.other_threads import are_others_waiting, turn_to_capture

# PyTorch's own streams come from a small pool, so the program could be using any of them. Ours are never destroyed.
_spare_lanes: collections.defaultdict[int, list[torch.cuda.Stream]] = collections.defaultdict(list)

_LEAST_BYTES_TO_RELEASE = 32 << 20


def allocator_suits_graphs(device: int) -> bool:
    """Only PyTorch's own allocator keeps memory for a graph, and only while its cache is on."""

    def allocations() -> int:
        return int(torch.cuda.memory_stats_as_nested_dict(device)["allocation"]["all"]["allocated"])

    if torch.cuda.get_allocator_backend() != "native":
        return False
    before = allocations()
    private.empty_strided_cuda((1,), (1,), torch.uint8)
    return allocations() != before


def warn_of_failed_capture(reason: str) -> None:
    warnings.warn(f"Fulmen runs without a CUDA graph, whose capture failed: {reason}", RuntimeWarning, stacklevel=2)


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """The same elements, without keeping their memory from the pool's other graphs."""
    storage = tensor.untyped_storage()
    memory = private.storage_at(storage.data_ptr(), storage.device, storage.nbytes())
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _release(device: int, lanes: list[torch.cuda.Stream], pools: list[Any]) -> None:
    private.clear_cublas_workspaces()
    for pool in pools:
        private.release_pool(device, pool)
    _spare_lanes[device].extend(lanes)


class _Memory:
    """Streams to capture on, with a pool for each. No others share them, since cuBLAS has a workspace per stream."""

    def __init__(self, device: int) -> None:
        spares = _spare_lanes[device]
        self.device = device
        self.lanes = [
            spares.pop() if spares else torch.cuda.ExternalStream(_C.new_stream(device), device)
            for _ in range(_C.LANE_COUNT)
        ]
        self.pools = [torch.cuda.graph_pool_handle() for _ in self.lanes]
        # Once all of PyTorch's graphs of a pool have gone, it refuses another.
        self.first_torch_graph: torch.cuda.CUDAGraph | None = None
        self.most_saved_bytes = 0.0
        with contextlib.ExitStack() as stack:
            self.serve_lanes(stack, keeps_pools=True)
        weakref.finalize(self, _release, device, self.lanes, self.pools).atexit = False

    def serve_lanes(self, stack: contextlib.ExitStack, keeps_pools: bool = False) -> None:
        for lane, pool in zip(self.lanes, self.pools, strict=True):
            with torch.cuda.stream(lane):
                private.begin_allocating_to_pool(self.device, pool)
            if not keeps_pools:
                stack.callback(private.release_pool, self.device, pool)
            stack.callback(private.end_allocating_to_pool, self.device, pool)


class GraphPool:
    """Memory that lasts as long as any of its captures."""

    def __init__(self, device: int) -> None:
        self._device = device
        self._memory: weakref.ref[_Memory] | None = None

    def current_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device)

    @contextlib.contextmanager
    def using(self, stream: torch.cuda.Stream) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            yield

    def capture(self, with_generator: bool, saved_bytes: float) -> "Capture":
        memory = (self._memory and self._memory()) or _Memory(self._device)
        self._memory = weakref.ref(memory)
        # Earlier calls have left memory for their saved values in PyTorch's cache, which the pool cannot use.
        if saved_bytes > memory.most_saved_bytes * 1.25 + _LEAST_BYTES_TO_RELEASE:
            memory.most_saved_bytes = saved_bytes
            torch.cuda.empty_cache()
        return (CaptureWithGenerator if with_generator else Capture)(memory)


class Capture:
    """Of one graph, or of several if it is cut. PyTorch's random ops cannot be in them."""

    def __init__(self, memory: _Memory) -> None:
        self._memory = memory
        self._lanes = memory.lanes
        self._graphs: list[Any] = []
        self._forked = 1
        self._failure: str | None = None

    def __enter__(self) -> None:
        torch.cuda.current_blas_handle()  # A thread's first cannot be made during a capture.
        with contextlib.ExitStack() as stack:
            stack.enter_context(turn_to_capture())
            stack.enter_context(torch.cuda.stream(self._lanes[0]))
            stack.callback(self._free_workspaces)
            self._begin(stack)
            stack.callback(self._close)
            self._stack = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _begin(self, stack: contextlib.ExitStack) -> None:
        self._memory.serve_lanes(stack)
        _C.begin_capture(self._memory.device)

    def _end(self) -> None:
        self._graphs.append(_C.end_capture(self._memory.device))

    def _close(self) -> None:
        try:
            try:
                self.join()
            finally:
                self._end()
        except RuntimeError as error:
            self._failure = str(error)

    @staticmethod
    def _free_workspaces() -> None:
        """That frees those of every thread, so it waits for a time when none can be about to use its own."""
        if are_others_waiting():
            private.clear_cublas_workspaces()

    def cut(self) -> None:
        self._end()
        _C.begin_capture(self._memory.device)

    def finish(self) -> list[Any]:
        """A function that replays each graph, for as long as this object lives."""
        if self._failure:
            raise RuntimeError(self._failure)
        return [graph.replay for graph in self._graphs]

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


class CaptureWithGenerator(Capture):
    """PyTorch's own, which takes in random ops. No other thread could draw during it, or safely during a replay."""

    def _begin(self, stack: contextlib.ExitStack) -> None:
        graph = torch.cuda.CUDAGraph()
        # The generator keeps tensors for graphs, which later calls must be able to write to.
        with torch.inference_mode(False), torch.no_grad():
            graph.capture_begin(self._memory.pools[0], "relaxed")
        self._graphs.append(graph)
        self._memory.first_torch_graph = self._memory.first_torch_graph or graph

    def _end(self) -> None:
        # PyTorch puts its generator and its allocators back only if the capture ends well.
        has_failed = _C.restart_failed_capture(self._memory.device)
        with warnings.catch_warnings(action="ignore"):  # That the graph is empty.
            self._graphs[0].capture_end()
        if has_failed:
            raise RuntimeError("CUDA has invalidated the capture")
