"""Runs the sine, and its gradient, as PyCUDA kernels. Needs a GPU, PyCUDA and nvcc."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from pycuda import driver
from pycuda.compiler import SourceModule
from torch import Tensor

import fulmen.torch as ltorch
from comparison import compare, is_gpu_float
from fulmen.core.proxies import TensorProxy
from fulmen.core.transforms import get_grad, put_grads
from fulmen.extend import OperatorExecutor

THREADS = 256
NON_BLOCKING = 1
SOURCE = """
__global__ void sine(const float* x, float* result, long long count) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) result[i] = sinf(x[i]);
}

__global__ void sine_backward(const float* grad, const float* x, float* result, long long count) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) result[i] = grad[i] * cosf(x[i]);
}
"""


@contextlib.contextmanager
def entered(context: Any) -> Iterator[None]:
    """PyCUDA keeps a stack of contexts for each thread, and backward runs on a thread of its own."""
    context.push()
    try:
        yield
    finally:
        context.pop()


@functools.cache
def load(device: torch.device) -> tuple[Any, SourceModule, driver.Stream]:
    driver.init()
    context = driver.Device(device.index).retain_primary_context()  # The one that PyTorch's memory is in.
    with entered(context):
        return context, SourceModule(SOURCE), driver.Stream(NON_BLOCKING)


def launch(name: str, *inputs: Tensor) -> Tensor:
    result = inputs[0].new_empty(inputs[0].shape)
    tensors = [*(x.contiguous() for x in inputs), result]
    arguments = *(np.uintp(x.data_ptr()) for x in tensors), np.int64(result.numel())
    context, module, stream = load(result.device)
    # PyCUDA cannot launch on a stream that it did not make, so its own waits for PyTorch's, and PyTorch's for it.
    current, own = torch.cuda.current_stream(result.device), torch.cuda.ExternalStream(stream.handle, result.device)
    own.wait_stream(current)
    with entered(context):
        grid = -(-result.numel() // THREADS), 1
        module.get_function(name)(*arguments, grid=grid, block=(THREADS, 1, 1), stream=stream)
    current.wait_stream(own)
    return result


executor = OperatorExecutor("pycuda")
forward = executor.register_operator("pycuda_sin", like=ltorch.sin, fn=functools.partial(launch, "sine"))
backward = executor.register_operator(
    "pycuda_sin_backward", meta=lambda grad, x: TensorProxy(like=x), fn=functools.partial(launch, "sine_backward")
)


def rule(x: TensorProxy) -> TensorProxy:
    result = forward(x)
    put_grads([x], [backward(get_grad(result), x)])
    return result


executor.register_implementation(ltorch.sin, forward, checker=is_gpu_float, grad_transform=rule)

if __name__ == "__main__":
    compare(lambda x: (x.T * 2).sin() * x.T, executor, torch.randn(100, 30, device="cuda", requires_grad=True))
