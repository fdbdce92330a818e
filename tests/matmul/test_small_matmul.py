"""Matmuls of a few rows on a GPU. Without one, each case is still fused as if for one, and put through NVRTC."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import NO_GPU, before_fusion, check, library_calls, strict
from gpu_kernels import BF16, F16, F32, check_against_doubles, random, shifted
from matmuls import templates_used


@pytest.fixture(autouse=True)
def _wherever_possible(monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "small_matmul")


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [
        (1, 2048, 512, BF16),
        (1, 4360, 77, F16),
        (3, 8, 1, BF16),
        (8, 776, 100, F16),
        (11, 2304, 40, BF16),
        (4, 1100, 9, F32),
    ],
    ids=str,
)
def test_linear(m, k, n, dtype, device):
    x = random(m, 1, k, dtype=dtype, device=device)
    weight = random(n, k, dtype=dtype, device=device, scale=k**-0.5)
    bias = random(n, dtype=dtype, device=device)
    compiled = strict(lambda *args: F.linear(*args))
    check_against_doubles(compiled, F.linear, x, weight, bias)
    check_against_doubles(compiled, F.linear, shifted(x), shifted(weight), bias)
    assert templates_used(compiled, device) == ["small_matmul"]


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"), [(1, 768, 2304, BF16), (4, 1301, 24, F16), (2, 50, 4100, F32)], ids=str
)
def test_weights_stored_by_input(m, k, n, dtype, device):
    def fn(x, weight, bias):
        return F.gelu(torch.addmm(bias, x, weight), approximate="tanh")

    x = random(m, k, dtype=dtype, device=device)
    weight = random(k, n, dtype=dtype, device=device, scale=k**-0.5)
    compiled = strict(fn)
    check_against_doubles(compiled, fn, x, weight, random(m, n, dtype=dtype, device=device))
    assert templates_used(compiled, device) == ["small_matmul"]


def gated(x, w, scale):
    x = F.rms_norm(x, scale.shape, scale, 1e-5)
    return F.silu(F.linear(x, w[0])) * F.linear(x, w[1])


def siblings(x, w, scale):
    residual = x + scale
    x = F.layer_norm(residual, scale.shape)
    return residual, x, F.linear(x, w[0]), F.linear(x, w[1, :20], scale[:20]), F.linear(x, w[1, 20:])


def result_is_also_returned(x, w, scale):
    y = x @ w[0].T
    return y, y.tanh() + scale


def epilogue_reads_prologue(x, w, scale):
    x = F.layer_norm(x, scale.shape)
    return x + F.linear(x, w[0])


def consumer_permutes(x, w, scale):
    return F.linear(x, w[0]).roll(1, -1) * scale


def second_weight_comes_later(x, w, scale):
    first = F.linear(x, w[0])
    return first, F.linear(x, w[1, :9] * first.mean())


@pytest.mark.parametrize(
    ("fn", "m", "dtype", "matmul_launches", "other_launches"),
    [
        (gated, 1, BF16, 1, 0),
        (gated, 1, F32, 1, 0),
        (gated, 5, F16, 1, 1),
        (siblings, 1, F16, 1, 0),
        (result_is_also_returned, 2, F32, 1, 0),
        (epilogue_reads_prologue, 1, F32, 1, 1),
        (consumer_permutes, 1, F32, 1, 1),
        (second_weight_comes_later, 1, F32, 2, 2),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_neighbours_share_its_launch_where_they_can(fn, m, dtype, matmul_launches, other_launches, device):
    x, scale = random(m, 520, dtype=dtype, device=device), random(520, dtype=dtype, device=device, scale=0.5)
    compiled = strict(fn)
    check_against_doubles(compiled, fn, x, random(2, 520, 520, dtype=dtype, device=device, scale=0.04), scale)
    used = templates_used(compiled, device)
    assert used.count("small_matmul") == matmul_launches and used.count(None) <= other_launches


@pytest.mark.parametrize(("k", "n"), [(20000, 2), (8, 20000)])
def test_it_is_right_where_the_library_would_be_faster(k, n, device):
    x, weight = (random(count, k, dtype=F32, device=device, scale=0.1) for count in (1, n))
    assert templates_used(check(lambda x, w: F.linear(x, w), x, weight), device) == ["small_matmul"]


@pytest.mark.parametrize(("m", "k"), [(40, 32), (1, 30)], ids=["many rows", "lines that are not vectors"])
def test_the_library_keeps_what_it_cannot_do(m, k, device):
    x, weight = (random(count, k, dtype=F32, device=device, scale=0.1) for count in (m, 32))
    assert templates_used(check(lambda x, w: F.linear(x, w), x, weight), device) == []


@pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")
@pytest.mark.parametrize(("architecture", "m", "kernels"), [("sm_75", 1, 1), ("sm_75", 16, 0), ("sm_80", 16, 1)])
def test_more_rows_need_tensor_cores(architecture, m, kernels):
    compiled = strict(lambda x, w: F.linear(x, w))
    compiled(torch.randn(m, 512).half(), torch.randn(64, 512).half())
    assert len(before_fusion(fulmen.last_traces(compiled))._segments[0].compile_for_cuda(architecture)) == kernels


@NO_GPU
def test_training_stays_with_the_library():
    x, weight = torch.randn(1, 32, device="cuda", requires_grad=True), torch.randn(32, 32, device="cuda")
    assert library_calls(fulmen.last_traces(check(lambda x, w: F.linear(x, w), x, weight))[-1]) == ["linear"]
