"""Comparisons of compiled code with eager."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fulmen
from fulmen.examine import get_fusions

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
IS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs an sm_90 GPU")

TOLERANCES = {
    torch.float64: {"rtol": 1e-9, "atol": 1e-9},
    torch.float32: {"rtol": 1e-4, "atol": 1e-4},
    torch.float16: {"rtol": 4e-3, "atol": 4e-3},
    torch.bfloat16: {"rtol": 3e-2, "atol": 3e-2},
}


def strict(fn, **options):
    return fulmen.jit(fn, fullgraph=True, **options)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def names(trace):
    return [symbol.sym.name for symbol in trace.bound_symbols]


def before_fusion(traces):
    """The flat trace, before any pass has prepared it for the kernels of its device."""
    return next(each for each in traces if each._segments[0].provenance.startswith("substitution of known sizes"))


def kernel_count(compiled):
    return len(get_fusions(fulmen.last_traces(compiled)[-1]))


def segment_count(compiled):
    return str(fulmen.last_traces(compiled)[-1]).count("\ndef ")


def library_calls(trace):
    """What a trace leaves to PyTorch."""
    return [s.sym.name for s in trace.bound_symbols if not s.sym.is_fusion and not s.sym.is_prim]


def products(trace):
    """The matrix products among them."""
    return [name for name in library_calls(trace) if name in ("linear", "mm", "addmm")]


def profiled(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return {event.name for event in profile.events()}


def layout(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def assert_same(got, want, strides=True, dtype=None):
    """`dtype` chooses the tolerance, where results were computed in less precision than their own."""
    for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if not isinstance(b, torch.Tensor):
            assert a == b
            continue
        tolerance = TOLERANCES.get(dtype or b.dtype, {}) if b.is_floating_point() else {}
        torch.testing.assert_close(a, b, equal_nan=True, **tolerance)
        assert a.requires_grad == b.requires_grad
        assert not strides or a.stride() == b.stride()


def duplicate(tree):
    def copy(tensor):
        storage = tensor.untyped_storage().clone()
        twin = tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        return twin.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, tree)


def gradients(outputs, inputs):
    """For random cotangents, the same on every call."""
    outputs = [out for out in tree_leaves(outputs) if isinstance(out, torch.Tensor) and out.requires_grad]
    inputs = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs or not inputs:
        return []
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(out.shape, generator=generator).to(out) for out in outputs]
    return torch.autograd.grad(outputs, inputs, cotangents, allow_unused=True)


def check(fn, *args, kernels=None, **options):
    """Compares results, final inputs and gradients with eager's, on a cold call and a warm one."""
    compiled = strict(fn, **options)
    for _ in range(2):
        mine, theirs = duplicate(args), duplicate(args)
        torch.manual_seed(2)
        got = compiled(*mine)
        torch.manual_seed(2)
        want = fn(*theirs)
        assert_same(got, want)
        assert_same(mine, theirs)
        assert_same(gradients(got, mine), gradients(want, theirs), strides=False)
    assert (fulmen.cache_misses(compiled), fulmen.cache_hits(compiled)) == (1, 1)
    assert kernels is None or kernel_count(compiled) == kernels
    return compiled
