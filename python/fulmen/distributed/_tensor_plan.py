"""Finds the blocks of a trace that tensor parallelism can divide with one all-reduce each way."""

import collections
from typing import Any, NamedTuple

from fulmen.distributed._rehearsal import Segment, matmul_of

_RESHAPES = ("view", "reshape", "unflatten", "_unsafe_view")


class _Layer(NamedTuple):
    line: Any
    input: Any
    weight: str
    bias: str | None
    outputs: int


def _layers(segment: Segment) -> dict[Any, _Layer]:
    layers = {}
    for line in segment.lines:
        if (matmul := matmul_of(line)) and matmul.b in segment.weights and matmul.b.ndim == 2:
            names = segment.weights[matmul.b], segment.weights.get(matmul.bias)
            layers[line] = _Layer(line, matmul.a, *names, 0 if matmul.is_transposed else 1)
    return layers


def _mixes_features(line: Any, width: int) -> bool:
    """Whether it needs all of a layer's outputs at once, as a norm does, or the split of a joint q, k and v."""
    for inner in line.subsymbols or [line]:
        if inner is not line and _mixes_features(inner, width):
            return True
        x = next(iter(inner.flat_proxy_args), None)
        if inner.sym.is_prim and x is not None and x.ndim > 0 and x.shape[-1] == width:
            last = x.ndim - 1
            if inner.sym.name == "slice" and inner.args[1] == last and inner.args[3] != width:
                return True
            if inner.sym.name in ("sum", "amax") and last in inner.args[1]:
                return True
    return False


class _Graph:
    def __init__(self, segment: Segment) -> None:
        self.layers = _layers(segment)
        self.makers = {out: line for line in segment.lines for out in line.flat_proxy_outs}
        self.readers = collections.defaultdict(list)
        for line in segment.lines:
            for x in line.flat_proxy_args:
                self.readers[x].append(line)

    def feeders(self, layer: _Layer) -> list[_Layer]:
        """The layers from whose outputs this one's input follows."""
        pending = [layer.input]
        seen: dict[Any, None] = {}
        while pending:
            line = self.makers.get(pending.pop())
            if line is not None and line not in seen:
                seen[line] = None
                pending += () if line in self.layers else line.flat_proxy_args
        return [self.layers[line] for line in seen if line in self.layers]

    def followers(self, layer: _Layer) -> list[Any]:
        """The lines that follow from its output, up to and with the next layers."""
        pending = list(layer.line.flat_proxy_outs)
        seen: dict[Any, None] = {}
        while pending:
            for line in self.readers[pending.pop()]:
                if line not in seen:
                    seen[line] = None
                    pending += () if line in self.layers else line.flat_proxy_outs
        return list(seen)


def _check_heads(layer: _Layer, followers: list[Any], ranks: int) -> None:
    width = layer.line.output.shape[-1]
    for line in followers:
        if line.sym.name not in _RESHAPES or line.args[0].shape[-1] != width or line.output.ndim < 2:
            continue
        heads, head_size = line.output.shape[-2:]
        if heads * head_size == width and line.output.ndim > line.args[0].ndim and heads % ranks and heads > 1:
            name = layer.weight.removesuffix(".weight")
            raise ValueError(f"{name} has {heads} heads, which {ranks} ranks do not divide")


def plan_tensor_parallelism(segments: list[Segment], ranks: int) -> dict[str, int]:
    """A block is some layers, cut by columns, that feed just one other, cut by rows. Gives each weight's cut."""
    cuts: dict[str, int] = {}
    for segment in segments:
        graph = _Graph(segment)
        for last in graph.layers.values():
            first = graph.feeders(last)
            if not first or any(layer.weight in cuts for layer in (*first, last)):
                continue
            followers = [(layer, graph.followers(layer)) for layer in first]
            if any(
                line is not last.line and (line in graph.layers or _mixes_features(line, layer.line.output.shape[-1]))
                for layer, lines in followers
                for line in lines
            ):
                continue
            for layer, lines in followers:
                _check_heads(layer, lines, ranks)
                cuts |= {layer.weight: layer.outputs} | ({layer.bias: 0} if layer.bias else {})
            cuts[last.weight] = 1 - last.outputs
    return cuts
