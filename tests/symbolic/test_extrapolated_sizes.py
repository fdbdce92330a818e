"""Opaque ops whose sizes are not what a few examples suggest, and empty operands of symbolic size."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, duplicate, gradients, strict

LENGTHS = (4, 6, 17, 9, 17, 5)


def length(x):
    return len(x) + (len(x) == 17)


@torch.library.custom_op("fulmen_test::stretch", mutates_args=())
def stretch(x: torch.Tensor) -> torch.Tensor:
    return x[torch.arange(length(x)) % len(x)]


@torch.library.custom_op("fulmen_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


stretch.register_fake(lambda x: x.new_empty(length(x)))
double.register_fake(torch.empty_like)
double.register_autograd(lambda _, grad: grad * (stretch(grad) + 1).mean())


@pytest.mark.parametrize("lengths", [LENGTHS, LENGTHS[::-1]])
@pytest.mark.parametrize("first_backward", [0, 1, 2])
def test_a_wrong_fit_in_backward(lengths, first_backward):
    def fn(x):
        return double(x.sin()).cos()

    compiled = strict(fn, cache="symbolic values")
    for call, count in enumerate(lengths):
        x = torch.randn(count, requires_grad=True)
        got, want = compiled(x), fn(x)
        assert_same(got, want)
        if call >= first_backward:
            assert_same(gradients(got, x), gradients(want, x))
    assert fulmen.cache_misses(compiled) == 1


def in_an_earlier_segment(x, state):
    state.add_(1)
    return stretch(x) * 2 if state[0] > 0 else x


def in_the_same_segment(x, state):
    state.add_(1)
    return stretch(x + state[0]) * 2


def before_a_branch(x, state):
    y = in_the_same_segment(x, state)
    return y if y.sum() > 0 else -y


@pytest.mark.parametrize("fn", [in_an_earlier_segment, in_the_same_segment, before_a_branch])
def test_a_wrong_fit_after_a_write_too_large_to_undo(fn):
    compiled, mine, theirs = strict(fn, cache="symbolic values"), torch.zeros(2**20), torch.zeros(2**20)
    for count in LENGTHS:
        x = torch.rand(count)
        assert_same((compiled(x, mine), mine), (fn(x, theirs), theirs))
    assert fulmen.cache_misses(compiled) == 2


def test_a_wrong_fit_after_a_random_draw():
    def fn(x):
        return stretch(x + torch.rand_like(x))

    compiled = strict(fn, cache="symbolic values")
    for count in LENGTHS:
        with torch.random.fork_rng(devices=[]):
            got = compiled(torch.ones(count)), torch.rand(1)
        assert_same(got, (fn(torch.ones(count)), torch.rand(1)))


def test_a_minimum_that_no_example_reaches():
    def fn(x, state):
        state.add_(1)
        return torch.linalg.svdvals(x) * 2 if state[0] > 0 and len(x) > 2 else x

    compiled, mine, theirs = strict(fn), torch.zeros(2**20), torch.zeros(2**20)
    for rows in (7, 9, 3, 8):
        x = torch.randn(rows, 5)
        assert_same((compiled(x, mine), mine), (fn(x, theirs), theirs))


def on_derived_sizes(op):
    """One compilation may serve such sizes even when they are 0."""
    return lambda *args: op(*[x[(slice(2, None),) * x.ndim].clone() for x in args])


def with_margins(shapes):
    return [torch.randn([size + 2 for size in shape], requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("op", "calls"),
    [
        (torch.linalg.det, [[(3, 4, 4)], [(0, 4, 4)], [(3, 0, 0)]]),
        (torch.linalg.householder_product, [[(5, 3), (3,)], [(5, 0), (0,)], [(5, 3), (0,)]]),
        (torch.ormqr, [[(5, 3), (3,), (5, 2)], [(5, 0), (0,), (5, 2)], [(5, 3), (3,), (5, 0)]]),
    ],
)
def test_an_empty_operand_gets_no_gradient_where_eager_gives_none(op, calls, step):
    fn = on_derived_sizes(op)
    compiled = strict(fn, cache="symbolic values")
    for shapes in calls[::step]:
        mine = with_margins(shapes)
        theirs = duplicate(mine)
        assert_same(gradients(compiled(*mine), mine), gradients(fn(*theirs), theirs), strides=False)


def test_a_norm_without_channels_raises_as_in_eager():
    fn = on_derived_sizes(lambda x, weight: F.instance_norm(x, weight=weight, bias=weight))
    compiled, args = strict(fn, cache="symbolic values"), with_margins([(2, 3, 4), (3,)])
    assert_same(compiled(*args), fn(*args))
    for call in (fn, compiled):
        with pytest.raises(IndexError):
            call(*with_margins([(2, 0, 4), (0,)]))
