"""Runs the sigmoid, and its gradient, as CuPy kernels. Needs a GPU and CuPy."""

import functools

import cupy
import torch
from torch import Tensor

import fulmen.torch as ltorch
from comparison import compare, is_gpu_float
from fulmen.core.proxies import TensorProxy
from fulmen.core.transforms import get_grad, put_grads
from fulmen.extend import OperatorExecutor

forward_kernel = cupy.ElementwiseKernel("float32 x", "float32 y", "y = 1 / (1 + expf(-x))", "sigmoid")
backward_kernel = cupy.ElementwiseKernel("float32 dy, float32 y", "float32 dx", "dx = dy * y * (1 - y)", "slope")


def launch(kernel: cupy.ElementwiseKernel, *inputs: Tensor) -> Tensor:
    result = torch.empty_like(inputs[0])
    stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream(result.device))
    with cupy.cuda.Device(result.device.index), stream:
        kernel(*(cupy.from_dlpack(x.detach()) for x in (*inputs, result)))
    return result


executor = OperatorExecutor("cupy")
forward = executor.register_operator("cupy_sigmoid", like=ltorch.sigmoid, fn=functools.partial(launch, forward_kernel))
backward = executor.register_operator(
    "cupy_sigmoid_backward", meta=lambda grad, y: TensorProxy(like=y), fn=functools.partial(launch, backward_kernel)
)


def rule(x: TensorProxy) -> TensorProxy:
    result = forward(x)
    put_grads([x], [backward(get_grad(result), result)])
    return result


executor.register_implementation(ltorch.sigmoid, forward, checker=is_gpu_float, grad_transform=rule)

if __name__ == "__main__":
    compare(lambda x: (x.T * 2).sigmoid() * x.T, executor, torch.randn(100, 30, device="cuda", requires_grad=True))
