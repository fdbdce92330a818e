"""Python's random numbers and NumPy, which run on every call between compiled segments."""

import random

import numpy as np
import pytest
import torch

import fulmen
from checks import assert_same, kernel_count, segment_count, strict


def check_calls(fn, x, calls=6):
    def run(function):
        random.seed(0)
        np.random.seed(0)
        return [function(x) for _ in range(calls)], random.random(), np.random.rand()

    compiled = strict(fn)
    assert_same(run(compiled), run(fn))
    assert kernel_count(compiled) > 0
    return fulmen.cache_misses(compiled)


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: random.uniform(1, 2),
        lambda: random.randint(3, 1000),
        lambda: np.random.rand(),
        lambda: np.random.uniform(0, 1, 3).sum().item(),
        lambda: float(np.random.randn(4)[2] * 2),
        lambda: np.random.RandomState(0).rand() + np.random.default_rng(1).random(),
        lambda: float(np.isnan(random.random())),
        lambda: int(np.random.randint(5, 500)),
    ],
)
def test_a_random_number_is_drawn_on_every_call(draw, device):
    assert check_calls(lambda x: x * draw() + 1, torch.ones(4, device=device)) == 1


def test_a_random_decision_compiles_each_branch_once():
    assert check_calls(lambda x: x.sin() if random.random() < 0.5 else x.cos(), torch.ones(3), calls=12) == 2


def test_arrays_are_made_changed_and_converted(device):
    def masked(x):
        mask = np.zeros(x.shape, dtype=bool)
        for row, start in zip(mask, np.random.choice(x.shape[1] - 2, len(x)), strict=True):
            row[start : start + 2] = True
        assert isinstance(mask, np.ndarray)
        return x.masked_fill(torch.from_numpy(mask).to(x.device), 0) * mask.shape[1], mask.sum(0).tolist()

    assert check_calls(masked, torch.randn(3, 9, device=device)) == 1


def test_numpys_constants_are_folded():
    limits = np.finfo(np.float32), np.iinfo(np.int8)
    compiled = strict(lambda x: x * np.sqrt(4) + np.finfo(np.float32).eps + np.iinfo(np.int8).max)
    assert_same(compiled(torch.ones(2)), torch.ones(2) * 2 + limits[0].eps + limits[1].max)
    assert fulmen.last_traces(compiled)[0].python().count("def computation") == 1


def test_tensors_pass_through_numpy():
    def through(x):
        doubled = x * 2
        doubled.numpy()[0] = np.random.rand()
        return doubled + torch.tensor(np.cumsum(doubled.numpy()))

    assert check_calls(through, torch.randn(5)) == 1


def test_an_array_is_returned_and_printed_as_it_was(capsys):
    def show(x):
        counts = np.arange(3)
        print(counts)
        counts += 1
        return x + 1, counts

    compiled = strict(show)
    first, second = compiled(torch.ones(2))[1], compiled(torch.ones(2))[1]
    assert first is not second
    assert second.tolist() == [1, 2, 3]
    assert capsys.readouterr().out == "[0 1 2]\n" * 2


def test_a_fallback_draws_the_same_numbers_again():
    def draw_then_fall_back(x):
        scale = random.random() + np.random.rand()
        return x * eval("1") * scale

    def run(function):
        random.seed(1)
        np.random.seed(1)
        return function(torch.ones(2))

    with pytest.warns(fulmen.FallbackWarning):
        assert_same(run(fulmen.jit(draw_then_fall_back)), run(draw_then_fall_back))


TABLE_READERS = {
    "an element": lambda x, table: x * float(table[3]) + table[1],
    "a scalar on the left": lambda x, table: np.sqrt(table[2]) * x,
    "arithmetic": lambda x, table: x + torch.from_numpy(table * 2 + table.sum()),
    "a loop": lambda x, table: sum(x * weight for weight in table),
    "an index": lambda x, table: x[table.astype(int) % 4],
    "a branch": lambda x, table: x.sin() if table.max() > 0 else x,
    "writes": lambda x, table: (
        np.add(table, 1, out=table).tolist(),
        torch.from_numpy(table).mul_(x).sum(),
        table[0].item(),
    ),
}


@pytest.mark.parametrize("name", TABLE_READERS)
def test_an_array_from_outside_may_change_between_calls(name):
    fn, x = TABLE_READERS[name], torch.rand(4)
    compiled, mine, theirs = strict(fn), np.ones(4, dtype=np.float32), np.ones(4, dtype=np.float32)
    for step in range(4):
        mine[:], theirs[:] = mine + np.arange(4) * step, theirs + np.arange(4) * step
        torch.testing.assert_close((compiled(x, mine), mine), (fn(x, theirs), theirs))
    assert fulmen.cache_misses(compiled) == 1


def test_a_table_becomes_a_tensor_within_one_kernel(device):
    table = np.ones((2, 3))

    def fn(x):
        return (x.sin() + torch.tensor(table, dtype=x.dtype, device=x.device)) / len(table) * table.shape[1]

    compiled, x = strict(fn), torch.ones(3, device=device)
    for _ in range(2):
        table += 1
        assert_same(compiled(x), fn(x))
    assert (fulmen.cache_misses(compiled), segment_count(compiled)) == (1, 1)
    table = np.ones((4, 3))
    assert_same(compiled(x), fn(x))


def test_elements_of_a_table_need_no_segment(device):
    table = np.ones((2, 3), dtype=np.float32)

    def fn(x):
        return (x.sin() * float(table[0, 2]) + table[1, -1]).cos(), table[0, 0]

    compiled, x = strict(fn), torch.ones(3, device=device)
    for _ in range(3):
        table += 0.5
        (got, element), (want, wanted) = compiled(x), fn(x)
        assert_same((got, element, type(element)), (want, wanted, np.float32))
    assert (fulmen.cache_misses(compiled), segment_count(compiled), kernel_count(compiled)) == (1, 1, 1)
    table = np.ones((1, 3))
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(x)


def test_an_element_keeps_its_value_when_a_later_branch_is_new():
    def fn(x, table):
        first = table[0]
        table[0] += 1
        return (x * first if x.sum() > 0 else x + np.sqrt(first)) * table[0]

    compiled, mine, theirs = strict(fn), np.ones(2), np.ones(2)
    for x in torch.tensor([[1.0], [1], [-1], [-1]]):
        assert_same(compiled(x, mine), fn(x, theirs))


def test_a_refused_call_leaves_an_array_as_it_was():
    def fn(x):
        table[1:] += 1
        return x * eval("1") * table[1]

    table = np.zeros(3)
    with pytest.raises(fulmen.CaptureError):
        strict(fn)(torch.ones(1))
    assert table.tolist() == [0, 0, 0]
    with pytest.warns(fulmen.FallbackWarning):
        assert fulmen.jit(fn)(torch.ones(1)).item() == 1
