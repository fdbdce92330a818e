"""Matmuls on Fulmen's own CPU kernel."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import fulmen
from allocations import peak_bytes, saved_bytes
from checks import assert_same, check, library_calls, products, strict
from processors import NARROWER_VECTORS, assert_tests_pass_with, with_each_thread_count


@pytest.fixture(autouse=True)
def _wherever_possible(monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "blocked_matmul")


def whole_numbers(*sizes):
    """Their sums are exact in any order."""
    return torch.randint(-4, 5, sizes).float()


def between_nans(matrix):
    padded = torch.full((matrix.shape[0] + 2, matrix.shape[1] + 3), torch.nan)
    return padded[1:-1, 1:-2].copy_(matrix)


LAYOUTS = {
    "rows": between_nans,
    "columns": lambda matrix: between_nans(matrix.t()).t(),
    "spread": lambda matrix: torch.stack([matrix, matrix * torch.nan], -1)[..., 0],
    "repeated": lambda matrix: matrix[:1, :1].expand(matrix.shape),
}


def leaves_to_library(compiled):
    return library_calls(fulmen.last_traces(compiled)[-1])


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [
        (1, 777, 701),
        (4, 515, 259),
        (5, 130, 1030),
        (63, 16, 521),
        (193, 97, 33),
        (391, 1400, 1),
        (64, 96, 256),
        (21, 24, 300),
    ],
)
@pytest.mark.parametrize(("left", "right"), list(itertools.product(LAYOUTS, repeat=2)))
def test_every_layout_and_remainder_is_exact(rows, columns, depth, left, right):
    a, b = LAYOUTS[left](whole_numbers(rows, depth)), LAYOUTS[right](whole_numbers(depth, columns))
    compiled = strict(lambda a, b: a @ b)
    assert torch.equal(compiled(a, b), a @ b)
    assert leaves_to_library(compiled) == []


@pytest.mark.parametrize("rows", [2, 201])
@pytest.mark.parametrize("bias", ["number", "row", "column", *LAYOUTS])
def test_every_kind_of_bias_is_added_once(rows, bias):
    a, b, whole = whole_numbers(rows, 600), whole_numbers(600, 451), whole_numbers(rows, 451)
    parts = {"number": whole[0, 0], "row": whole[0], "column": whole[:, :1]}
    addend = parts[bias] if bias in parts else LAYOUTS[bias](whole)
    compiled = strict(lambda c, a, b: torch.addmm(c, a, b))
    assert torch.equal(compiled(addend, a, b), torch.addmm(addend, a, b))
    assert leaves_to_library(compiled) == []


def test_operands_may_be_views_of_one_tensor():
    x = whole_numbers(130, 130)
    compiled = strict(lambda x: torch.addmm(x[0, 2:], x[1:], x[2:].t()))
    assert torch.equal(compiled(x), torch.addmm(x[0, 2:], x[1:], x[2:].t()))
    assert leaves_to_library(compiled) == []


@pytest.mark.parametrize("rows", [1, 50])
def test_infinities_and_nans_reach_only_their_own_results(rows):
    x, weight = whole_numbers(rows, 1001), whole_numbers(531, 1001)
    weight[530, 1000], weight[7, 3] = torch.inf, torch.nan
    assert leaves_to_library(check(lambda x, weight: F.linear(x, weight), x, weight)) == []


def test_gradients_use_it_too():
    def layers(x, first, bias, second):
        return F.linear(F.linear(x, first, bias).tanh(), second)

    tensors = [torch.randn(sizes).div(8).requires_grad_() for sizes in [(3, 40, 96), (200, 96), (200,), (72, 200)]]
    compiled = check(layers, *tensors)
    assert leaves_to_library(compiled) == library_calls(fulmen.last_backward_traces(compiled)[-1]) == []


def test_gradients_accumulate_over_steps():
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3)))
    batches = torch.randn(3, 32, 512)
    totals = []
    for run in (model, strict(model)):
        model.zero_grad()
        for batch in batches:
            run(batch).square().sum().backward()
        totals.append([parameter.grad for parameter in model.parameters()])
    assert_same(*totals)


def test_a_chunked_loss():
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight), labels, reduction="sum")

    x, weight = (torch.randn(rows, 64).div(4).requires_grad_() for rows in (4100, 8192))
    labels = torch.randint(8192, (4100,))
    compiled = check(loss, x, weight, labels)
    assert not products(fulmen.last_traces(compiled)[-1])
    assert peak_bytes(lambda: compiled(x, weight, labels), "cpu") < 0.8 * 4100 * 8192 * 4


def test_recomputed_under_a_memory_budget():
    def stack(x, up, down):
        for _ in range(6):
            x = x + F.linear(F.linear(x, up).tanh(), down)
        return x

    args = [torch.randn(shape).div(16).requires_grad_() for shape in ((512, 64), (512, 64), (64, 512))]
    usual, frugal = check(stack, *args), check(stack, *args, memory_budget=0)
    assert not products(fulmen.last_backward_traces(frugal)[-1])
    assert saved_bytes(lambda: frugal(*args)) < 0.3 * saved_bytes(lambda: usual(*args))


def test_one_kernel_serves_every_symbolic_size():
    def product(c, a, b):
        return torch.addmm(c, a, b)

    compiled = strict(product, cache="symbolic values")
    for rows, columns, depth in [(100, 90, 80), (2, 3, 5), (400, 33, 600), (7, 1000, 2)]:
        args = whole_numbers(columns), whole_numbers(rows, depth), whole_numbers(depth, columns)
        assert torch.equal(compiled(*args), product(*args))
    assert fulmen.cache_misses(compiled) == 1
    assert leaves_to_library(compiled) == []


@pytest.mark.parametrize("cut", ["rows", "depth"])
def test_a_symbolic_size_may_shrink_to_nothing(cut):
    def product(c, a, b):
        return torch.addmm(c, a[2:], b) if cut == "rows" else torch.addmm(c, a[:, 2:], b[2:])

    compiled = strict(product, cache="symbolic values")
    for size in (100, 3, 2):
        rows, depth = (size, 70) if cut == "rows" else (70, size)
        args = whole_numbers(90), whole_numbers(rows, depth), whole_numbers(depth, 90)
        assert torch.equal(compiled(*args), product(*args))
        assert size != 100 or leaves_to_library(compiled) == []


@pytest.mark.parametrize("rows", [1, 300])
def test_rounding_is_like_eagers_and_the_same_with_any_threads(rows):
    a, b = torch.randn(rows, 3000), torch.randn(3000, 203)
    compiled = strict(lambda a, b: a @ b)
    results = with_each_thread_count(lambda: compiled(a, b))
    assert all(torch.equal(result, results[0]) for result in results)
    exact = a.double() @ b.double()
    assert (results[0] - exact).norm() < 5e-7 * exact.norm()


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 2, 5), (999, 8, 99), (0, 7, 3), (7, 3, 0)])
def test_it_is_right_where_the_library_would_be_faster(m, n, k):
    assert leaves_to_library(check(lambda a, b: a @ b, whole_numbers(m, k), whole_numbers(k, n))) == []


def test_the_library_keeps_other_dtypes_and_batches():
    x = whole_numbers(2, 99, 99)
    assert leaves_to_library(check(lambda x, y: (x @ x, y @ y), x, x[0].double())) == ["bmm", "mm"]


def test_the_variable_overrides_the_choice_and_is_checked(monkeypatch):
    monkeypatch.delenv("FULMEN_TEMPLATES")
    x = whole_numbers(256, 256)
    for setting, calls in (("fulmen", []), ("torch", ["mm"])):
        monkeypatch.setenv("FULMEN_CPU_PRODUCTS", setting)
        assert leaves_to_library(check(lambda x: x @ x, x)) == calls
    monkeypatch.setenv("FULMEN_CPU_PRODUCTS", "yes")
    with pytest.raises(ValueError, match=r"FULMEN_CPU_PRODUCTS must be 'fulmen' or 'torch', not .yes"):
        strict(lambda x: x @ x)


@pytest.mark.parametrize("option", NARROWER_VECTORS)
def test_with_narrower_vectors(option):
    assert_tests_pass_with(option, __file__, "every or nans")
