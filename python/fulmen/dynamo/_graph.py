"""One of Dynamo's graphs, compiled."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fulmen._marks import mark_dynamic
from fulmen._pytorch.symbols import MARKS
from fulmen.dynamo._source import GraphSource


def _symbolic_sizes(node: fx.Node) -> dict[int, str]:
    example = node.meta.get("example_value")
    sizes = example.shape if isinstance(example, torch.Tensor) else ()
    return {dim: str(size) for dim, size in enumerate(sizes) if not str(size).isdigit()}


def _inputs_that_are_sizes(inputs: Sequence[fx.Node]) -> dict[fx.Node, tuple[fx.Node, int]]:
    """Dynamo passes each symbolic size as an integer too, which would hide that the two are the same."""
    places = {size: (node, dim) for node in inputs for dim, size in _symbolic_sizes(node).items()}
    examples = {node: node.meta.get("example_value") for node in inputs}
    return {node: places[str(x)] for node, x in examples.items() if isinstance(x, torch.SymInt) and str(x) in places}


@contextlib.contextmanager
def _marked_dynamic(inputs: Sequence[fx.Node], args: Sequence[Any]) -> Iterator[None]:
    marked = [(arg, dims) for node, arg in zip(inputs, args, strict=True) if (dims := _symbolic_sizes(node))]
    earlier = [vars(tensor).get(MARKS) for tensor, _ in marked]
    try:
        for tensor, dims in marked:
            mark_dynamic(tensor, list(dims))
        yield
    finally:
        for (tensor, _), marks in zip(marked, earlier, strict=True):
            vars(tensor).pop(MARKS, None)
            if marks is not None:
                setattr(tensor, MARKS, marks)


class CompiledGraph:
    """What Dynamo calls. `on_first_call` is shown the arguments that `function` gets."""

    def __init__(self, module: fx.GraphModule, jit: Callable[..., Any]) -> None:
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.sizes = _inputs_that_are_sizes(inputs)
        self.on_first_call: Callable[[Sequence[Any]], None] = lambda args: None
        self._passed = [i for i, node in enumerate(inputs) if node not in self.sizes]
        self._inputs = [inputs[i] for i in self._passed]
        self._has_run = False
        source = GraphSource(module, self.sizes, calls_from_user_lines=True)
        # Frames of Fulmen's own modules are passed over in the search for the user's line.
        namespace = {"__name__": __name__, "compile_backward": jit, **source.constants}
        exec(compile(source.imports + source.definitions, "<graph of torch.compile>", "exec"), namespace)
        self.function = jit(namespace["graph"])

    def __call__(self, *args: Any) -> Any:
        passed = [args[i] for i in self._passed] if self.sizes else args
        if self._has_run:
            return self.function(*passed)
        self._has_run = True
        self.on_first_call(passed)
        with _marked_dynamic(self._inputs, passed):
            return self.function(*passed)
