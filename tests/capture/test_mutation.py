import pytest
import torch

import fulmen
from checks import assert_same, check, library_calls, names, strict


def through_views(x):
    y = x * 2
    y.t()[1].add_(5)
    y.view(-1)[::5] = 0
    y[:, 2:].mul_(x[:, :2])
    return y, y[0]


def view_taken_before_the_write(x):
    y = x + 1
    row, diagonal = y[0], y.diagonal()
    y.neg_()
    return row * 2, diagonal * 2


def hidden_from_autograd(x):
    y = x * 3
    with torch.no_grad():
        y.clamp_(-1, 1)
    y.detach()[0].zero_()
    return y.sin()


def into_a_constant(x):
    y = torch.zeros(2, 3, 4, device=x.device)
    first = y[0]
    y[0] = x.sin()
    y[1] += first
    return y


def with_opaque_ops(x):
    y = x.clone().cumsum_(0)
    y[torch.arange(2, device=x.device)] = x[1:] * 2
    return y.unsqueeze_(0).scatter_(2, torch.zeros(1, 3, 1, dtype=torch.long, device=x.device), 1.0)


def into_a_detached_tensor(x):
    y = (x * 2).detach()
    first = y[0]
    y[0] = x[0].sin()
    y[1] += first
    return y


def through_an_opaque_view(x):
    y = x * 2
    y.diagonal().zero_()
    return y + 1


@pytest.mark.parametrize(
    "fn",
    [
        through_views,
        view_taken_before_the_write,
        hidden_from_autograd,
        into_a_constant,
        into_a_detached_tensor,
        with_opaque_ops,
        through_an_opaque_view,
    ],
)
def test_writes_to_intermediates(fn, device):
    check(fn, torch.randn(3, 4, device=device, requires_grad=True))


def test_mutation_is_removed_and_fused(device):
    compiled = check(through_views, torch.randn(3, 4, device=device), kernels=1)
    acquired, functional, *_ = fulmen.last_traces(compiled)
    assert "add_" in names(acquired)
    assert "prims.write" not in str(functional)


def test_swapping_inputs(device):
    def swap(a, b):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)

    check(swap, *torch.randn(2, 5, device=device).unbind())


def test_backward_sees_an_input_as_it_was(device):
    def fn(x, state):
        y = x * state.clone()
        state.add_(1)
        return y

    check(fn, torch.randn(4, device=device, requires_grad=True), torch.randn(4, device=device))


@pytest.mark.parametrize("update", ["index_copy_", "write_view"])
def test_a_cache_is_written_in_place(update, device):
    def fn(cache, position, x):
        if update == "index_copy_":
            cache.index_copy_(1, position, x.cos())
        else:
            cache[:, 3:4] = x.cos()
        return cache.sum(1)

    args = torch.randn(2, 16, 8, device=device), torch.tensor([3], device=device), torch.randn(2, 1, 8, device=device)
    last = fulmen.last_traces(check(fn, *args))[-1]
    assert update in str(last)
    assert not library_calls(last)
    assert "write" not in names(last)
    assert "on_copies" not in str(last)


def test_writes_bump_the_version(device):
    x = torch.ones(3, device=device)
    before = x._version
    strict(lambda x: x.add_(1))(x)
    assert x._version > before


def test_out_argument_and_foreach(device):
    def fn(a, b, out):
        torch.mul(a, b, out=out)
        torch._foreach_add_([a, b], [out, out])

    compiled = check(fn, *torch.randn(3, 5, device=device).unbind())
    assert library_calls(fulmen.last_traces(compiled)[-1]) == ["aten.mul.out"]


def test_strided_input(device):
    def fn(x):
        x.add_(1)
        return x * 2

    mine = torch.arange(12.0, device=device)
    theirs = mine.clone()
    assert_same((strict(fn)(mine[::3]), mine), (fn(theirs[::3]), theirs))


def test_partly_overlapping_operands_raise():
    with pytest.raises(RuntimeError, match="single memory location"):
        strict(lambda x: x[1:].add_(x[:-1]))(torch.ones(4))


def test_a_write_through_data_keeps_the_version(device):
    weight = torch.nn.Parameter(torch.ones(2, device=device))
    f, before = strict(lambda: weight.data.mul_(2) + 1), weight._version
    assert [f().tolist(), f().tolist(), weight._version] == [[3, 3], [5, 5], before]


def test_effects_before_an_error_survive_a_write_in_place():
    def fn(x, index, log):
        x[0] += 5
        log.append("before")
        return x[index]

    def with_slice(x, index, log):
        x[:1] = 5
        log.append("before")
        return x[index]

    for f in (strict(fn), strict(with_slice)):
        x, log = torch.zeros(2), []
        f(x, torch.tensor([0]), log)
        with pytest.raises(IndexError):
            f(x.zero_(), torch.tensor([7]), log)
        assert (x.tolist(), log) == ([5, 0], ["before"] * 2)
