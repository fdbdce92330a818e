"""PyTorch's back-end settings around a call, and inside it, hold for code that is already compiled."""

import contextlib
import operator

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulmen
import processes
from checks import NO_GPU, assert_same, deterministic, profiled, strict


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


def attention_kernels(call):
    return {name for name in profiled(call) if name.startswith("aten::_scaled_dot_product") and "math" not in name}


def queries(device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return torch.randn(1, 2, 16, 64, device=device, dtype=dtype).div(4).requires_grad_()


def test_the_callers_choice_of_attention(device):
    compiled, q = strict(attend, cuda_graphs=False), queries(device)  # A replay shows no operators.
    for _ in range(2):
        for choice in (contextlib.nullcontext(), sdpa_kernel(SDPBackend.MATH), sdpa_kernel(SDPBackend.FLASH_ATTENTION)):
            with choice:
                compiled(q)
                assert attention_kernels(lambda: compiled(q)) == attention_kernels(lambda: attend(q))
    assert fulmen.cache_misses(compiled) == 3
    assert "sdp_enabled() was True and is now False" in str(fulmen.explain(compiled))


def test_a_second_derivative_once_the_caller_asks_for_the_math_kernel(device):
    def curvature(fn):
        with sdpa_kernel(SDPBackend.MATH):
            (slope,) = torch.autograd.grad(fn(q).square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.sum(), q)

    compiled, q = strict(attend), queries(device)
    compiled(q)
    assert_same(curvature(compiled), curvature(attend), strides=False)


def test_a_choice_made_inside_the_function(device):
    def fn(q):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(q)

    compiled, q = strict(fn), queries(device)
    for _ in range(2):
        assert attention_kernels(lambda: compiled(q)) == set()
    assert fulmen.cache_misses(compiled) == 1


def test_a_function_without_attention_ignores_the_choice():
    compiled, x = strict(torch.sin), torch.ones(2)
    compiled(x)
    with sdpa_kernel(SDPBackend.MATH), deterministic():
        compiled(x)
    assert fulmen.cache_misses(compiled) == 1


@NO_GPU
def test_deterministic_mode_chooses_eagers_attention():
    compiled, q = strict(attend, cuda_graphs=False), queries("cuda")
    compiled(q)
    with deterministic():
        compiled(q)  # Compiling traces backward too.
        assert attention_kernels(lambda: compiled(q)) == attention_kernels(lambda: attend(q))


def test_deterministic_mode_fills_empty_tensors(device):
    def fn(x):
        return torch.empty_like(x), x.new_empty(2, dtype=torch.int32), torch.empty(2, device=x.device)

    compiled, x = strict(fn), torch.ones(3, device=device)
    compiled(x)
    with deterministic():
        assert_same(compiled(x), fn(x))


def test_switching_a_library_off(device):
    def fn(x):
        return F.conv3d(x, weight).relu()

    x = torch.randn(2, 4, 6, 6, 6, device=device).contiguous(memory_format=torch.channels_last_3d)
    weight, compiled = torch.randn(4, 4, 3, 3, 3, device=device), strict(fn)
    switch = torch._C._set_cudnn_enabled if device == "cuda" else torch._C._set_mkldnn_enabled
    try:
        for enabled in (True, False, True):
            switch(enabled)
            assert_same(compiled(x), fn(x))
    finally:
        switch(True)


def attend_under_a_newer_precision_setting(scope):
    def fn(q):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(q)

    backend, q = operator.attrgetter(scope)(torch), queries("cpu")
    backend.fp32_precision = "tf32"
    assert_same(strict(fn)(q), fn(q))
    assert backend.fp32_precision == "tf32"


@pytest.mark.parametrize("scope", ["backends", "backends.cuda.matmul", "backends.cudnn.conv"])
def test_the_newer_precision_settings(scope):
    with processes.context.Pool(1) as pool:  # They cannot be taken back.
        pool.apply_async(attend_under_a_newer_precision_setting, [scope]).get(processes.PATIENCE)


@NO_GPU
@pytest.mark.parametrize("elements", [1 << 10, 1 << 22])
@pytest.mark.parametrize("is_cut_inside", [False, True])
def test_dropout_of_an_unaligned_tensor_draws_eagers_numbers(is_cut_inside, elements):
    def fn(x, start):
        return F.dropout((x * 2)[start : start + elements] if is_cut_inside else x, 0.5)

    compiled, whole = strict(fn, cuda_graphs=True), torch.ones(elements + 8, device="cuda", dtype=torch.bfloat16)
    for start in (0, 0, 0, 0, 1, 4, 8, 1, 1, 1):
        args = (whole, start) if is_cut_inside else (whole[start : start + elements], 0)
        torch.manual_seed(start)
        want = fn(*args)
        torch.manual_seed(start)
        assert torch.equal(compiled(*args), want)
