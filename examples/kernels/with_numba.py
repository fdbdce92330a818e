"""Runs tanh, and its gradient, as Numba kernels. Needs a GPU and numba-cuda."""

import functools
import math
from typing import Any

import torch
from numba import cuda
from torch import Tensor

import fulmen.torch as ltorch
from comparison import compare, is_gpu_float
from fulmen.core.proxies import TensorProxy
from fulmen.core.transforms import get_grad, put_grads
from fulmen.extend import OperatorExecutor

THREADS = 256


@cuda.jit
def forward_kernel(x: Any, result: Any) -> None:
    i = cuda.grid(1)
    if i < result.size:
        result[i] = math.tanh(x[i])


@cuda.jit
def backward_kernel(grad: Any, y: Any, result: Any) -> None:
    i = cuda.grid(1)
    if i < result.size:
        result[i] = grad[i] * (1 - y[i] * y[i])


def launch(kernel: Any, *inputs: Tensor) -> Tensor:
    result = inputs[0].new_empty(inputs[0].shape)
    flat = [x.detach().reshape(-1) for x in (*inputs, result)]
    with cuda.gpus[result.device.index]:
        stream = cuda.external_stream(torch.cuda.current_stream(result.device).cuda_stream)
        kernel[-(-result.numel() // THREADS), THREADS, stream](*(cuda.as_cuda_array(x, sync=False) for x in flat))
    return result


executor = OperatorExecutor("numba")
forward = executor.register_operator("numba_tanh", like=ltorch.tanh, fn=functools.partial(launch, forward_kernel))
backward = executor.register_operator(
    "numba_tanh_backward", meta=lambda grad, y: TensorProxy(like=y), fn=functools.partial(launch, backward_kernel)
)


def rule(x: TensorProxy) -> TensorProxy:
    result = forward(x)
    put_grads([x], [backward(get_grad(result), result)])
    return result


executor.register_implementation(ltorch.tanh, forward, checker=is_gpu_float, grad_transform=rule)

if __name__ == "__main__":
    compare(lambda x: (x.T * 2).tanh() * x.T, executor, torch.randn(1000, 300, device="cuda", requires_grad=True))
