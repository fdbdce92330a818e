"""What the tests of CUDA templates share."""

import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fulmen
from checks import assert_same, before_fusion

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def cuda_kernels(compiled, device):
    """The names of the CUDA kernels of its last call, in order."""
    traces = fulmen.last_traces(compiled)
    if device == "cuda":
        sources = [op.kernel_source() for segment in traces[-1]._segments for op in segment.ops if op.is_fusion]
    elif fulmen._C.cuda_compiler_available():
        sources = [
            source for segment in before_fusion(traces)._segments for source in segment.compile_for_cuda("sm_90")
        ]
        for segment in before_fusion(traces)._segments:  # Blackwell's kernels may differ, and need only compile.
            segment.compile_for_cuda("sm_100")
            segment.compile_for_cuda("sm_120")
    else:
        pytest.skip("needs NVRTC")
    return [re.search(r"fulmen_(\w+)\(", source)[1] for source in sources]


def widened(tree):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tree)


def check_against_doubles(compiled, fn, *args):
    want = fn(*widened(args))
    dtype = args[0].dtype
    assert_same(widened(compiled(*args)), want, strides=False, dtype=dtype)


def random(*sizes, dtype, device, scale=1.0):
    return (torch.randn(*sizes, device=device) * scale).to(dtype)


def shifted(tensor):
    """The same values at an address that is not aligned."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
