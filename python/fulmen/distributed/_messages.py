"""Tensors that pass from one stage of a pipeline to another, and their gradients that pass back."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen._pytorch.collectives import channels
from fulmen.distributed._channel import Channel
from fulmen.distributed._operators import library


class Link(Channel):
    """A stage's connection to the others. Its rank is its number.

    Attributes:
        outbox: where sends are left to finish. With None, a send waits for its receiver.
        buffer_owners: the stage that updates each buffer, by name.
    """

    def __init__(self, group: Any) -> None:
        super().__init__("pp", group, averages=False)
        self.outbox: list[Any] | None = None
        self.buffer_owners: dict[str, int] = {}
        self._is_gloo = dist.get_backend(group) != "nccl"
        # On NCCL, two ranks that send to each other through one communicator would wait for each other.
        ranks = dist.get_process_group_ranks(group)
        self._back = group if self._is_gloo or self.size == 1 else dist.new_group(ranks, use_local_synchronization=True)

    def send(self, x: Tensor, peer: int, label: str) -> None:
        carrier = (x.cpu() if self._is_gloo else x).contiguous()
        sends = [self.agreement.announce(_description(label, x.shape, x.dtype), peer)]
        if carrier.numel():
            sends.append(dist.isend(carrier, self.global_rank(peer), self.group if peer > self.rank else self._back))
        finish_sends(sends) if self.outbox is None else self.outbox.extend(sends)

    def receive(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, peer: int, label: str) -> Tensor:
        self.agreement.expect(_description(label, shape, dtype), peer)
        carrier = torch.empty(shape, dtype=dtype, device="cpu" if self._is_gloo else device)
        if carrier.numel():
            dist.recv(carrier, self.global_rank(peer), self.group if peer < self.rank else self._back)
        return carrier.to(device)


def finish_sends(sends: list[Any]) -> None:
    while sends:
        sends.pop(0).wait()


def _description(label: str, shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{label}, {dtype}{list(shape)}"


# A token is a zero that ties a message to the results, so that backward reaches it.
def _token(like: Tensor) -> Tensor:
    return like.new_zeros((), dtype=torch.float32)


def _staged(x: Tensor, shape: Sequence[int], stage: int) -> Tensor:
    raise RuntimeError("a pipeline's weights are on several ranks, so it runs only through its compiled module")


def _send(x: Tensor, group: str, peer: int, label: str) -> Tensor:
    channels[group].send(x, peer, label)
    return _token(x)


def _receive(anchor: Tensor, shape: Sequence[int], dtype: torch.dtype, group: str, peer: int, label: str) -> Any:
    return channels[group].receive(shape, dtype, anchor.device, peer, label), _token(anchor)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.shape, ctx.dtype, (ctx.group, ctx.peer, label) = inputs[0].shape, inputs[0].dtype, inputs[-3:]
    ctx.label = f"the gradient of {label}"


def _send_backward(ctx: Any, token: Tensor) -> Any:
    return torch.ops.fulmen.receive(token, ctx.shape, ctx.dtype, ctx.group, ctx.peer, ctx.label)[0], None, None, None


def _receive_backward(ctx: Any, gradient: Tensor, token: Tensor) -> Any:
    torch.ops.fulmen.send(gradient, ctx.group, ctx.peer, ctx.label)
    return (None,) * 6


def _define(name: str, signature: str, run: Any, fake: Any, backward: Any) -> Any:
    library.define(name + signature)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fulmen::{name}", fake, lib=library)
    torch.library.register_autograd(f"fulmen::{name}", backward, setup_context=_remember, lib=library)
    return getattr(torch.ops.fulmen, name).default


staged = _define(
    "staged",
    "(Tensor x, int[] shape, int stage) -> Tensor",
    _staged,
    lambda x, shape, stage: x.new_empty(shape),
    lambda ctx, gradient: (None,) * 3,
)
send = _define(
    "send", "(Tensor x, str group, int peer, str label) -> Tensor", _send, lambda x, *_: _token(x), _send_backward
)
receive = _define(
    "receive",
    "(Tensor anchor, SymInt[] shape, ScalarType dtype, str group, int peer, str label) -> (Tensor, Tensor)",
    _receive,
    lambda anchor, shape, dtype, *_: (anchor.new_empty(shape, dtype=dtype), _token(anchor)),
    _receive_backward,
)
