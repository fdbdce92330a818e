"""Runs a Python function of your model, and its gradient, as Triton kernels. Needs a GPU."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from comparison import compare
from fulmen.core.proxies import TensorProxy
from fulmen.core.transforms import get_grad, put_grads
from fulmen.extend import OperatorExecutor

BLOCK = 1024


@triton.jit
def forward_kernel(gates: tl.tensor, ups: tl.tensor, results: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate, up = tl.load(gates + i, i < count).to(tl.float32), tl.load(ups + i, i < count)
    tl.store(results + i, gate * tl.sigmoid(gate) * up, i < count)


@triton.jit
def backward_kernel(
    grads: tl.tensor,
    gates: tl.tensor,
    ups: tl.tensor,
    gate_grads: tl.tensor,
    up_grads: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    grad, gate = tl.load(grads + i, i < count), tl.load(gates + i, i < count).to(tl.float32)
    opening = tl.sigmoid(gate)
    tl.store(gate_grads + i, grad * tl.load(ups + i, i < count) * opening * (1 + gate * (1 - opening)), i < count)
    tl.store(up_grads + i, grad * gate * opening, i < count)


def launch(kernel: triton.JITFunction, inputs: list[Tensor], result_count: int) -> tuple[Tensor, ...]:
    results = tuple(inputs[0].new_empty(inputs[0].shape) for _ in range(result_count))
    count = inputs[0].numel()
    kernel[(triton.cdiv(count, BLOCK),)](*(x.contiguous() for x in inputs), *results, count, BLOCK)
    return results


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """As the model has it. Both have one shape."""
    return F.silu(gate) * up


executor = OperatorExecutor("triton")
forward = executor.register_operator(
    "triton_swiglu", like=swiglu, fn=lambda *inputs: launch(forward_kernel, list(inputs), 1)[0], replaces=swiglu
)
backward = executor.register_operator(
    "triton_swiglu_backward",
    meta=lambda grad, gate, up: (TensorProxy(like=gate), TensorProxy(like=up)),
    fn=lambda *inputs: launch(backward_kernel, list(inputs), 2),
)


def rule(gate: Tensor, up: Tensor) -> Tensor:
    result = forward(gate, up)
    put_grads([gate, up], backward(get_grad(result), gate, up))
    return result


executor.register_implementation(forward, grad_transform=rule)


def block(x: Tensor, weight: Tensor) -> Tensor:
    return swiglu(*F.linear(x, weight).chunk(2, -1)).tanh() + 1


if __name__ == "__main__":
    compare(block, executor, *(torch.randn(rows, 16, device="cuda", requires_grad=True) for rows in (100, 512)))
