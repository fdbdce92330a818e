"""A model in stages, and the schedules that keep them busy with micro-batches."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen._function import CompiledFunction, Options
from fulmen._pytorch.trees import leaves, map_leaves
from fulmen.distributed import _messages
from fulmen.distributed._layout import Layout
from fulmen.distributed._pipelines.stages import KeepOwnStage
from fulmen.distributed._weight import Step, local

SCHEDULES = ("gpipe", "1f1b")


def _loss_of(model: Any, args: Any, kwargs: Any, loss_fn: Any, target: Any) -> Tensor:
    output = model(*args, **kwargs)
    if loss_fn is not None:
        output = loss_fn(output) if target is None else loss_fn(output, target)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or loss.ndim != 0:
        raise TypeError("a step needs a loss with no dimensions, from the model or from loss_fn")
    return loss


def _micro_batches(batch: Any, count: int) -> list[tuple[Any, float]]:
    """With the share of the batch that each is. A tensor of another length, such as a mask for all, goes to each."""
    size = next((len(x) for x in leaves(batch) if isinstance(x, Tensor) and x.ndim > 0), 0)
    if size < count:
        raise ValueError(f"a batch of {size} cannot be cut into {count} micro-batches")

    def rows(start: int, end: int) -> Any:
        return map_leaves(lambda x: x[start:end] if isinstance(x, Tensor) and x.shape[:1] == (size,) else x, batch)

    bounds = [(size * i // count, size * (i + 1) // count) for i in range(count)]
    return [(rows(start, end), (end - start) / size) for start, end in bounds]


class Pipeline(_messages.Link):
    def __init__(self, layout: Layout, group: Any, micro_batches: int, schedule: str) -> None:
        super().__init__(group)
        self.layout, self.micro_batches, self.schedule = layout, micro_batches, schedule
        self.compiled_step: CompiledFunction | None = None

    def keep_own_stage(self, stages: Mapping[str, int], device: torch.device | None) -> None:
        own_device = device or self.layout.device()
        if device is not None:
            self.layout.move_buffers(device)
        for weight in self.layout.manage_weights():
            weight.stage = stages[weight.name]
            if weight.stage != self.rank:
                weight.release(own_device)
            elif device is not None and not weight.parameter.is_meta:
                weight.hold(local(weight.parameter).detach().to(device))
            weight.steps = (*weight.steps, Step(_messages.staged, (weight.shape, weight.stage)))

    def share_frozen_weights(self) -> None:
        """Stages must agree on which messages have a gradient.

        They tell each other once before each step or plain call, however often their guards ask for it.
        """
        if self.outbox is not None or not self.has_talked:
            return
        weights = self.layout.weights
        flags = self.agreement.greatest([weight.is_held and weight.leaf.requires_grad for weight in weights])
        self.has_talked = False
        for weight, is_trained in zip(weights, flags, strict=True):
            if not weight.is_held:
                weight.leaf.requires_grad_(bool(is_trained))

    def _compiled(self, options: Options) -> CompiledFunction:
        own = KeepOwnStage(self.layout, shares_results=False)
        transforms = tuple(own if isinstance(each, KeepOwnStage) else each for each in options.transforms)
        if self.compiled_step is None or self._options is not options:
            self.compiled_step = CompiledFunction(_loss_of, options._replace(transforms=transforms))
            self._options: Options = options
        return self.compiled_step

    def step(self, options: Options, args: Any, kwargs: Any, loss_fn: Callable[..., Any] | None, target: Any) -> Tensor:
        run = self._compiled(options)
        batches = _micro_batches((args, kwargs, target), self.micro_batches)
        self.layout.refresh()
        # How many forward passes this stage may be ahead of its backward passes.
        lead = len(batches) if self.schedule == "gpipe" else self.size - 1 - self.rank
        under_way: collections.deque[tuple[Tensor, list[Any]]] = collections.deque()
        gradients_sent: list[Any] = []
        losses = []

        def backward() -> None:
            loss, sent = under_way.popleft()
            _messages.finish_sends(gradients_sent)
            self.outbox = gradients_sent
            if loss.requires_grad:
                loss.backward()
            _messages.finish_sends(sent)

        with self.layout.no_sync():
            try:
                for (micro_args, micro_kwargs, micro_target), share in batches:
                    self.outbox = []
                    loss = run(self.layout.model, micro_args, micro_kwargs, loss_fn, micro_target) * share
                    losses.append(loss.detach())
                    under_way.append((loss, self.outbox))
                    if len(under_way) > lead:
                        backward()
                while under_way:
                    backward()
                _messages.finish_sends(gradients_sent)
            finally:
                self.outbox = None
        total = torch.stack(losses).sum()
        dist.all_reduce(total, group=self.group)  # The other stages have zeros.
        return total
