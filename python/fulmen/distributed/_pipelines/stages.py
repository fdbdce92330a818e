"""Cuts a trace into the stages of a pipeline, and keeps this rank's."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from fulmen._errors import TransformError
from fulmen.core import prims
from fulmen.core.proxies import TensorProxy
from fulmen.core.symbol import Symbol
from fulmen.core.trace import from_trace, tracectx
from fulmen.core.transform_common import Transform
from fulmen.distributed import _messages
from fulmen.distributed._layout import Layout

_SAME = Symbol("same", lambda x: x, module="")


def _is_weight(line: Any) -> bool:
    return bool(line.sym.module == "torch.ops.fulmen" and line.sym.name == "staged")


def _is_store(line: Any) -> bool:
    return bool(line.sym.module == "torch.ops.fulmen" and line.sym.name == "unstaged")


def _add_store(layout: Layout, trace: Any, line: Any, written: Any) -> None:
    """Computes a leaf's new value. On other stages it has no elements, and stays."""
    _, part, stage, name = line.args
    if stage == layout.channels["pp"].rank:
        weight = next(weight for weight in layout.weights if weight.name == name)
        with tracectx(trace), torch.no_grad():
            part = weight.changed_part(written, part, layout.sharing_groups()).contiguous()
    trace.bound_symbols.append(_SAME.bind(part, output=line.output))


def _live_lines(trace: Any) -> list[Any]:
    needed: set[TensorProxy] = set()
    lines = []
    for line in reversed(trace.bound_symbols):
        if (line.has_effects and not _is_weight(line)) or needed.intersection(line.flat_proxy_outs):
            needed.update(line.flat_proxy_args)
            lines.append(line)
    return lines[::-1]


def alive_before(lines: list[Any], ignored: set[Any], measure: Callable[[TensorProxy], int]) -> list[int]:
    """For each line, the measure of the tensors that were made before it, and that it or a later one reads."""
    last_uses = {x: i for i, line in enumerate(lines[:-1]) for x in line.flat_proxy_args}
    changes = [0] * (len(lines) + 1)
    for i, line in enumerate(lines):
        for x in line.flat_proxy_outs:
            if x in last_uses and x not in ignored:
                changes[i + 1] += measure(x)
                changes[last_uses[x] + 1] -= measure(x)
    return list(itertools.accumulate(changes))


def _running_stages(lines: list[Any]) -> list[int]:
    """A stage starts where the least is alive between the last weight of the one before and its own first."""
    weights = {line.output: line.args[2] for line in lines if _is_weight(line)}
    updates = {line.args[1] for line in lines if line.sym is prims.write}  # A buffer's new value stays on its stage.
    crossing = alive_before(lines, weights.keys() | updates, TensorProxy.dim)  # Sizes would pin symbols.
    stages = [0] * len(lines)
    stage = earliest = 0
    for i, line in enumerate(lines):
        needed = [weights[x] for x in line.flat_proxy_args if x in weights]
        if needed and max(needed) > stage:
            stage, start = max(needed), min(range(earliest, i + 1), key=crossing.__getitem__)
            stages[start:] = [stage] * (len(lines) - start)
        earliest = i + 1 if needed else earliest
    return stages


class _Cut:
    """All ranks walk the same lines, so each pair meets its messages in the same order."""

    def __init__(self, link: _messages.Link, trace: Any, everywhere: set[TensorProxy]) -> None:
        self.link, self.trace = link, from_trace(trace)
        # An earlier segment's results are right only on the first stage. A value with no owner is computed by all.
        self.owners: dict[TensorProxy, int] = {x: 0 for x in trace.args if x not in everywhere}
        self.delivered: dict[tuple[TensorProxy, int, bool], Any] = {}
        self.tokens: list[TensorProxy] = []

    def deliver(self, x: TensorProxy, stage: int, with_gradient: bool = True) -> Any:
        """What that stage knows `x` as."""
        owner = self.owners.get(x, stage)
        key = x, stage, with_gradient and x.requires_grad
        if owner == stage or key in self.delivered:
            return self.delivered.get(key, x)
        label = f"message {len(self.delivered)} of the trace"
        self.delivered[key], token = x, None
        with tracectx(None):
            anchor = torch.zeros((), device=str(x.device), requires_grad=key[2])
        with tracectx(self.trace):
            if self.link.rank == owner:
                token = _messages.send(x if key[2] else x.detach(), self.link.name, stage, label)
            elif self.link.rank == stage:
                self.delivered[key], token = _messages.receive(anchor, x.shape, x.dtype, self.link.name, owner, label)
        if token is not None and key[2]:
            self.tokens.append(token)
        return self.delivered[key]

    def place(self, line: Any, stage: int) -> None:
        if _is_weight(line):
            stage, line = line.args[2], _SAME.bind(line.args[0], output=line.output)
        elif line.sym is prims.write:
            destination, source = line.args
            line = line.from_bsym(args=(destination, self.deliver(source, stage, with_gradient=False)))
        elif not line.has_effects and not any(x in self.owners for x in line.flat_proxy_args):
            self.trace.bound_symbols.append(line)
            return
        else:
            swaps = {x: self.deliver(x, stage) for x in line.flat_proxy_args}
            line = line.from_bsym_swap_proxies(swaps, skip_output=True)
        self.owners |= dict.fromkeys(line.flat_proxy_outs, stage)
        if stage == self.link.rank:
            self.trace.bound_symbols.append(line)

    def finish(self, outputs: list[Any], shares_results: bool) -> Any:
        results = list(outputs)
        for i, x in enumerate(outputs):
            if shares_results:
                results[i] = [self.deliver(x, stage, False) for stage in range(self.link.size)][self.link.rank]
            elif self.owners.get(x, self.link.rank) != self.link.rank:
                with tracectx(self.trace):
                    results[i] = torch.zeros(x.shape, dtype=x.dtype, device=str(x.device))
        with tracectx(self.trace):
            for i, x in enumerate(outputs):
                if x.requires_grad and x in self.owners:
                    with tracectx(None):
                        anchor = torch.zeros((), device=str(x.device), requires_grad=True)
                    results[i] = results[i] + sum(self.tokens, start=torch.mul(anchor, 0)).to(x.dtype)
            prims.python_return(tuple(results))
        return self.trace


class KeepOwnStage(Transform):
    """With `shares_results`, every rank returns the results. Otherwise those of other stages are zeros."""

    def __init__(self, layout: Layout, shares_results: bool) -> None:
        self._layout, self._shares_results = layout, shares_results

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        lines = _live_lines(computation_trace)
        if epilogue_trace.python():
            trace = self._cut(computation_trace, lines, kwargs["example_inputs"], set(kwargs["constants"]))
        else:
            trace = self._before_a_read(computation_trace, lines)
        return prologue_trace, trace, epilogue_trace

    def _before_a_read(self, original: Any, lines: list[Any]) -> Any:
        """All ranks run such a segment, to take the same path after it. Weights that they lack are NaN."""
        trace = from_trace(original)
        for line in lines:
            if _is_weight(line):
                x, shape, stage = line.args
                if stage > 0:
                    raise TransformError("the model reads a tensor's value after the first stage; cut it later")
                if self._layout.channels["pp"].rank > 0:
                    with tracectx(trace):
                        x = (x.sum() + torch.nan).expand(shape)
                line = _SAME.bind(x, output=line.output)
            _add_store(self._layout, trace, line, line.args[0]) if _is_store(line) else trace.bound_symbols.append(line)
        return trace

    def _cut(self, original: Any, lines: list[Any], examples: list[Any], constants: set[Any]) -> Any:
        link = self._layout.channels["pp"]
        names = {id(buffer): name for name, buffer in self._layout.model.named_buffers()}
        leaves = {id(weight.leaf) for weight in self._layout.weights}
        inputs = dict(zip(original.args, examples, strict=True))
        buffers = {x: names[id(real)] for x, real in inputs.items() if id(real) in names}
        cut = _Cut(link, original, constants | buffers.keys() | {x for x in inputs if id(inputs[x]) in leaves})
        written = {line.args[0] for line in lines if line.sym is prims.write}
        for line, stage in zip(lines[:-1], _running_stages(lines), strict=False):
            if _is_store(line):
                _add_store(self._layout, cut.trace, line, cut.deliver(line.args[0], line.args[2], with_gradient=False))
                continue
            if line.sym is prims.write:
                destination = line.args[0]
                for each in [cut.owners.get(destination, stage)] if destination in buffers else range(link.size):
                    cut.place(line, each)
                continue
            for x in line.flat_proxy_args:
                if x in written and x in buffers and x not in cut.owners:
                    cut.owners[x] = link.buffer_owners[buffers[x]] = stage
            cut.place(line, stage)
        return cut.finish(list(original.output), self._shares_results)
