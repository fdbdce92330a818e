"""A script that runs one of Dynamo's graphs with Fulmen and eagerly, without the model that it came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fulmen._tools.scripts import random_tensor_source
from fulmen.dynamo._source import GraphSource

_SCRIPT = '''\
"""Runs a graph of torch.compile eagerly and with Fulmen, on random inputs, and compares results and gradients."""

{imports}
import fulmen

OPTIONS = {options}
{constants}

def compile_backward(function):
    return function


{definitions}

def make_inputs():
    return [
{inputs}    ]


def run(function):
    torch.manual_seed(0)
    inputs = make_inputs()
    with torch.set_grad_enabled({grad}){autocast}:
        outputs = function(*(x.clone() if i in {computed} else x for i, x in enumerate(inputs)))
    losses = [x.sum().real for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    if losses:
        torch.autograd.backward(losses)
    return outputs, [getattr(x, "grad", None) for x in inputs]


if __name__ == "__main__":
    expected = run(graph)
    actual = run(fulmen.jit(graph, **OPTIONS))
    torch.testing.assert_close(actual, expected, rtol={tolerance}, atol={tolerance}, equal_nan=True)
    print("Fulmen agrees with eager.")
'''


def _input_source(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    has_range = value.numel() and not value.is_floating_point() and not value.is_complex()
    bounds = [int(bound) for bound in value.long().aminmax()] if has_range else []
    source = random_tensor_source(value.shape, value.stride(), value.dtype, value.device, *bounds)
    return source + ".requires_grad_()" * value.requires_grad


def _is_literal(option: object) -> bool:
    return all(map(_is_literal, option)) if isinstance(option, list | tuple) else isinstance(option, int | str | None)


class Reproducer:
    """Notes a call's modes and the types of its arguments, and keeps none of them alive."""

    def __init__(self, args: Sequence[Any]) -> None:
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        is_plain = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
        autocast = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
        has_halves = autocast or any(tensor.is_floating_point() and tensor.itemsize < 4 for tensor in tensors)
        self._fields: dict[str, Any] = {
            "inputs": "".join(f"        {_input_source(arg)},\n" for arg in args) if is_plain else None,
            "computed": [i for i, arg in enumerate(args) if not getattr(arg, "is_leaf", True)],
            "grad": torch.is_grad_enabled(),
            "autocast": "".join(f', torch.autocast("{kind}", {dtype})' for kind, dtype in autocast.items()),
            "tolerance": 5e-2 if has_halves else 1e-3,
        }

    def save(
        self, path: Path, module: fx.GraphModule, sizes: dict[fx.Node, tuple[fx.Node, int]], options: dict[str, Any]
    ) -> None:
        if self._fields["inputs"] is None:
            raise ValueError(f"cannot write {path.name}: its graph takes a sparse or nested tensor")
        source = GraphSource(module, sizes, calls_from_user_lines=False)
        constants = ""
        if source.constants:
            torch.save(source.constants, path.with_suffix(".pt"))
            constants = 'globals().update(torch.load(__file__.removesuffix(".py") + ".pt", weights_only=False))\n'
        script = _SCRIPT.format(
            imports=source.imports,
            options={name: option for name, option in options.items() if _is_literal(option)},
            constants=constants,
            definitions=source.definitions,
            **self._fields,
        )
        path.write_text(script, encoding="utf-8")
