"""Beside a half type, a number or a 0-d tensor is rounded by some of eager's kernels, and keeps its range in others."""

import pytest
import torch
import torch.nn.functional as F

from checks import NO_GPU, kernel_count, strict

HALVES = [torch.float16, torch.bfloat16]

# Inexact in both half types, too large for float16, and too small for it.
VALUES = [0.1, 65536.0, 2.0**-26]

ARITHMETIC = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "in place": lambda a, b: a.clone().mul_(b) if isinstance(a, torch.Tensor) and a.ndim else a * b,
    "operator": lambda a, b: a / b,
}


def near(value, dtype, device):
    elements = torch.tensor([min(value, 1), -min(value, 1), 2.0**-10, -0.25, 0.5, 512])
    return elements.to(device, dtype).requires_grad_()


def with_gradients(fn, *args):
    result = fn(*args)
    leaves = [arg for arg in args if isinstance(arg, torch.Tensor) and arg.requires_grad]
    return result, *torch.autograd.grad(result, leaves, torch.full_like(result, 2.0**-6))


def assert_agree(got, want, dtype):
    """To a unit in the last place, so a zero must be one."""
    torch.testing.assert_close(got, want, rtol=torch.finfo(dtype).eps, atol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["number", "0-d", "0-d double", "0-d on the host"])
@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("dtype", HALVES)
def test_arithmetic_with_a_scalar_on_either_side(dtype, name, kind, device):
    def scalar(value):
        place = "cpu" if "host" in kind else device
        wide = torch.float64 if "double" in kind else torch.float32
        return value if kind == "number" else torch.tensor(value, dtype=wide, device=place)

    op = ARITHMETIC[name]
    for is_left, fn in enumerate([lambda x, s: op(x, s), lambda x, s: op(s, x)]):
        compiled = strict(fn)
        for value in VALUES:
            args = near(value, dtype, device), scalar(value)
            got, want = with_gradients(compiled, *args), with_gradients(fn, *args)
            assert_agree(got[0], want[0], dtype)
            if not (is_left and name in ("div", "operator")):  # Eager's gradient of a divisor overflows on its way.
                assert_agree(got[1], want[1], dtype)


@pytest.mark.parametrize("fn", [lambda x, s: x * s, lambda x, s: s * x, lambda x, s: x / s])
def test_the_gradient_of_a_scale(fn):
    args = near(0.1, torch.float16, "cpu"), torch.tensor(1000.1, requires_grad=True)
    torch.testing.assert_close(with_gradients(strict(fn), *args), with_gradients(fn, *args), rtol=0, atol=0)


def test_a_loss_scale_stays_in_the_kernel():
    compiled, x = strict(lambda x, scale: (x * scale).relu()), torch.full((4,), 0.25, dtype=torch.float16)
    for scale in (torch.tensor(65536.0), torch.tensor([65536])):
        assert compiled(x, scale).tolist() == [16384] * 4
        assert kernel_count(compiled) == 1


def test_a_scale_made_inside_the_function(device):
    def fn(x):
        return x * torch.tensor(65536.0), x + torch.tensor(65536.0), x.where(x > 0, torch.tensor(0.1))

    x = torch.tensor([0.25, -30000], dtype=torch.float16, device=device)
    assert_agree(strict(fn)(x), fn(x), torch.float16)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: F.hardshrink(x, 0.3), id="hardshrink"),
        pytest.param(lambda x: F.softshrink(x, 0.3), id="softshrink"),
        pytest.param(lambda x: F.threshold(x, 0.3, 5), id="threshold"),
        pytest.param(lambda x: F.hardtanh(x, -0.3, 0.3), id="hardtanh"),
        pytest.param(lambda x: x.clamp(-0.3, 0.3), id="clamp"),
        pytest.param(lambda x: x * (x > 0.3), id="comparison"),
        pytest.param(lambda x: x.fmod(0.3), id="fmod"),
    ],
)
def test_an_element_that_is_the_rounded_option(fn, dtype, device):
    x = near(0.3, dtype, device)
    assert_agree(with_gradients(strict(fn), x), with_gradients(fn, x), dtype)


@NO_GPU
def test_unscaling_half_gradients():
    def unscale(gradient, inverse):
        torch._amp_foreach_non_finite_check_and_unscale_([gradient], torch.zeros(1, device="cuda"), inverse)
        return gradient

    gradient, inverse = torch.full((4,), 32768.0, device="cuda").half(), torch.tensor([2.0**-26], device="cuda")
    assert_agree(strict(unscale)(gradient.clone(), inverse), unscale(gradient.clone(), inverse), torch.float16)
