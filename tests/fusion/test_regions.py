"""A large CPU kernel runs each part of a `cat`, and the like, in loops of its own."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, check, gradients, strict
from fulmen.examine import get_fusions


def region_count(trace):
    return max(kernel.source.count("i = fm_share(task,") for _, kernel in get_fusions(trace))


def rotate_pairs(x):
    return x * 2 + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


@pytest.mark.parametrize(
    ("fn", "sizes", "regions"),
    [
        pytest.param(lambda x: torch.stack([x.sin(), x.cos()], -1), (9001,), 2, id="interleaved"),
        pytest.param(rotate_pairs, (3, 101, 64), 2, id="pairs"),
        pytest.param(lambda x: torch.cat([x.sin(), x.exp()]), (7, 1301), 2, id="outermost"),
        pytest.param(lambda x: torch.cat([x[:, :37].tanh(), x[:, 37:] * 2], 1), (211, 137), 2, id="odd-boundary"),
        pytest.param(lambda x: torch.cat([x[:, :2].exp(), x[:, 2:].sigmoid()], 1), (301, 85), 3, id="short-part"),
        pytest.param(lambda x: F.pad(x.sin(), (1, 1, 1, 1)), (5, 61, 62), 5, id="padded"),
    ],
)
def test_regions_agree_with_eager(fn, sizes, regions):
    compiled = check(fn, torch.randn(sizes, requires_grad=True))
    assert region_count(fulmen.last_traces(compiled)[-1]) >= regions


def test_the_gradient_of_a_strided_slice():
    compiled = check(lambda x: x[:, 1::3].sin(), torch.randn(200, 99, requires_grad=True))
    assert region_count(fulmen.last_backward_traces(compiled)[-1]) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_narrow_part_of_a_long_cat_has_a_region(dtype):
    def encode(x):
        return torch.cat([x] + [wave(x * 2.0**power) for power in range(7) for wave in (torch.sin, torch.cos)], -1)

    trace = fulmen.last_traces(check(encode, torch.randn(2003, 3, dtype=dtype)))[-1]
    [(_, kernel)] = get_fusions(trace)
    assert "fm_blend" not in kernel.source
    assert kernel.source.count("fm_sin(") + kernel.source.count("fm_cos(") == 14


def test_phases_do_not_multiply_the_regions():
    def fn(x):
        x = torch.slice_scatter(x.tanh(), x[2458:4916:2] * 2, 0, 2458, 4916, 2)
        return torch.slice_scatter(-x, x[693:1386:2] * 2, 0, 693, 1386, 2)

    assert 2 <= region_count(fulmen.last_traces(check(fn, torch.randn(5003, 4)))[-1]) <= 14


def test_regions_do_not_multiply_a_long_computation():
    def fn(x):
        x = x.roll(1, 0) + x.roll(-1, 0) + x.roll(1, 1) + x.roll(-1, 1)
        return x.sin().sin().sin().sin().sin().sin()

    [(_, kernel)] = get_fusions(fulmen.last_traces(check(fn, torch.randn(211, 137)))[-1])
    assert 6 <= kernel.source.count("fm_sin(") <= 6 + 16


def test_a_small_kernel_stays_whole():
    assert region_count(fulmen.last_traces(check(rotate_pairs, torch.randn(4, 64)))[-1]) == 0


def test_any_number_of_rows():
    compiled = strict(lambda x: rotate_pairs(x.view(-1, 64)), cache="symbolic values")
    for rows in (300, 2, 1025, 7):
        x = torch.randn(rows * 64, requires_grad=True)
        got, want = compiled(x), rotate_pairs(x.view(-1, 64))
        assert_same((got, gradients(got, x)), (want, gradients(want, x)))
    assert fulmen.cache_misses(compiled) == 1 and region_count(fulmen.last_traces(compiled)[-1]) == 2


def test_an_index_is_checked_in_every_region():
    def fn(table, first, second):
        return torch.stack([table[first].sin(), table[second].cos()], -1)

    table, good = torch.randn(50), torch.randint(50, (20000,))
    compiled = check(fn, table, good, good.flip(0))
    assert region_count(fulmen.last_traces(compiled)[-1]) == 2
    bad = good.index_fill(0, torch.tensor([19999]), 50)
    for indices in ((good, bad), (bad, good)):
        with pytest.raises(IndexError):
            compiled(table, *indices)
