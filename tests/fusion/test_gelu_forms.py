"""Each form of GELU stays itself after a product. At -3.5 they differ by a quarter of the value."""

import pytest
import torch
import torch.nn.functional as F

from checks import strict

FORMS = {
    "erf": F.gelu,
    "tanh": lambda x: F.gelu(x, approximate="tanh"),
    "written erf": lambda x: (x.float() * 0.5 * (1 + torch.erf(x.float() / 2**0.5))).to(x.dtype),
}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
def test_the_tail_of_a_gelu_after_a_product(form, dtype, requires_grad, device):
    def fn(x, weight, bias):
        return FORMS[form](F.linear(x, weight, bias))

    # On a GPU each of these numbers of rows takes another kind of product.
    row_counts, depth, width = ((1, 64, 200, 4096), 1024, 2048) if device == "cuda" else ((20,), 16, 64)
    weight = torch.zeros(width, depth, dtype=dtype, device=device)
    bias = torch.linspace(-3.75, -2.5, width, device=device).to(dtype).requires_grad_(requires_grad)
    for rows in row_counts:
        x = torch.randn(rows, depth, dtype=dtype, device=device)
        torch.testing.assert_close(strict(fn)(x, weight, bias), fn(x, weight, bias), rtol=2e-2, atol=2e-5)
