"""Tensors that pass from one stage of a pipeline to another, and their gradients that pass back."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen._ops.collectives import channels
from fulmen.distributed._backends import backends_of, twin_of
from fulmen.distributed._channel import Channel
from fulmen.distributed._operators import library


class Link(Channel):
    """A stage's connection to the others. Its rank is its number.

    Attributes:
        outbox: where sends are left to finish. With None, a send waits for its receiver.
        buffer_owners: the stage that updates each buffer, by name.
        has_talked: whether a message has come or gone since the stages last told each other what is frozen.
    """

    def __init__(self, group: Any) -> None:
        super().__init__("pp", group, averages=False)
        self.outbox: list[Any] | None = None
        self.buffer_owners: dict[str, int] = {}
        self.has_talked = True
        # On NCCL, two ranks that send to each other through one communicator would wait for each other.
        self._back = twin_of(group, dist.ProcessGroupNCCL) if backends_of(group).get("cuda") == "nccl" else None

    def _route(self, device: torch.device, source: int, destination: int) -> tuple[Any, torch.device]:
        """The group that carries a tensor of that device, and the device that it travels on."""
        gpu = device if device.type == "cuda" else self.gpu
        if self._back is None or gpu is None:
            return self.group, torch.device("cpu")
        return self.group if source < destination else self._back, gpu

    def send(self, x: Tensor, peer: int, label: str) -> None:
        self.has_talked = True
        group, device = self._route(x.device, self.rank, peer)
        carrier = _as_real(x.to(device).contiguous())
        sends = [self.agreement.announce(_description(label, x.shape, x.dtype), peer)]
        if carrier.numel():
            sends.append(group.send([carrier], peer, 0))
        finish_sends(sends) if self.outbox is None else self.outbox.extend(sends)

    def receive(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, peer: int, label: str) -> Tensor:
        self.has_talked = True
        self.agreement.expect(_description(label, shape, dtype), peer)
        group, way = self._route(device, peer, self.rank)
        carrier = torch.empty(shape, dtype=dtype, device=way)
        if carrier.numel():
            group.recv([_as_real(carrier)], peer, 0).wait()
        return carrier.to(device)


def _as_real(x: Tensor) -> Tensor:
    """NCCL has no complex types."""
    return torch.view_as_real(x) if x.is_complex() else x


def finish_sends(sends: list[Any]) -> None:
    while sends:
        sends.pop(0).wait()


def _description(label: str, shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{label}, {dtype}{list(shape)}"


# A token is a zero that ties a message to the results, so that backward reaches it.
def _token(like: Tensor) -> Tensor:
    return like.new_zeros((), dtype=torch.float32)


def _staged(*args: object) -> Tensor:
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
unstaged = _define(
    "unstaged",
    "(Tensor written, Tensor leaf, int stage, str name) -> Tensor",
    _staged,
    lambda written, leaf, *_: torch.empty_like(leaf),
    lambda ctx, gradient: (None,) * 4,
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
