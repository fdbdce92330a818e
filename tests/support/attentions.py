"""What the tests of attention share."""

import re

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import library_calls


def masked(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])


def causal(q, k, v, scale=None):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


def repeating(q, k, v, mask=None):
    """As models do that have fewer heads of keys than of queries."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask)


def trace_after(compiled, pass_name):
    (trace,) = [each for each in fulmen.last_traces(compiled) if f"Constructed by {pass_name}" in str(each)]
    return trace


def attention_ops(trace):
    return [line for line in trace.bound_symbols if line.sym.name == "attention"]


def left_to_library(compiled):
    """PyTorch's attention kernels among what runs, forward and then backward."""
    traces = fulmen.last_traces(compiled)[-1:] + fulmen.last_backward_traces(compiled)[-1:]
    assert not any(attention_ops(trace) for trace in traces)
    return [name for trace in traces for name in library_calls(trace) if name.startswith("_scaled_dot_product")]


def kernels_for(compiled, architecture):
    """The attention kernels that a function which has run on the CPU would get on such a GPU. They are compiled."""
    if not fulmen._C.cuda_compiler_available():
        pytest.skip("needs NVRTC")
    (segment,) = trace_after(compiled, "removal of mutation")._segments
    names = [re.search(r"fulmen_(\w+)\(", source)[1] for source in segment.compile_for_cuda(architecture)]
    return [name for name in names if name.endswith("attention")]


def assert_same_nans(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert want.isnan().any()


def stages_in(sources):
    return [found[1] for source in sources if (found := re.search(r"fulmen_flash_(\w+)\(", source))]


def stages_run(traces):
    return stages_in(op.kernel_source() for segment in traces[-1]._segments for op in segment.ops if op.is_fusion)


def stages_for(trace, architecture="sm_90", with_gradients=False):
    if not fulmen._C.cuda_compiler_available():
        pytest.skip("needs NVRTC")
    return stages_in(
        source for segment in trace._segments for source in segment.compile_for_cuda(architecture, with_gradients)
    )


def operands(batch, heads, groups, queries, keys, features, dtype=torch.bfloat16, device="cuda", value_features=None):
    sizes = [(queries, heads, features), (keys, groups, features), (keys, groups, value_features or features)]
    return [torch.randn(batch, *each, device=device).to(dtype).transpose(1, 2).requires_grad_() for each in sizes]


def assert_fused(compiled):
    assert any(name.endswith("forward") for name in stages_run(fulmen.last_traces(compiled)))
    assert any(name.endswith("backward") for name in stages_run(fulmen.last_backward_traces(compiled)))
