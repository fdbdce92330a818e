"""Convolutions that Fulmen's own kernels run on a GPU: depthwise ones, and those that are matmuls."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from checks import NO_GPU, before_fusion, layout, names, strict

ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def channels_last(*sizes, dtype=torch.float32, device="cuda"):
    return torch.randn(sizes[0], *sizes[2:], sizes[1], dtype=dtype, device=device).movedim(-1, 1)


def calls_library(compiled):
    traces = [*fulmen.last_traces(compiled)[-1:], *fulmen.last_backward_traces(compiled)[-1:]]
    return any("convolution" in name or "depthwise" in name for trace in traces for name in names(trace))


def with_gradients(fn, tensors, dtype=None):
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in tensors]
    out = fn(*leaves)
    cotangent = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 3
    return [out.detach(), *torch.autograd.grad(out, leaves, cotangent.to(out.dtype))]


def compare(compiled, fn, *tensors):
    got, want = with_gradients(compiled, tensors), with_gradients(fn, tensors, torch.float64)
    for mine, exact in zip(got, want, strict=True):
        assert mine.shape == exact.shape and mine.dtype == tensors[0].dtype
        assert (mine - exact).abs().max() <= ERRORS[mine.dtype] * exact.abs().max()
    assert layout(got[0]) == layout(fn(*tensors))


def random_depthwise(seed, device):
    choose = random.Random(seed).choice
    rank, channels, dtype = choose([1, 2, 2]), choose([16, 24, 32, 40, 96, 144]), choose(list(ERRORS))
    window, stride, padding, dilation = (
        [choose(options) for _ in range(rank)] for options in ([1, 2, 3, 4, 5, 7], [1, 1, 2, 3], [0, 1, 3], [1, 1, 2])
    )
    pixels = [(taps - 1) * gap + choose([1, 2, 7, 18]) for taps, gap in zip(window, dilation, strict=True)]
    convolve = F.conv1d if rank == 1 else F.conv2d
    x = channels_last(choose([1, 3]), channels, *pixels, dtype=dtype, device=device)
    weight, bias = (torch.randn(channels, *sizes, dtype=dtype, device=device) for sizes in ([1, *window], []))
    return lambda x, weight, bias: convolve(x, weight, bias, stride, padding, dilation, channels), (x, weight, bias)


@NO_GPU
@pytest.mark.parametrize("seed", range(24))
def test_depthwise_convolutions_and_their_gradients(seed):
    fn, tensors = random_depthwise(seed, "cuda")
    compiled = strict(fn)
    compare(compiled, fn, *tensors)
    assert not calls_library(compiled)


@pytest.mark.parametrize(("seed", "architecture"), [(0, "sm_80"), (1, "sm_90"), (2, "sm_120")])
def test_depthwise_kernels_compile(seed, architecture):
    if not fulmen._C.cuda_compiler_available():
        pytest.skip("needs NVRTC")
    fn, (x, weight, bias) = random_depthwise(seed, "cpu")

    def step(x, weight, bias):
        return torch.autograd.grad(fn(x, weight, bias).square().sum(), (x, weight))

    compiled = strict(step)
    compiled(x.requires_grad_(), weight.requires_grad_(), bias)
    (segment,) = before_fusion(fulmen.last_traces(compiled))._segments
    assert sum("fulmen_depthwise" in source for source in segment.compile_for_cuda(architecture)) == 3


@NO_GPU
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_with_symbolic_sizes(stride):
    def fn(x, weight):
        return F.silu(F.conv2d(x, weight, None, stride, 1, 1, 32))

    compiled, weight = strict(fn), torch.randn(32, 1, 3, 3, device="cuda")
    for images, rows, columns in [(2, 9, 11), (3, 20, 6), (5, 7, 33), (4, 16, 16), (2, 3, 5)]:
        compare(compiled, fn, channels_last(images, 32, rows, columns), weight)
        assert not calls_library(compiled)
    assert fulmen.cache_misses(compiled) <= 3
    with pytest.raises(RuntimeError):
        compiled(channels_last(2, 32, 0, 5).requires_grad_(), weight.requires_grad_())


@NO_GPU
@pytest.mark.parametrize("start", [0, 1, 8])
def test_a_causal_depthwise_convolution_of_some_features(start):
    def fn(tokens, weight):
        mixed = F.conv1d(tokens[..., start : start + 64].transpose(1, 2), weight, None, 1, 3, 1, 64)
        return F.silu(mixed[..., : tokens.size(1)]).transpose(1, 2)

    compiled = strict(fn)
    tokens, weight = (torch.randn(sizes, device="cuda", dtype=torch.bfloat16) for sizes in ((2, 50, 80), (64, 1, 4)))
    compare(compiled, fn, tokens, weight)
    assert not calls_library(compiled)


@NO_GPU
def test_the_gradient_of_a_depthwise_weight_has_the_same_bits_every_time():
    compiled = strict(lambda x, weight: F.conv2d(x, weight, None, 1, 2, 1, 64))
    tensors = channels_last(16, 64, 40, 40), torch.randn(64, 1, 5, 5, device="cuda")
    assert torch.equal(with_gradients(compiled, tensors)[2], with_gradients(compiled, tensors)[2])


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(4, 64, 2, 2)
        layers = nn.Conv2d(64, 128, 1), nn.Conv2d(128, 128, 3, padding=1, groups=128), nn.Conv2d(128, 64, 1, bias=False)
        self.block = nn.Sequential(
            *(x for each in layers for x in (each, nn.BatchNorm2d(each.out_channels), nn.SiLU()))
        )

    def forward(self, x):
        x = self.stem(x)
        return x + self.block(x)


@NO_GPU
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_a_block_in_inference_needs_no_convolution_of_the_library(memory_format):
    model = InvertedResidual().cuda()
    x = torch.randn(16, 4, 96, 96, device="cuda").contiguous(memory_format=memory_format)
    model(x)
    want = model.eval()(x)
    compiled = strict(model.half())
    got = compiled(x.half())
    torch.testing.assert_close(got.float(), want, rtol=1e-2, atol=1e-2)
    assert got.stride() == model(x.half()).stride() and not calls_library(compiled)
