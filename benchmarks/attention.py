"""Times attention on the CPU, compiled with Fulmen's kernels and with PyTorch's, in turns."""

import argparse
import os
import statistics
import sys
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import fulmen
from benchmarks.kernels import passes
from benchmarks.runner import meters, report
from examples.agreement import TOLERANCES, check_agreement


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    length: int
    features: int

    def operands(self) -> tuple[Tensor, ...]:
        """Queries, keys and values, laid out as projections leave them."""
        counts = (self.heads, self.kv_heads, self.kv_heads)
        projected = (torch.randn(self.batch, self.length, count, self.features) for count in counts)
        return tuple(x.transpose(1, 2).requires_grad_() for x in projected)

    def options(self, kind: str) -> dict[str, Any]:
        if kind != "masked":
            return {"is_causal": kind == "causal"}
        hidden = torch.rand(self.batch, 1, self.length, self.length) < 0.25
        return {"attn_mask": torch.where(hidden, -torch.inf, 0.0)}


SHAPES = (
    Shape(64, 8, 8, 16, 64),
    Shape(32, 8, 8, 17, 64),
    Shape(16, 8, 8, 33, 64),
    Shape(8, 8, 8, 64, 32),
    Shape(1, 32, 32, 64, 128),
    Shape(4, 4, 4, 128, 64),
    Shape(1, 32, 32, 256, 128),
    Shape(1, 32, 32, 512, 128),
    Shape(1, 32, 8, 512, 128),
    Shape(1, 8, 8, 512, 256),
    Shape(1, 8, 1, 512, 64),
    Shape(1, 1, 1, 512, 64),
)
LONG_SHAPES = (
    Shape(1, 12, 12, 1024, 64),
    Shape(1, 32, 8, 2048, 128),
    Shape(1, 8, 8, 4096, 128),
)


def checked_passes(
    provider: str, operands: tuple[Tensor, ...], options: dict[str, Any]
) -> tuple[meters.Step, meters.Step]:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)

    compiled = fulmen.compile(attend, fullgraph=True)
    with mock.patch.dict(os.environ, FULMEN_CPU_ATTENTION=provider):
        forward, backward, results = passes(compiled, operands)
    if provider == "fulmen" and not any(call.sym.is_fusion for call in fulmen.last_traces(compiled)[-1].bound_symbols):
        raise SystemExit("Fulmen leaves attention of this shape to PyTorch")
    names = ("output", "query's gradient", "key's gradient", "value's gradient")
    got, want = (dict(zip(names, tensors, strict=True)) for tensors in (results, passes(attend, operands)[2]))
    check_agreement(got, want, TOLERANCES[torch.float32])
    return forward, backward


def compare(theirs: meters.Step, ours: meters.Step, turns: int) -> str:
    samples = [[meters.seconds_per_call(step, "cpu") for step in (theirs, ours)] for _ in range(turns)]
    their_seconds, our_seconds = map(statistics.median, zip(*samples, strict=True))
    return f"{report.duration(our_seconds)}, {their_seconds / our_seconds:.2f}x"


def row(shape: Shape, kind: str, turns: int) -> list[str]:
    operands, options = shape.operands(), shape.options(kind)
    theirs, ours = (checked_passes(provider, operands, options) for provider in ("torch", "fulmen"))
    return [*map(str, shape), *map(partial(compare, turns=turns), theirs, ours)]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    add = parser.add_argument
    add("--shape", nargs=len(Shape._fields), type=int, metavar="N", help=f"{', '.join(Shape._fields)} (default: many)")
    add("--long", action="store_true", help="time shapes with 1,024 keys or more")
    add("--kind", choices=("causal", "open", "masked"), default="causal", help="(default: causal)")
    add("--turns", type=int, default=25, help="calls of each pass (default: 25)")
    options = parser.parse_args(arguments)
    if min(options.turns, *(options.shape or [1])) < 1:
        parser.error("--turns and each size must be at least 1")
    shapes = [Shape(*options.shape)] if options.shape else LONG_SHAPES if options.long else SHAPES
    if any(shape.heads % shape.kv_heads for shape in shapes):
        parser.error("heads must be a multiple of kv_heads")
    rows = (row(shape, options.kind, options.turns) for shape in shapes)
    print(report.markdown((*Shape._fields, "forward", "backward"), rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
