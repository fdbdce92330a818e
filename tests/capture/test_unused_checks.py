"""An op that would raise on its values does so even if nothing uses its result."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import check, library_calls, strict

# Each is fine for the indices [1, 2], and raises for [0, 7].
PROBES = {
    "index": lambda x, i: x[i],
    "strided index": lambda x, i: x.t()[i],
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "take": lambda x, i: x.take(i * 4),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(x[0, :2].sigmoid(), i / 2),
    "scatter": lambda x, i: x.scatter(0, i[None], x),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "assignment": lambda x, i: (x * 2).index_put_((i,), x[0]),
    "integer division": lambda x, i: 10 // i,
    "remainder": lambda x, i: i.remainder(i),
    "cholesky": lambda x, i: torch.linalg.cholesky(i.float().diag()),
    "svd": lambda x, i: torch.linalg.svdvals(x * i[0] / i[0]),
    "only its shape": lambda x, i: x.new_ones(x[i].shape),
    "overwritten": lambda x, i: x[i].zero_(),
}


def table(requires_grad=False, device="cpu"):
    return torch.randn(3, 3, device=device).requires_grad_(requires_grad)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("name", PROBES)
def test_an_unused_result_is_still_checked(name, requires_grad):
    def fn(x, i):
        PROBES[name](x, i)
        return x * 2

    x, bad = table(requires_grad), torch.tensor([0, 7])
    with pytest.raises((IndexError, RuntimeError)) as eagers:
        fn(x, bad)
    for compiled in (check(fn, x, torch.tensor([1, 2])), strict(fn)):
        with pytest.raises(eagers.type):
            compiled(x, bad)


@pytest.mark.parametrize("executors", [None, ["torch"]])
def test_a_probe_whose_error_is_caught(executors):
    def is_known(x, i):
        try:
            x[i]
        except IndexError:
            return False
        return True

    compiled = fulmen.jit(is_known, executors=executors)
    with warnings.catch_warnings(action="ignore", category=fulmen.FallbackWarning):
        assert [compiled(table(), torch.tensor([i])) for i in (7, 1, 7, -3, -4)] == [False, True, False, True, False]


def test_only_the_check_runs(device):
    def fn(x, i):
        F.embedding(i, x @ x) @ x
        return x * 2

    compiled = check(fn, table(True, device), torch.tensor([1, 2], device=device))
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


def test_a_second_derivative_passes_an_unused_check(device):
    def fn(x, i):
        x[i]
        return (x**3).sum()

    x, i = table(True, device), torch.tensor([1, 2], device=device)
    (slope,) = torch.autograd.grad(strict(fn)(x, i), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], 6 * x)
