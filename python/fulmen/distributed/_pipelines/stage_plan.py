"""Which stage of a pipeline holds each weight."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fulmen.core.proxies import TensorProxy
from fulmen.distributed._pipelines.stages import alive_before
from fulmen.distributed._rehearsal import Segment, matmul_of

# Operations in the time that one element takes to reach the next stage.
_COST_OF_CROSSING = 16


def stages_at_modules(model: torch.nn.Module, split_at: Sequence[str], count: int) -> dict[str, int]:
    """Each name starts a stage, which has the modules that were registered from there on."""
    names = [name for name, _ in model.named_modules()]
    if len(split_at) != count - 1:
        raise ValueError(f"{count} stages need {count - 1} names in split_at, not {len(split_at)}")
    for name in split_at:
        if name not in names:
            raise ValueError(f"the model has no submodule named {name!r}")
    starts = sorted(map(names.index, split_at))
    return {
        name: sum(start <= names.index(name.rpartition(".")[0]) for start in starts)
        for name, _ in model.named_parameters()
    }


def _work(line: Any) -> int:
    if line.subsymbols:
        return sum(map(_work, line.subsymbols))
    elements = sum(x.numel() for x in line.flat_proxy_outs[:1])
    name, operands = line.sym.name, line.flat_proxy_args
    if matmul := matmul_of(line):
        return int(2 * elements * matmul.a.shape[-1])
    if name == "convolution":
        return int(2 * elements * math.prod(operands[1].shape[1:]))
    return int(4 * elements * operands[1].shape[-2] if "scaled_dot_product" in name else elements)


def _least_crossing(lines: list[Any], ignored: set[Any], starts: list[int]) -> list[int]:
    """For each start, the fewest elements that are alive anywhere since the start before it."""
    alive = alive_before(lines, ignored, TensorProxy.numel)
    return [0] + [min(alive[before + 1 : start + 1]) for before, start in itertools.pairwise(starts)]


def balanced_stages(segments: list[Segment], names: list[str], count: int) -> dict[str, int]:
    """Makes the slowest stage as fast as it can be. Weights that come before a read of a value go to the first."""
    stages = {name: 0 for segment in segments[:-1] for name in segment.weights.values()}
    lines, weights = segments[-1].lines, dict(segments[-1].weights)
    units: dict[int, list[str]] = {}  # The weights that each line is the first to use.
    seen = set(stages)
    for i, line in enumerate(lines):
        used = [weights[x] for x in line.flat_proxy_args if x in weights]
        if used and line.sym.module == "torch.ops.fulmen":
            weights[line.output] = used[0]
        elif new := [name for name in used if name not in seen]:
            units[i] = new
            seen.update(new)
    starts = list(units)
    if len(starts) < count:
        raise ValueError(f"the model has {len(starts)} layers that a pipeline can separate, too few for {count} stages")
    total = [0, *itertools.accumulate(map(_work, lines))]
    before = [0, *(total[start] for start in starts[1:]), total[-1]]
    crossing = [*_least_crossing(lines, set(weights), starts), 0]

    # For the units so far, in this many stages: the slowest one's time, and where each starts.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for _ in range(count):
        best = {
            end: min(
                (max(time, before[end] - before[i] + _COST_OF_CROSSING * (crossing[i] + crossing[end])), [*cuts, i])
                for i, (time, cuts) in best.items()
                if i < end
            )
            for end in range(min(best) + 1, len(starts) + 1)
        }
    cuts = best[len(starts)][1]
    for i, unit in enumerate(units.values()):
        stages |= dict.fromkeys(unit, sum(cut <= i for cut in cuts[1:]))
    # One that the example did not use stays with its neighbour.
    for previous, name in itertools.pairwise(["", *names]):
        stages.setdefault(name, stages.get(previous, 0))
    return stages
