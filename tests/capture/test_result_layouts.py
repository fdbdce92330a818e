"""Results have eager's structure and strides, also for operands that are laid out in unusual ways."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from checks import assert_same, check, strict
from tests.sweeps.layouts import check_layouts


def channels_last(*sizes, device):
    return torch.randn(sizes[0], *sizes[2:], sizes[1], device=device).movedim(-1, 1)


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize("sizes", [(2, 3, 7), (2, 3, 4, 5), (2, 3, 4, 5, 6)])
def test_stacking_along_every_dimension(sizes, cache, device):
    def stack(x, y):
        return [torch.stack([x, other], dim) for dim in range(x.dim() + 1) for other in (x, y)]

    check(stack, channels_last(*sizes, device=device), torch.randn(sizes, device=device), cache=cache)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("fn", "sizes"),
    [
        pytest.param(lambda x: F.pixel_unshuffle(x, 3), (2, 1, 6, 6), id="pixel_unshuffle"),
        pytest.param(lambda x: F.max_pool1d(x, 3, padding=1), (2, 2, 9), id="max_pool1d"),
        pytest.param(lambda x: F.avg_pool1d(x, 3), (1, 2, 9), id="avg_pool1d"),
        pytest.param(lambda x: F.avg_pool2d(x[1:2, :, 0:1, :, 0], 1), (2, 3, 4, 5, 6), id="selected"),
        pytest.param(lambda x: F.one_hot((x > 0).long(), 3), (2, 3, 4), id="one_hot"),
        pytest.param(lambda x: torch.mvlgamma(x.abs() + 2, 2), (2, 3, 4), id="mvlgamma"),
    ],
)
def test_ops_with_rules_of_their_own(fn, sizes, requires_grad, device):
    check(fn, channels_last(*sizes, device=device).requires_grad_(requires_grad))


@pytest.mark.parametrize(
    ("fn", "rows", "dtype"),
    [
        (lambda x: x.split(0), 0, torch.float32),
        (lambda x: x.split(5), 1, torch.complex64),
        (lambda x: x.unbind(), 1, torch.complex64),
        (lambda x: (x * 2).chunk(1), 1, torch.complex64),
    ],
)
def test_a_list_of_one_view(fn, rows, dtype, device):
    x = torch.randn(rows, 3, dtype=dtype, device=device)
    (part,) = check(fn, x)(x)
    assert isinstance(part, torch.Tensor)


@pytest.mark.parametrize("label", [-1, 3])
def test_one_hot_is_fused_and_refuses_other_labels(label):
    compiled = check(lambda labels: F.one_hot(labels, 3) * 2, torch.tensor([[0, 2], [1, 1]]), kernels=1)
    with pytest.raises(RuntimeError, match="Class values must be"):
        compiled(torch.tensor([[0, 2], [label, 1]]))


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_a_grey_image_keeps_its_channel_last(cache, device):
    image = torch.randint(255, (2, 8, 8, 1), dtype=torch.uint8, device=device)
    check(lambda x: x.permute(0, 3, 1, 2).float() / 255, image, cache=cache)


@pytest.mark.parametrize("has_norm", [False, True])
def test_real_strides_are_learnt_only_for_the_call_that_gave_them(has_norm, device):
    """The meta kernel of this padding forgets that channels come last. The norm's writes must happen once."""
    channels = 5 + has_norm
    conv = nn.Conv2d(channels, 4, 3, padding=1, padding_mode="reflect")
    mine = nn.Sequential(conv, nn.BatchNorm2d(4) if has_norm else nn.ReLU()).to(device)
    theirs, x = copy.deepcopy(mine), channels_last(2, channels, 4, 6, device=device)
    for compiled in (strict(mine), strict(mine)):
        for image in (x, x.contiguous(), x):
            assert_same((compiled(image), mine.state_dict()), (theirs(image), theirs.state_dict()))


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: x[:, 1:].permute(0, 3, 2, 1) * 2, id="slice"),
        pytest.param(lambda x: x[1:].transpose(0, 1).clone(), id="clone"),
        pytest.param(lambda x: x.permute(0, 3, 1, 2)[:, :, 2:].contiguous() + 1, id="contiguous"),
        pytest.param(lambda x: x.transpose(1, 2)[:, :, 1:].reshape(x.size(0), -1, 2, 2).sin(), id="reshape"),
        pytest.param(lambda x: (x[:, 2:] + 1).flatten(2), id="empty"),
        pytest.param(lambda x: x.new_tensor(x[:, 1:].permute(0, 3, 2, 1).sin().is_contiguous()), id="asked"),
    ],
)
@pytest.mark.parametrize("lengths", [(5, 2, 3, 4), (2, 3, 5)])
def test_derived_sizes_of_0_and_1(fn, lengths, device):
    compiled = strict(fn, cache="symbolic values")
    for length in lengths:
        x = torch.randn(length, length, 6, 4, device=device)
        assert_same(compiled(x), fn(x))


def test_a_write_after_a_reshape_that_small_sizes_turn_into_a_copy(device):
    def fn(x):
        y = x[1:].permute(0, 2, 1).reshape(-1, x.size(1)) + 1
        y.reshape(-1).mul_(2)
        return y.sum()

    compiled = strict(fn, cache="symbolic values")
    for length in (4, 2, 3):
        x = torch.randn(length, 5, 6, device=device)
        assert_same(compiled(x), fn(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(60))
def test_random_ops_on_odd_layouts(seed, device):
    assert check_layouts(seed, device) == ""


def test_empty_results_of_symbolic_sizes(device):
    def fn(x, n):
        return x.new_ones(x.size(0) - 2, n) / x.sum(), x.new_ones(x.size(0), n).cumsum(1)

    compiled = strict(fn, cache="symbolic values")
    for length, n in ((4, 3), (2, 1), (3, 0), (2, 3), (3, 1)):
        x = torch.ones(length, device=device)
        assert_same(compiled(x, n), fn(x, n))


def test_a_result_of_a_step_that_reuses_its_temporaries(device):
    def step(x):
        before = x.detach().clone()
        (x * 3).sum().backward()
        with torch.no_grad():
            x.sub_(x.grad.clamp(-1, 1))
        return before

    x = torch.empty_strided((4, 2, 1), (2, 1, 8), device=device).fill_(1).requires_grad_()
    assert strict(step)(x).stride() == (2, 1, 8)
