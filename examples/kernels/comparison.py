"""What the kernel examples share: a comparison of results and gradients with eager's."""

from collections.abc import Callable

import torch

import fulmen
from fulmen.core.proxies import TensorProxy
from fulmen.extend import OperatorExecutor


def compare(fn: Callable[..., torch.Tensor], executor: OperatorExecutor, *inputs: torch.Tensor) -> None:
    """The executor's first operator must run in the forward pass, and its second in the backward pass."""
    compiled = fulmen.jit(fn, executors=[executor, *fulmen.get_default_executors()], fullgraph=True)
    got, want = compiled(*inputs), fn(*inputs)
    cotangent = torch.randn_like(want)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(result, inputs, cotangent) for result in (got, want))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    traces = fulmen.last_traces(compiled)[-1], fulmen.last_backward_traces(compiled)[-1]
    for name, trace in zip(executor.opmap, traces, strict=True):
        assert name in [line.sym.name for line in trace.bound_symbols], f"{name} did not run"
    print(traces[0])
    print(f"{executor.name}: matches eager, with gradients")


def is_gpu_float(x: TensorProxy) -> bool:
    return x.device.type == "cuda" and x.dtype == torch.float32 and 0 not in x.shape
