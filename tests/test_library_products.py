import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import NO_GPU, check, library_calls

pytestmark = NO_GPU


def calls(compiled):
    return library_calls(fulmen.last_traces(compiled)[-1])


def layer(dtype, rows=(3, 20), inner=64, outer=128):
    sizes = (*rows, inner), (outer, inner), (outer,)
    return [(torch.randn(size, device="cuda") / size[-1] ** 0.25).to(dtype) for size in sizes]


@pytest.mark.parametrize(
    ("dtype", "form", "is_folded"),
    [
        (torch.bfloat16, "none", True),
        (torch.float16, "tanh", True),
        (torch.float16, "none", False),
        (torch.float32, "tanh", False),
    ],
)
def test_gelu_moves_into_the_epilogue_only_below_rounding(dtype, form, is_folded):
    x, weight, bias = layer(dtype)
    x[0, 0, 0] = torch.nan
    compiled = check(lambda *args: F.gelu(F.linear(*args), approximate=form), x, weight, bias)
    assert calls(compiled) == ["_addmm_activation" if is_folded else "linear"]


def test_a_product_that_is_also_used_elsewhere_is_not_repeated():
    compiled = check(lambda *args: F.gelu(y := F.linear(*args)) + y, *layer(torch.bfloat16))
    assert calls(compiled) == ["linear"]


@pytest.mark.parametrize("product", [F.linear, lambda x, w, b: x[0] @ w.T, lambda x, w, b: torch.addmm(b, x[0], w.T)])
def test_a_long_thin_product_is_split(product):
    operands = [tensor.requires_grad_() for tensor in layer(torch.float32, inner=2048, outer=24)]
    assert calls(check(product, *operands)) == ["bmm"]


def test_a_long_product_with_few_rows_adds_its_bias_in_the_next_kernel():
    operands = [tensor.requires_grad_() for tensor in layer(torch.float32, inner=1024, outer=512)]
    assert calls(check(lambda *args: F.linear(*args).sin(), *operands, kernels=1)) == ["mm"]
