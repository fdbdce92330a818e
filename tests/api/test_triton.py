"""On the CPU, Triton's interpreter runs the kernels."""

import pytest
import torch

import fulmen
from checks import check, kernel_count, strict

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")


@pytest.fixture
def scale(device, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1" if device == "cpu" else "0")

    @triton.jit
    def scale(source, target, count, factor, BLOCK: tl.constexpr = 8, DTYPE: tl.constexpr = tl.float32):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + offsets, mask=offsets < count).to(DTYPE)
        tl.store(target + offsets, values * factor, mask=offsets < count)

    return scale


def scaled(kernel, x, factor, **options):
    result, count = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)](x, result, count, factor, **options)
    return result


def test_a_launch_in_an_autograd_function_is_captured_with_fusion_around_it(scale, device):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return scaled(scale, x, 3.0, BLOCK=16, DTYPE=tl.float32)

        @staticmethod
        def backward(ctx, grad):
            return scaled(scale, grad.contiguous(), 3.0)

    compiled = check(lambda x: Triple.apply(x.sin() + 1).cos() * 2, torch.randn(37, device=device, requires_grad=True))
    assert kernel_count(compiled) >= 2


def test_a_kernel_writes_to_an_input_and_to_a_view(scale, device):
    def fn(x):
        y = x * 2
        scale[(1,)](x, x, 4, 5.0)
        scale[1, 1](x, y[4:], 2, 1.0)
        return x + y

    check(fn, torch.randn(8, device=device))


def test_the_grid_follows_the_autotuner_and_symbolic_sizes(scale, device):
    configs = [triton.Config({"BLOCK": block}) for block in (32, 4)]
    times = iter([2.0, 1.0])
    tuned = triton.autotune(configs, key=[], do_bench=lambda run, quantiles: [next(times)] * 3)(scale)
    guessed = triton.heuristics({"BLOCK": lambda args: 4 if args["count"] < 100 else 64})(scale)
    compiled = strict(lambda x: scaled(guessed, scaled(tuned, x + 1, 2.0), 3.0) - 1, cache="symbolic values")
    for count in (9, 21, 50):
        x = torch.randn(count, device=device)
        torch.testing.assert_close(compiled(x), (x + 1) * 6 - 1)
    assert fulmen.cache_misses(compiled) == 1
