"""`reshape` and its like copy at most symbolic sizes, and give a view at some. Writes must show which, as in eager."""

import pytest
import torch

import fulmen
from tests.support.checks import assert_same, strict

COPIES = {
    "reshape": lambda x: x.reshape(-1),
    "flatten": lambda x: x.flatten(),
    "ravel": lambda x: x.ravel(),
    "contiguous": lambda x: x.contiguous(),
    "reshape_as": lambda x: x.reshape_as(x.t()),
    "channels_last": lambda x: x[None, :, :, None].permute(0, 3, 1, 2).contiguous(memory_format=torch.channels_last),
    "ravel_of_a_column": lambda x: x[:, 0, None].ravel(),
    "asked_for": lambda x: x.to(x.dtype, copy=True),
    "twice": lambda x: x.contiguous().t().contiguous(),
}

# Rows and columns to keep of 4 x 6. One row, one column or all the columns make some of the copies views.
KEPT = [(3, 4), (1, 4), (3, 1), (3, 6), (4, 4), (2, 3), (1, 1), (0, 3), (1, 5), (2, 6), (3, 5)]


def write_to_source(source, copy):
    source.mul_(2)


def write_to_copy(source, copy):
    copy.add_(1)


def write_after_a_read(source, copy):
    if source.sum() >= 0:
        copy.add_(1)


def write_for_real(source, copy):
    copy.unsqueeze(0).diagonal().zero_()


def part(x, rows, columns):
    return x[x.size(0) - rows :, x.size(1) - columns :]


def check(fn, kept, device):
    compiled = strict(fn, cache="symbolic values")
    for rows, columns in kept:
        mine, theirs = (torch.arange(24.0, device=device).view(4, 6) for _ in range(2))
        got, want = compiled(mine, rows, columns), fn(theirs, rows, columns)
        assert_same((got, mine), (want, theirs))
        got.neg_()
        want.neg_()
        assert_same(mine, theirs)
    return compiled


@pytest.mark.parametrize("write", [write_to_source, write_to_copy, write_after_a_read, write_for_real])
@pytest.mark.parametrize("name", COPIES)
def test_a_write_shows_in_both_only_where_eager_has_a_view(name, write, device):
    def fn(x, rows, columns):
        whole = x * 3
        source = part(whole, rows, columns)
        copy = COPIES[name](source)
        write(source, copy)
        return whole + copy.sum()

    check(fn, KEPT, device)


@pytest.mark.parametrize("first", KEPT[:4])
def test_a_returned_copy_of_an_input_is_a_view_where_eagers_is(first, device):
    check(lambda x, rows, columns: part(x, rows, columns).reshape(-1), [first, *KEPT], device)


def test_a_write_before_starting_again_is_made_once(device):
    def fn(x, rows, columns):
        copy = part(x.add_(1), rows, columns).reshape(-1)
        if x.sum() > 0:
            x.mul_(2)
        return copy + 0

    check(fn, KEPT, device)


def test_a_write_through_another_argument_shows_in_a_view(device):
    def fn(x, same, rows):
        copy = part(x, rows, 4).reshape(-1)
        same.mul_(2)
        return copy + 0

    compiled = strict(fn, cache="symbolic values")
    for rows in (3, 1, 2):
        mine, theirs = (torch.arange(24.0, device=device).view(4, 6) for _ in range(2))
        assert_same(compiled(mine, mine[:], rows), fn(theirs, theirs[:], rows))


def test_a_reshape_that_may_be_empty_is_still_a_view(device):
    def fn(x, n):
        return x[:, n:].reshape(-1).mul_(2) + 0

    compiled = strict(fn, cache="symbolic values")
    for n in (0, 1):
        mine, theirs = (torch.ones(1, 2, device=device)[:, ::2] for _ in range(2))
        assert_same((compiled(mine, n), mine), (fn(theirs, n), theirs))


def test_a_copy_that_nothing_tells_from_a_view_needs_no_compilation(device):
    def fn(x, rows, columns):
        return (part(x * 3, rows, columns).reshape(-1) + 1).mul_(2)

    assert fulmen.cache_misses(check(fn, [(3, 4), (1, 4), (3, 1), (1, 1)], device)) == 1


def test_a_written_copy_is_compiled_once_for_all_ordinary_sizes(device):
    def fn(x, rows, columns):
        return part(x * 3, rows, columns).reshape(-1).mul_(2)

    assert fulmen.cache_misses(check(fn, [(3, 4), (2, 3), (3, 5), (2, 2)], device)) == 1
