"""Programs that read tensors' values, and so run as a tree of segments."""

import pytest
import torch

import fulmen
from checks import assert_same, check, gradients, strict


def test_each_decision_grows_one_branch(device):
    def fn(x):
        y = x.sin()
        if x.sum() > 0:
            y = y * 2
        return y + 1 if x[0] > 0 else y.exp()

    f = strict(fn)
    inputs = [torch.tensor(v, device=device, requires_grad=True) for v in ([1.0, 1], [-1.0, 3], [1.0, -3], [-1.0, -1])]
    for x in inputs * 2:
        got, want = f(x), fn(x)
        assert_same((got, gradients(got, x)), (want, gradients(want, x)))
    assert (fulmen.cache_misses(f), fulmen.cache_hits(f)) == (4, 4)
    assert str(fulmen.last_traces(f)[-1]).count("def computation") == 3


def test_growing_a_branch_repeats_no_effect(device):
    def fn(counter, x, log):
        counter.add_(1)
        log.append("before")
        noise = torch.rand_like(x)
        return noise * counter if x.item() > 0 else noise - counter

    def run(f):
        torch.manual_seed(0)
        counter, log = torch.zeros(1, device=device), []
        return [f(counter, torch.tensor([v], device=device), log) for v in (1.0, -1.0, 1.0, -1.0)], counter, log

    assert_same(run(strict(fn)), run(fn))


def test_state_read_after_a_decision_is_guarded():
    settings = {"gain": 2}
    f = strict(lambda x: x * settings["gain"] if x.sum() > 0 else x)
    first = f(torch.ones(1)).item()
    settings["gain"] = 5
    assert (first, f(torch.ones(1)).item()) == (2, 5)


def test_loop_until_converged(device):
    def fn(x):
        steps = 0
        while x.abs().max() > 1:
            x, steps = x / 2, steps + 1
        return x, steps

    f = strict(fn)
    for top in (9.0, 3.0, 40.0, 9.0):
        x = torch.tensor([top, 1.0], device=device)
        assert_same(f(x), fn(x))
    assert fulmen.cache_hits(f) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * sum(x.tolist()),
        lambda x: x[: int(x[1])] + 1,
        lambda x: torch.tensor([x[0], x[2]]).to(x.device) * 2,
        lambda x: x[x > 1].sum() * len(x.unique()),
        lambda x: x + len(f"{x[0]:.3f}"),
        lambda x: x * torch.equal(x, x.abs()),
    ],
)
def test_values_are_never_baked_in(fn, device):
    f = check(fn, torch.tensor([1.0, 2.0, 3.0], device=device))
    other = torch.tensor([-40.0, 1.0, 7.0], device=device)
    assert_same(f(other), fn(other))


def test_views_and_writes_across_segments(device):
    def fn(x):
        y = x * 2
        row = y[0]
        if x.sum() < 100:
            y.add_(1)
        return row * 3, y

    check(fn, torch.randn(2, 3, device=device, requires_grad=True))


def test_fallback_after_a_write_repeats_nothing():
    def fn(x):
        x.add_(1)
        return x * eval("2") if x[0] > 2 else x * 3

    f, x = fulmen.jit(fn), torch.zeros(1)
    with pytest.warns(fulmen.FallbackWarning):
        assert [f(x).item() for _ in range(4)] == [3, 6, 6, 8]


def test_handler_catches_an_error_that_depends_on_values():
    def fn(x, index):
        try:
            return x[index] * 2
        except IndexError:
            return x.sum()

    f, x = fulmen.jit(fn), torch.arange(3.0)
    assert f(x, torch.tensor([1])).item() == 2
    with pytest.warns(fulmen.FallbackWarning, match="IndexError"):
        assert f(x, torch.tensor([5])).item() == 3


def test_inference_mode_inside(device):
    def fn(x):
        before = x + 1
        with torch.inference_mode():
            inside = x * 2
        return before, inside, x - 1

    x = torch.randn(3, device=device, requires_grad=True)
    assert [out.is_inference() for out in check(fn, x)(x)] == [False, True, False]


@torch.no_grad()
def test_a_branch_that_changes_after_many_calls(device):
    def fn(x, table, index, log):
        y = x.sin() if x.sum() > 0 else x.cos()
        y = y * 2 if y.max() > 0.9 else y - 1
        if index.max() < len(table):
            y = y + table[index].sum()
            log += 1
        return y

    compiled, table = strict(fn), torch.arange(4.0, device=device)
    mine, theirs = torch.zeros(2, 1, device=device)
    for value, index in [(1.5, 1), (-1.5, 1), (0.5, 1), (1.5, 9), (1.5, 2), (-0.1, 9), (1.5, 1)]:
        x, index = torch.full((3,), value, device=device), torch.tensor([index], device=device)
        for _ in range(4):
            assert_same((compiled(x, table, index, mine), mine), (fn(x, table, index, theirs), theirs))


def test_a_temporary_of_a_composite_that_garbage_holds_is_no_result(device):
    def leaky(x):
        cycle = [x.sin()]
        cycle.append(cycle)
        return cycle[0] * 2

    def fn(x):
        y = operator(x)
        return y if y.sum() > 0 else -y

    library = torch.library.Library("fulmen_garbage", "FRAGMENT")
    library.define(f"leaky.{device}(Tensor x) -> Tensor")
    library.impl(f"leaky.{device}", leaky, "CompositeImplicitAutograd")
    operator = getattr(torch.ops.fulmen_garbage.leaky, device)
    check(fn, torch.ones(3, device=device, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float32, torch.float64])
def test_a_decision_that_has_repeated_may_change(dtype, device):
    def fn(x, flag):
        return x + 1 if flag else x * 3

    compiled, x = strict(fn), torch.ones(2, device=device)
    odd = torch.nan if dtype.is_floating_point else 1 << 40
    for value in [1] * 5 + [-0.0] + [0] * 4 + [odd, 0] + [-1] * 5 + [0]:
        flag = torch.tensor([7, value, 7], device=device).to(dtype)[1]
        assert torch.equal(compiled(x, flag), fn(x, flag))
