"""Runs SiLU, and its gradient, as CUDA C++ kernels given as a string. Needs a GPU and NVIDIA's cuda-bindings."""

import ctypes
import functools
from typing import Any

import torch
import torch.nn.functional as F
from cuda.bindings import driver, nvrtc
from torch import Tensor

import fulmen.torch as ltorch
from comparison import compare, is_gpu_float
from fulmen.core.proxies import TensorProxy
from fulmen.core.transforms import get_grad, put_grads
from fulmen.extend import OperatorExecutor

THREADS = 256
SOURCE = """
extern "C" __global__ void silu(const float* x, float* result, long long count) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) result[i] = x[i] / (1 + expf(-x[i]));
}

extern "C" __global__ void silu_backward(const float* grad, const float* x, float* result, long long count) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  float opening = 1 / (1 + expf(-x[i]));
  result[i] = grad[i] * opening * (1 + x[i] * (1 - opening));
}
"""


def checked(status: int, result: Any = None) -> Any:
    if status != 0:
        raise RuntimeError(f"CUDA failed with {status!r}")
    return result


@functools.cache
def load(device: torch.device) -> driver.CUmodule:
    program = checked(*nvrtc.nvrtcCreateProgram(SOURCE.encode(), b"silu.cu", 0, [], []))
    architecture = b"--gpu-architecture=sm_%d%d" % torch.cuda.get_device_capability(device)
    checked(*nvrtc.nvrtcCompileProgram(program, 1, [architecture]))
    cubin = bytearray(checked(*nvrtc.nvrtcGetCUBINSize(program)))
    checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
    return checked(*driver.cuModuleLoadData(cubin))


def launch(name: bytes, *inputs: Tensor) -> Tensor:
    result = inputs[0].new_empty(inputs[0].shape)
    tensors = [*(x.contiguous() for x in inputs), result]
    values = (*(x.data_ptr() for x in tensors), result.numel())
    types = (*[ctypes.c_void_p] * len(tensors), ctypes.c_longlong)
    with torch.cuda.device(result.device):
        kernel = checked(*driver.cuModuleGetFunction(load(result.device), name))
        blocks, stream = -(-result.numel() // THREADS), torch.cuda.current_stream().cuda_stream
        checked(*driver.cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, (values, types), 0))
    return result


executor = OperatorExecutor("cuda_source")
forward = executor.register_operator("cuda_silu", like=ltorch.silu, fn=functools.partial(launch, b"silu"))
backward = executor.register_operator(
    "cuda_silu_backward", meta=lambda grad, x: TensorProxy(like=x), fn=functools.partial(launch, b"silu_backward")
)


def rule(x: TensorProxy) -> TensorProxy:
    result = forward(x)
    put_grads([x], [backward(get_grad(result), x)])
    return result


executor.register_implementation(ltorch.silu, forward, checker=is_gpu_float, grad_transform=rule)

if __name__ == "__main__":
    compare(lambda x: F.silu(x.T * 2) + 1, executor, torch.randn(100, 30, device="cuda", requires_grad=True))
