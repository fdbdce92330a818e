"""A memory budget trades recomputation for what is saved, and the peak follows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen
from allocations import peak_bytes, saved_bytes
from checks import assert_same, gradients, library_calls, strict

WIDTH, DEPTH = 32, 8


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.out(mixed))
        return x + self.mlp(self.norms[1](x))


def transformer(device, dropout=0.0):
    return nn.Sequential(*(Block(dropout) for _ in range(DEPTH))).to(device)


@pytest.fixture
def x(device):
    return torch.randn(16, 64, WIDTH, device=device, requires_grad=True)


def results(f, model, x):
    torch.manual_seed(3)
    out = f(x)
    return out, [grad / len(x.flatten(0, 1)) ** 0.5 for grad in gradients(out, [x, *model.parameters()])]


def recomputed(compiled):
    calls = library_calls(fulmen.last_backward_traces(compiled)[-1])
    return [name for name in calls if name == "linear" or ("attention" in name and "backward" not in name)]


@pytest.mark.usefixtures("library_products")
def test_less_is_saved_and_the_peak_falls(x, device):
    model = transformer(device)
    want = results(model, model, x)
    saved, peaks, work = {}, {}, {}
    for budget in (None, 0.6, 0.3, 0):
        compiled = strict(model, memory_budget=budget, cuda_graphs=False)
        assert_same(results(compiled, model, x), want, strides=False)
        saved[budget] = saved_bytes(lambda: compiled(x)) - x.nbytes  # noqa: B023
        peaks[budget] = peak_bytes(lambda: gradients(compiled(x), x), device)  # noqa: B023
        work[budget] = len(recomputed(compiled))
    for budget in (0.6, 0.3):
        assert budget - 0.15 < saved[budget] / saved[None] <= budget
        assert peaks[budget] / peaks[None] < budget + 0.2
    assert saved[0] <= 2 * DEPTH * x.nbytes and peaks[0] < 0.35 * peaks[None]
    assert 0 == work[None] < work[0.6] < work[0.3] <= work[0] <= 5 * DEPTH


def test_a_step_that_runs_its_own_backward(x, device):
    model = transformer(device)

    def step():
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    usual, frugal = (strict(step, memory_budget=budget, cuda_graphs=False) for budget in (None, 0))
    assert_same([usual(), frugal()], [step()] * 2, strides=False)
    assert peak_bytes(frugal, device) < 0.4 * peak_bytes(usual, device)


def test_a_budget_in_bytes(x, device):
    model, limit = transformer(device), 40 * x.nbytes
    assert 0.7 * limit < saved_bytes(lambda: strict(model, memory_budget=limit)(x)) - x.nbytes <= limit


@pytest.mark.parametrize("budget", [1, 1e12])
def test_an_ample_budget_recomputes_no_product(x, device, budget):
    compiled = strict(Block(0.0).to(device), memory_budget=budget)
    compiled(x)
    assert not recomputed(compiled)


def test_the_products_that_save_most_for_their_work_go_first(device):
    def fn(x, narrow, wide):
        for _ in range(4):
            x = x + F.linear(x, narrow).sin().sum(-1, True) * F.linear(x.repeat(1, 16), wide).sin().sum(-1, True)
        return x

    x, narrow, wide = (torch.randn(shape, device=device) for shape in ((256, 4), (128, 4), (128, 64)))
    compiled = strict(fn, memory_budget=0.6)
    compiled(x.requires_grad_(), narrow, wide)
    lines = [line for line in str(fulmen.last_backward_traces(compiled)[-1]).splitlines() if "ltorch.linear" in line]
    assert lines and all("narrow" in line for line in lines)


def test_random_ops_give_the_same_gradients(x, device):
    model = transformer(device, dropout=0.3)
    compiled = fulmen.compile(model, plugins="activation-checkpointing", fullgraph=True)
    assert_same(results(compiled, model, x), results(model, model, x), strides=False)
    assert recomputed(compiled)


@pytest.mark.usefixtures("library_products")
def test_symbolic_sizes_and_the_users_own_checkpoints(x, device):
    model = transformer(device)[:4]

    def fn(x):
        return model[1:](checkpoint(model[0], x, use_reentrant=False))

    compiled = strict(fn, memory_budget=0.3, cache="symbolic values")
    for part in (x, x[:3, :9].clone()):
        assert_same(results(compiled, model, part), results(fn, model, part), strides=False)
    assert fulmen.cache_misses(compiled) == 1 and len(recomputed(compiled)) > 5


def test_the_plugin_sets_the_budget():
    assert fulmen.plugins.ActivationCheckpointing(0.5).setup_config() == {"memory_budget": 0.5}


@pytest.mark.parametrize(
    ("budget", "error"), [(-0.1, ValueError), (float("nan"), ValueError), ("1GB", TypeError), (True, TypeError)]
)
def test_bad_budgets(budget, error):
    with pytest.raises(error, match="memory_budget must be a fraction"):
        fulmen.jit(torch.sin, memory_budget=budget)
    with pytest.raises(error, match="budget must be a fraction"):
        fulmen.plugins.ActivationCheckpointing(budget)
