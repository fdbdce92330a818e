"""Scatters by the indices of a sort, as in the routing of a mixture of experts."""

import pytest
import torch

import fulmen
from checks import strict


def routed(tokens, keys, weights, *, chosen, combines_by_adding):
    order = keys.view(len(tokens), chosen).flatten().argsort(stable=True)
    rows = tokens[order // chosen].sin() * weights.flatten()[order, None]
    if combines_by_adding:
        return tokens.index_add(0, order // chosen, rows)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order), device=order.device)
    return rows[inverse].view(len(tokens), chosen, -1).sum(1)


def outcome(fn, tokens, keys, weights, **options):
    result = fn(tokens, keys, weights, **options)
    return result, *torch.autograd.grad(result.square().sum(), (tokens, weights))


def wide_scatters(compiled):
    texts = [
        line
        for traces in (fulmen.last_traces(compiled), fulmen.last_backward_traces(compiled))
        for line in str(traces[-1]).splitlines()
    ]
    return [line for line in texts if ("scatter_into" in line or "reduce_segments" in line) and "f32" in line]


@pytest.mark.parametrize("combines_by_adding", [False, True])
@pytest.mark.parametrize("chosen", [1, 3])
def test_routing_gathers_in_both_passes(chosen, combines_by_adding, device):
    compiled = strict(routed)
    for count in (37, 50):
        tokens, weights = (torch.randn(count, width, device=device, requires_grad=True) for width in (24, chosen))
        operands = tokens, torch.randint(5, (count, chosen), device=device), weights
        options = {"chosen": chosen, "combines_by_adding": combines_by_adding}
        torch.testing.assert_close(*(outcome(fn, *operands, **options) for fn in (compiled, routed)))
        assert not wide_scatters(compiled)


@pytest.mark.parametrize(
    "change", [lambda order: order % 4, lambda order: order // 5, lambda order: order[:6], lambda order: order - 12]
)
def test_other_functions_of_a_permutation_still_scatter(change, device):
    def fn(x, keys):
        return x[change(keys.argsort())] * keys.cumsum(0)[: len(change(keys)), None]

    x, keys = torch.randn(12, 3, device=device, requires_grad=True), torch.randn(12, device=device)
    torch.testing.assert_close(*(torch.autograd.grad(each(x, keys).sum(), x) for each in (strict(fn), fn)))
