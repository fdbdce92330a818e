"""Replicas that average their gradients."""

import collections
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._autograd.accumulation import will_accumulate
from fulmen._autograd.engine import RealHook
from fulmen._ops.collectives import wait_for_all
from fulmen._pytorch import private
from fulmen.core.proxies import TensorProxy
from fulmen.core.trace import from_trace, tracectx
from fulmen.core.transform_common import Transform
from fulmen.distributed import _hooks, _operators
from fulmen.distributed._buffers import SharedBuffers
from fulmen.distributed._channel import Channel, under_way
from fulmen.distributed._layout import Layout
from fulmen.distributed._weight import divided_like, local

_BEHIND = "some gradients are still local"
_skips = collections.Counter[None]()  # Not of the thread, since autograd has threads of its own.
_lock = threading.Lock()


@contextlib.contextmanager
def skip_data_parallel_grad_sync() -> Iterator[None]:
    """Backward passes keep their gradients local. The next one outside the context averages all that have piled up."""
    with _lock:
        _skips[None] += 1
    try:
        yield
    finally:
        with _lock:
            _skips[None] -= 1


class _Pass:
    """What is known about the backward pass under way."""

    def __init__(self, task: int, is_local: bool) -> None:
        self.task = task
        self.is_last = task >= 0 and not private.keeps_graph()  # Otherwise a later one may read the buffers.
        self.is_local = is_local  # Whether the collectives in traces do nothing.
        self.averaged: dict[int, Tensor] = {}  # Their buffers, by address.
        self.vouched: set[int] = set()  # The leaves whose whole gradient is in one of those.
        self.waiting: set[int] = set()  # Those whose post-accumulate hooks wait for an average.
        self.has_hooks: bool | None = None  # Whether any has hooks on its gradient, once that has been asked.


class Replicas(Channel):
    """Traces average the gradients that they compute, for as long as all ranks run the same collectives.

    Whatever reaches a parameter in another way, or once they have parted, is averaged when backward ends, or at
    once if something is about to see it.
    """

    def __init__(self, layout: Layout, group: Any, bucket_bytes: int, buffers: SharedBuffers | None) -> None:
        super().__init__("ddp", group, averages=True, bucket_bytes=bucket_bytes)
        self.layout = layout
        self._buffers = buffers
        self._pauses = 0
        self._pass: _Pass | None = None
        self._behind: set[int] = set()  # The leaves with local gradients in their `.grad`.
        self._parameters: dict[int, Tensor] = {}
        self._watched: dict[int, weakref.ref[Any]] = {}

    def watch(self) -> None:
        me = weakref.proxy(self)
        self._parameters = {id(parameter): parameter for _, parameter, _ in self.layout.leaves()}
        for name, parameter, _ in self.layout.leaves():
            hook = self._watched.get(id(parameter), lambda: None)()
            is_watched = hook is not None and hook in (private.gradient_hooks(parameter)[0] or {}).values()
            if is_watched or not (parameter.is_floating_point() or parameter.is_complex()):
                continue
            hook = RealHook(Replicas._on_gradient, me, name, id(parameter))
            self._watched[id(parameter)] = weakref.ref(hook)
            is_trained, parameter.requires_grad = parameter.requires_grad, True  # It may be trained later.
            handle = parameter.register_hook(torch.utils.hooks.unserializable_hook(hook))
            _hooks.put_first(private.gradient_hooks(parameter)[0], handle.id)
            parameter.register_post_accumulate_grad_hook(RealHook(Replicas._on_accumulation, me))
            parameter.requires_grad = is_trained

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
        if not self._is_paused():
            self._catch_up()
            self._share_buffers()

    def _is_paused(self) -> bool:
        return bool(self._pauses or _skips[None])

    def _current_pass(self) -> _Pass:
        task = private.current_graph_task()
        if self._pass is None or self._pass.task != task:
            self._pass = _Pass(task, self._is_paused())
            if task >= 0:
                private.at_end_of_backward(functools.partial(self._finish, self._pass))
        return self._pass

    def is_averaged(self, gradient: Tensor) -> bool:
        part = local(gradient)
        return not part.is_sparse and part.untyped_storage().data_ptr() in self._current_pass().averaged

    def _is_seen_early(self, state: _Pass, parameter: Tensor) -> bool:
        """Whether hooks or `autograd.grad` look at gradients before backward ends."""
        if state.has_hooks is None:
            tables = (private.gradient_hooks(each)[0] for each in self._parameters.values())
            state.has_hooks = any(map(_hooks.has_users_hooks, tables))
        with torch.enable_grad():
            return state.has_hooks or not will_accumulate(torch.autograd.graph.get_gradient_edge(parameter).node)

    def _on_gradient(self, name: str, key: int, gradient: Tensor | None) -> Tensor | None:
        state, parameter = self._current_pass(), self._parameters.get(key)
        if parameter is None:
            return None
        _hooks.take_over(private.gradient_hooks(parameter)[1])
        if gradient is None or self.is_averaged(gradient):
            state.vouched.add(key)
            return None
        if state.is_local or not self._is_seen_early(state, parameter):
            return None
        average = _operators.all_reduce(local(gradient).to_dense(), self.name, 0, 0, name, "", False)
        if not state.is_local:
            state.vouched.add(key)
        return average.to_sparse(1) if gradient.is_sparse else divided_like(gradient, average)

    def _on_accumulation(self, parameter: Tensor) -> None:
        state = self._current_pass()
        if id(parameter) not in state.vouched:
            self._behind.add(id(parameter))
        if id(parameter) in self._behind and not self._is_paused():
            state.waiting.add(id(parameter))
        else:
            _run_hooks_after_accumulation(parameter)

    def _stays_in_step(self, text: str) -> bool:
        return self.agreement.is_unanimous(_BEHIND if self._behind else text) and not self._behind

    def agree(self, summary: str, elements: int) -> None:
        state = self._current_pass()
        if state.task < 0:  # A trace that is run by hand.
            return super().agree(summary, elements)
        state.is_local = state.is_local or not self._stays_in_step(f"{summary} {elements}")

    def all_reduce(self, tensors: Sequence[Tensor]) -> Tensor:
        state = self._current_pass()
        if state.is_local:
            flat, unpack = self._pack(tensors, 1)
            return under_way(flat, None, unpack)
        buffer = super().all_reduce(tensors)
        state.averaged[buffer.data_ptr()] = buffer
        return buffer

    def _finish(self, state: _Pass) -> None:
        self._pass = None
        state.averaged.clear()
        if self._is_paused():
            return
        if state.is_local or not self._stays_in_step("the end of backward"):
            self._catch_up(state.waiting)
        if state.is_last:
            self._share_buffers()

    def _share_buffers(self) -> None:
        """Not when forward starts, as PyTorch has it, since one rank alone could then not evaluate the model."""
        if self._buffers is not None:
            self._buffers.broadcast(self)

    def _catch_up(self, waiting: Collection[int] = ()) -> None:
        """Averages whole `.grad`s, which leaves alone any part of them that is an average already."""
        leaves = list(self.layout.leaves())
        self.agreement.require(f"{len(leaves)} parameters", "their models")
        own = [id(p) in self._behind and p.grad is not None for _, p, _ in leaves]
        agreed = self.agreement.greatest(own + [id(p) in waiting for _, p, _ in leaves])
        flags, are_waiting = agreed[: len(own)], agreed[len(own) :]
        self._behind.clear()
        buckets: list[list[Any]] = []
        latest: dict[object, tuple[list[Any], int]] = {}
        for (_, parameter, _), is_behind in zip(leaves, flags, strict=True):
            if not is_behind:
                continue
            kind, size = (parameter.dtype, parameter.device), local(parameter).nbytes
            bucket, filled = latest.get(kind, ([], 0))
            if not bucket or filled + size > self.bucket_bytes:
                buckets.append(bucket := [])
                filled = 0
            bucket.append(parameter)
            latest[kind] = bucket, filled + size
        with torch.no_grad():
            started = [Channel.all_reduce(self, list(map(_dense_gradient, bucket))) for bucket in buckets]
            for bucket, buffer in zip(buckets, started, strict=True):
                for parameter, average in zip(bucket, wait_for_all(buffer), strict=True):
                    if parameter.grad.is_sparse:
                        parameter.grad = average.to_sparse(1)
                    else:
                        local(parameter.grad).copy_(average)
            for _, parameter, _ in itertools.compress(leaves, are_waiting):
                _run_hooks_after_accumulation(parameter)


def _run_hooks_after_accumulation(parameter: Tensor) -> None:
    for hook in _hooks.take_over(private.gradient_hooks(parameter)[1]):
        hook(parameter)


def _dense_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return local(parameter.grad).to_dense()


class AverageGradients(Transform):
    """Marks the parameters in a trace as replicated, which puts their all-reduces into its backward."""

    changes_results = False

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        layout = self._replicas.layout
        self._replicas.watch()
        lines = computation_trace.bound_symbols
        is_tracked = [any(out.requires_grad for out in line.flat_proxy_outs) for line in lines]
        uses = collections.Counter(
            x for line, tracked in zip(lines, is_tracked, strict=True) if tracked for x in line.flat_proxy_args
        )
        owners = collections.Counter(id(p) for m in layout.model.modules() for p in dict.values(m._parameters))
        known = {id(leaf): (name, owners[id(parameter)]) for name, parameter, leaf in layout.leaves()}
        trace = from_trace(computation_trace)
        marked: dict[TensorProxy, Any] = {}
        with tracectx(trace):
            for x, real in zip(trace.args, kwargs["example_inputs"], strict=True):
                name, owner_count = known.get(id(real), ("", 0))
                # A tied weight with a use in another segment is averaged once, at the end.
                if x.requires_grad and 0 < owner_count <= uses[x]:
                    marked[x] = _operators.replicated(x, self._replicas.name, 0, 0, name, "", False)
        trace.bound_symbols += [
            line.from_bsym_swap_proxies(marked, skip_output=True) if tracked else line
            for line, tracked in zip(lines, is_tracked, strict=True)
        ]
        return prologue_trace, trace, epilogue_trace
