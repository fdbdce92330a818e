"""Results have eager's structure and strides, also for operands that are laid out in unusual ways."""

import pytest
import torch
import torch.nn.functional as F

from checks import check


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
