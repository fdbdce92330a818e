"""Dense convolutions as matmuls over windows of the image. Small integers add up exactly in any order."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from checks import NO_GPU, layout, names, on_hopper, strict
from gpu_kernels import BF16, F16, cuda_kernels, shifted


@pytest.fixture(autouse=True)
def _wherever_possible(monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "hopper_convolution")


def integers(*sizes, dtype=F16, device="cuda"):
    return torch.randint(-2, 3, (sizes[0], *sizes[2:], sizes[1]), device=device).to(dtype).movedim(-1, 1)


def assert_exact(compiled, fn, *args):
    got = compiled(*args)
    assert torch.equal(got, fn(*(x.double() for x in args)).round().to(got.dtype))
    assert layout(got) == layout(fn(*args))


def calls_library(compiled):
    return any("conv" in name and "fusion" not in name for name in names(fulmen.last_traces(compiled)[-1]))


def random_convolution(seed, device):
    choose = random.Random(seed).choice
    window, stride, padding, dilation = (
        [choose(options) for _ in range(2)] for options in ([1, 2, 3, 3, 5], [1, 1, 2, 3], [0, 1, 1, 4], [1, 1, 2])
    )
    pixels = [(taps - 1) * gap + choose([1, 7, 18, 45]) for taps, gap in zip(window, dilation, strict=True)]
    channels, filters, dtype = choose([8, 24, 64, 72, 192]), choose([8, 40, 128, 328]), choose([BF16, F16])
    x = integers(choose([1, 3, 20]), channels, *pixels, dtype=dtype, device=device)
    weight = integers(filters, channels, *window, dtype=dtype, device=device)
    return lambda x, weight: F.conv2d(x, weight, None, stride, padding, dilation).relu(), (x, weight)


@on_hopper
@pytest.mark.parametrize("seed", range(24))
def test_any_window_stride_padding_and_dilation(seed):
    fn, args = random_convolution(seed, "cuda")
    compiled = strict(fn)
    assert_exact(compiled, fn, *args)
    assert not calls_library(compiled)


def test_the_kernel_compiles_with_its_epilogue():
    compiled = strict(lambda x, weight: F.conv2d(x, weight, None, 2, 1).relu())
    compiled(integers(4, 16, 20, 20, dtype=BF16, device="cpu"), integers(32, 16, 3, 3, dtype=BF16, device="cpu"))
    (name,) = cuda_kernels(compiled, "cpu")
    assert "convolution" in name


def same_size(x, weight):
    return F.conv2d(x, weight, None, 1, 1)


@on_hopper
@pytest.mark.parametrize("moved", [0, 1])
def test_an_operand_that_is_no_longer_aligned(moved):
    args = [integers(4, 40, 19, 23), integers(72, 40, 3, 3)]
    compiled = strict(same_size)
    assert_exact(compiled, same_size, *args)
    args[moved] = shifted(args[moved].movedim(1, -1)).movedim(-1, 1)
    assert_exact(compiled, same_size, *args)


@on_hopper
def test_a_part_of_a_larger_image_sees_zeros_beyond_its_edges():
    def fn(x, weight):
        return same_size(x[1:, 8:40, 2:-1, 3:-2], weight)

    compiled = strict(fn)
    assert_exact(compiled, fn, integers(4, 48, 19, 23), integers(72, 32, 3, 3))
    assert not calls_library(compiled)


@on_hopper
def test_one_compilation_serves_many_sizes():
    compiled, weight = strict(same_size), integers(64, 32, 3, 3)
    for images, rows, columns in [(2, 19, 11), (3, 20, 6), (5, 7, 133), (40, 64, 64), (2, 3, 5)]:
        assert_exact(compiled, same_size, integers(images, 32, rows, columns), weight)
    assert fulmen.cache_misses(compiled) <= 3


@on_hopper
@pytest.mark.parametrize(("channels", "taps", "stride"), [(3, 7, 2), (3, 3, 1), (1, 5, 2), (6, 4, 3)])
def test_an_image_of_few_channels(channels, taps, stride):
    def fn(x, weight):
        return F.conv2d(x, weight, None, stride, taps // 2).relu()

    compiled = strict(fn)
    assert_exact(compiled, fn, integers(16, channels, 101, 123), integers(64, channels, taps, taps))
    assert not calls_library(compiled)


@on_hopper
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_a_residual_block_in_inference_follows_its_weights(memory_format):
    layers = [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
    block = nn.Sequential(*layers, nn.Conv2d(64, 64, 3, padding=1)).cuda().half().eval()
    x = torch.randn(8, 64, 40, 40, device="cuda", dtype=F16).contiguous(memory_format=memory_format)

    def fn(x):
        return (x + block(x)).relu()

    compiled = strict(fn)
    for _ in range(4):
        torch.testing.assert_close(compiled(x), fn(x), rtol=1e-2, atol=1e-2, check_stride=True)
        block[0].weight.data.neg_()
        block[1].running_mean.add_(0.1)
    assert not calls_library(compiled)


@NO_GPU
@pytest.mark.parametrize(("stride", "padding", "dilation"), [(1, 1, 1), (2, 0, 1), (1, 3, 2)])
@torch.no_grad()
def test_few_pixels_meet_a_large_weight_where_it_lies(stride, padding, dilation, monkeypatch):
    def fn(x, first, weight):
        return F.conv2d(F.conv2d(x, first).sign(), weight, None, stride, padding, dilation)

    monkeypatch.delenv("FULMEN_TEMPLATES")
    args = integers(2, 16, 7, 8), integers(136, 16, 1, 1), integers(512, 136, 3, 3).contiguous()
    compiled = strict(fn)
    assert_exact(compiled, fn, *args)
    assert any("unfold" in name for name in cuda_kernels(compiled, "cuda"))
