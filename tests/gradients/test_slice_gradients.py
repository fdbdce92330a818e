"""The gradients of a tensor's slices are joined where they cannot overlap, and added where they may."""

import pytest
import torch

import fulmen
from checks import assert_same, check, gradients, strict


def backward_text(compiled):
    return str(fulmen.last_backward_traces(compiled)[-1])


def tensor(*sizes, device="cpu"):
    return torch.randn(sizes, device=device, requires_grad=True)


DISJOINT = {
    "split": lambda x: [part.sin() for part in x.split((2, 7, 3), 1)],
    "out-of-order": lambda x: (x[:, 8:].sin(), x[:, :4].cos(), x[:, 4:8].exp()),
    "gaps": lambda x: (x[:, 1:3].sin(), x[:, 7:10].cos()),
    "unused-part": lambda x: x.chunk(3, 1)[0] * x.chunk(3, 1)[2],
    "with-an-empty-one": lambda x: (x[:, :6].sin(), x[3:].sin(), x[:, 6:].cos()),
    "more-than-a-kernel-joins": lambda x: [element.sin() for element in x.flatten().unbind()],
}


@pytest.mark.parametrize("name", DISJOINT)
def test_disjoint_slices_need_no_sum(name, device):
    text = backward_text(check(DISJOINT[name], tensor(3, 12, device=device)))
    assert "prims.cat" in text and "prims.add" not in text


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: (x[:, :7].sin(), x[:, 6:].cos()), id="by-one"),
        pytest.param(lambda x: (x[:, :4].sin(), x[:, 4:8].cos(), x[:, 3:5].exp(), x[:, 9:].sin()), id="in-the-middle"),
        pytest.param(lambda x: (x[:1].sin(), x[:, 2:].cos()), id="across"),
        pytest.param(lambda x: (x[:, :6:2].sin(), x[:, 3:].cos()), id="strided"),
        pytest.param(lambda x: (x[:, :6].sin(), x.exp(), x[:, 6:].cos()), id="around-the-whole"),
    ],
)
def test_overlapping_slices_are_added(fn, device):
    assert "prims.add" in backward_text(check(fn, tensor(3, 12, device=device)))


def test_an_empty_slice_gives_zeros_only_if_nothing_else_does():
    x = tensor(3, 4)
    assert torch.equal(torch.autograd.grad(strict(lambda x: x[:, 4:].sum())(x), x)[0], torch.zeros(3, 4))
    assert fulmen.grad(lambda x: x[:, 4:].sin().sum())(x).requires_grad
    assert "prims.add" not in backward_text(check(lambda x: x[:, 4:].sum() + x.sin(), x))


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: (x[:, :3].sin(), x[:, -3:].cos()), id="both-ends"),
        pytest.param(lambda x: (x[:, : x.shape[1] // 2].sin(), x[:, x.shape[1] // 2 :].cos()), id="halves"),
        pytest.param(lambda x: (x[:, :1].sin(), x[:, 2:-1].cos(), x[:, -1:].exp()), id="gap"),
    ],
)
def test_slices_that_overlap_only_at_some_sizes(fn):
    compiled = strict(fn, cache="symbolic values")
    for length in (11, 8, 6, 5, 4, 3, 2, 1):
        x = tensor(7, length)
        assert_same(gradients(compiled(x), x), gradients(fn(x), x), strides=False)


def test_the_sum_rounds_as_eagers_does():
    def fn(x):
        return x[:, :32] * 3, x * 5, x[:, 32:] * 7, x[:, :32] * 11, x * 13

    x = tensor(16, 64).bfloat16()
    assert torch.equal(*gradients(strict(fn)(x), x), *gradients(fn(x), x))


def test_an_empty_slice_gives_zeros_when_the_wholes_own_gradient_is_absent(device):
    def fn(x):
        whole = x + 1
        return whole, whole[1:].sin()

    x = torch.randn(1, 3, device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(strict(fn)(x)[1].sum(), x)
    assert_same(gradient, torch.zeros_like(x))
