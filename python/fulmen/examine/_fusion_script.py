"""A script that runs one fusion without its model."""

from typing import Any

import torch

from fulmen._tools.scripts import random_tensor_source
from fulmen._trace import op_facts
from fulmen._trace.op_facts import facts

_SCRIPT = '''\
"""Runs {name} on random inputs, as generated code and primitive by primitive, and compares the two."""

import torch

import fulmen
import fulmen.torch as ltorch
from fulmen._tools import fusion_prims as fusion
from fulmen.core import prims

{symbols}
def {name}({parameters}):
{body}    return {results},


def make_inputs():
    torch.manual_seed(0)
    return [
{inputs}    ]


if __name__ == "__main__":
    compiled = fulmen.jit({name}, fullgraph=True)
    actual, expected = compiled(*make_inputs()), {name}(*make_inputs())
    for _, kernel in fulmen.examine.get_fusions(fulmen.last_traces(compiled)[-1]):
        print(kernel.source)
    torch.testing.assert_close(actual, expected, rtol={tolerance}, atol={tolerance}, equal_nan=True)
    print("The kernel agrees with its primitives.")
'''


def _input_source(tensor: op_facts.Layout, may_be_index: bool) -> str:
    bounds = (0, 1) if tensor.dtype == torch.bool else (0, 0) if may_be_index else (1, 9)
    return random_tensor_source(tensor.sizes, tensor.strides, tensor.dtype, tensor.device, *bounds)


def get_nvfuser_repro(trace: Any, fusion_name: str, /) -> str:
    """The text of a script that compiles and runs one of a trace's fusions, with the sizes that were traced."""
    fusions = [op for segment in op_facts.segments_of(trace) for op in segment.ops if op.is_fusion]
    fusion = next((op for op in fusions if op.name == fusion_name), None)
    if fusion is None:
        names = ", ".join(op.name for op in fusions) or "none"
        raise ValueError(f"this trace has no fusion called {fusion_name!r}; it has {names}")
    operands = op_facts.operands(fusion)
    has_indices = any("index" in op.name or op.name == "gather" for op in fusion.body)
    dtypes = {tensor.dtype for op in fusion.body for tensor in op_facts.results(op)}
    return _SCRIPT.format(
        name=fusion_name,
        symbols="".join(
            f'{name} = float("{value}")\n' if isinstance(value, float) else f"{name} = {value}\n"
            for name, value in facts.traced_symbols(fusion).items()
        ),
        parameters=", ".join(tensor.name for tensor in operands),
        body="".join(f"    {op}\n" for op in fusion.body),
        results=", ".join(tensor.name for tensor in op_facts.results(fusion)),
        inputs="".join(f"        {_input_source(tensor, has_indices)},\n" for tensor in operands),
        tolerance=5e-2 if dtypes & {torch.float16, torch.bfloat16} else 1e-3,
    )
