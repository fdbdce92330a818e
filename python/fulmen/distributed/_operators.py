"""The collectives as differentiable operators. The compiler has its own rules for them; these are eager's."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fulmen._ops.collectives import channels, wait
from fulmen.distributed._channel import own_span

library = torch.library.Library("fulmen", "FRAGMENT")
_SIGNATURE = "(Tensor x, str group, int dim, int size, str name, str bucket, bool again) -> Tensor"
_ADJOINTS = (("replicated", "all_reduce"), ("own_part", "all_gather"), ("reduce_scatter", "unshard"))


def _run(kind: str, x: Tensor, group: str, dim: int, size: int, name: str, *hints: object) -> Any:
    channel = channels[group]
    if kind == "replicated":
        return x.clone()
    if kind == "own_part":
        return x.narrow(dim, *own_span(size, channel.rank, channel.size)).clone()
    channel.agree(f"{kind} of {name}, in eager", size * (x.numel() if kind == "all_gather" else 1) or x.numel())
    if kind == "all_reduce":
        return wait(channel.all_reduce([x]))
    start = channel.reduce_scatter if kind == "reduce_scatter" else channel.all_gather
    return wait(start([x], [dim], [size])).detach()  # Autograd would not let the program write to a view.


def _result(kind: str, x: Tensor, group: str, dim: int, size: int, *hints: object) -> Tensor:
    shape, channel = list(x.shape), channels[group]
    if kind in ("all_gather", "unshard"):
        shape[dim] = size
    elif kind in ("own_part", "reduce_scatter"):
        shape[dim] = own_span(size, channel.rank, channel.size)[1]
    return x.new_empty(shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _backward(adjoint: str, ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return getattr(torch.ops.fulmen, adjoint)(gradient, *ctx.arguments), *[None] * len(ctx.arguments)


for _kind, _adjoint in (*_ADJOINTS, *map(reversed, _ADJOINTS)):
    library.define(_kind + _SIGNATURE)
    library.impl(_kind, functools.partial(_run, _kind), "CompositeExplicitAutograd")
    torch.library.register_fake(f"fulmen::{_kind}", functools.partial(_result, _kind), lib=library)
    torch.library.register_autograd(
        f"fulmen::{_kind}", functools.partial(_backward, _adjoint), setup_context=_remember, lib=library
    )


def _merged_writes(new: Tensor, old: Tensor, group: str, name: str) -> Tensor:
    """Each element as the first rank that changed it has it."""
    channel = channels[group]
    channel.agreement.require(f"a write to {name}", "the weights that they write to")
    writer = torch.where(new != old, channel.rank, channel.size).int()
    dist.all_reduce(writer, dist.ReduceOp.MIN, channel.group)
    total = torch.where(writer == channel.rank, new, 0).contiguous()
    dist.all_reduce(total, group=channel.group)
    return torch.where(writer < channel.size, total, old).contiguous()


library.define("merged_writes(Tensor new, Tensor old, str group, str name) -> Tensor")
library.impl("merged_writes", _merged_writes, "CompositeExplicitAutograd")
torch.library.register_fake("fulmen::merged_writes", lambda new, *_: new.new_empty(new.shape), lib=library)

merged_writes = torch.ops.fulmen.merged_writes.default
replicated = torch.ops.fulmen.replicated.default
all_reduce = torch.ops.fulmen.all_reduce.default
all_gather = torch.ops.fulmen.all_gather.default
unshard = torch.ops.fulmen.unshard.default
