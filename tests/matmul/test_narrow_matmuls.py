"""A matmul with a K or an N of a few is fused with its neighbours."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, check, gradients, library_calls, products, strict


def network(x, first, bias, last):
    return F.linear(F.linear(x, first, bias).tanh(), last, bias[: len(last)])


def operands(leading, narrow, device, dtype=torch.float32):
    shapes = (*leading, narrow), (16, narrow), (16,), (narrow, 16)
    return [(torch.randn(shape, device=device, dtype=dtype) / 4).requires_grad_() for shape in shapes]


@pytest.mark.parametrize(
    ("leading", "narrow", "dtype"),
    [((1024,), 1, torch.float32), ((3, 500), 3, torch.float64), ((1100,), 2, torch.float32)],
)
def test_the_first_and_the_last_layer_need_no_library(leading, narrow, dtype, device):
    compiled = check(network, *operands(leading, narrow, device, dtype))
    assert not products(fulmen.last_traces(compiled)[-1])
    assert len(products(fulmen.last_backward_traces(compiled)[-1])) <= 1  # The last weight's gradient.


def test_any_number_of_rows_and_any_layout(device):
    compiled = strict(network)
    for rows in (2000, 1500, 7, 0):
        x, *weights = operands((rows,), 2, device)
        args = x.detach().T.contiguous().T, *weights
        assert_same(*[(out, gradients(out, args)) for out in (compiled(*args), network(*args))], strides=False)


def test_infinities_and_nans_spread_as_in_a_matmul(device):
    x, *weights = (each.detach() for each in operands((1024,), 2, device))
    x[0, 0], x[1, 1], weights[0][3, 1] = torch.nan, torch.inf, 0
    check(network, x, *weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_chosen_matrices_are_read_in_place(is_transposed, dtype, device):
    def experts(weights, chosen, x):
        return torch.bmm(x[:, None], weights[chosen]) if is_transposed else torch.bmm(weights[chosen], x[..., None])

    weights, compiled = torch.randn(6, 40, 40, device=device, dtype=dtype) / 6, strict(experts)
    for count in (4, 9, 1):
        args = (
            weights,
            torch.randint(-6, 6, (count,), device=device),
            torch.randn(count, 40, device=device, dtype=dtype),
        )
        assert_same(compiled(*args), experts(*args))
        assert "bmm" not in library_calls(fulmen.last_traces(compiled)[-1])
