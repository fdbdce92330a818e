"""Attention on Fulmen's own CPU kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulmen
from attentions import assert_same_nans, causal, left_to_library, masked
from checks import assert_same, check, gradients, library_calls, strict
from processors import NARROWER_VECTORS, assert_tests_pass_with, with_each_thread_count

FLASH = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def own_attention(monkeypatch):
    pytest.importorskip("torch", "2.6", "PyTorch runs attention itself in earlier versions")
    monkeypatch.setenv("FULMEN_TEMPLATES", "cpu_attention")


def between_nans(x):
    return F.pad(x, (1, 2, 1, 1), value=torch.nan)[..., 1:-1, 1:-2]


LAYOUTS = {
    "heads": lambda x: x,
    "positions": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "padded": between_nans,
    "repeated": lambda x: x[:1].expand(x.shape),
}


def operands(batch=4, heads=4, groups=4, queries=100, keys=100, features=64, layout="heads", dtype=torch.float32):
    shapes = [(batch, heads, queries, features), *2 * [(batch, groups, keys, features)]]
    return [LAYOUTS[layout](torch.randn(shape, dtype=dtype)).requires_grad_() for shape in shapes]


def with_gradients(fn, args):
    result = fn(*args)
    return result, *gradients(result, args)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "sizes",
    [
        (64, 8, 8, 16, 16, 32),
        (32, 4, 2, 33, 33, 64),
        (3, 6, 1, 129, 129, 96),
        (2, 2, 2, 75, 203, 256),
        (1, 1, 1, 511, 511, 128),
        (2, 2, 1, 1, 7, 32),
    ],
)
def test_every_layout_and_remainder(sizes, layout):
    assert left_to_library(check(causal, *operands(*sizes, layout))) == []


@pytest.mark.parametrize("attend", [causal, masked])
@pytest.mark.parametrize("sizes", [(2, 4, 2, 203, 75, 64), (1, 2, 2, 33, 1100, 96), (16, 8, 8, 600, 2, 32)])
def test_every_length(attend, sizes):
    assert left_to_library(check(attend, *operands(*sizes, "padded"))) == []


MASKS = {
    "whole": lambda: between_nans(torch.randn(4, 4, 75, 139)),
    "shared": lambda: torch.rand(4, 1, 75, 139) < 0.7,
    "matrix": lambda: torch.randn(75, 139),
    "transposed": lambda: torch.randn(139, 75).t(),
    "strided": lambda: torch.randn(1, 4, 150, 278)[..., ::2, ::2],
    "keys": lambda: torch.arange(139) >= torch.tensor([0, 70, 138, 139]).view(4, 1, 1, 1),
    "queries": lambda: torch.rand(4, 4, 75, 1) < 0.7,
    "lowest": lambda: torch.full((75, 139), torch.finfo().min).triu(-3),
}


@pytest.mark.parametrize("kind", MASKS)
def test_every_kind_of_mask(kind):
    assert left_to_library(check(masked, *operands(groups=2, queries=75, keys=139), MASKS[kind]())) == []


@pytest.mark.parametrize("is_boolean", [False, True])
def test_a_mask_hides_no_nans(is_boolean):
    q, k, v = (x.detach() for x in operands(batch=8))
    mask = torch.zeros(8, 1, 100, 100)
    mask[..., 64:] = -torch.inf
    k[0, 0, 70, 1] = v[1, 1, 80, 2] = torch.nan
    compiled = strict(masked)
    got = compiled(q, k, v, mask == 0 if is_boolean else mask)
    assert left_to_library(compiled) == []
    assert_same(got, (q @ k.mT / 8 + mask).softmax(-1) @ v, strides=False)
    assert got.isnan().sum() == 100 * 64 + 100


@pytest.mark.parametrize("number", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "position"),
    [(4, 100, 100, 33), (1, 100, 100, 99), (4, 40, 100, 70), (1, 600, 600, 300), (2, 600, 600, 580)],
)
def test_nans_in_hidden_values_reach_the_queries_that_they_do_in_eager(heads, queries, keys, position, number):
    q, k, v = (x.detach() for x in operands(1, heads, (heads + 1) // 2, queries, keys, 32))
    v[0, -1, position, 7] = number
    compiled, want = strict(causal), causal(q, k, v)
    for got in with_each_thread_count(lambda: compiled(q, k, v)):
        assert_same(got, want)
        assert_same_nans(got, want)
    assert left_to_library(compiled) == []


@pytest.mark.parametrize("operand", ["queries", "keys", "values", "cotangent"])
def test_nans_reach_the_gradients_that_all_of_eagers_kernels_agree_on(operand):
    names = ("queries", "keys", "values", "cotangent")
    tensors = dict(zip(names, torch.randn(4, 2, 2, 100, 32), strict=True))
    tensors[operand][1, 0, 10 if operand in ("queries", "cotangent") else 90, 3] = torch.nan

    def nans(fn):
        leaves = [tensors[name].clone().requires_grad_() for name in names[:3]]
        return torch.stack(torch.autograd.grad(fn(*leaves), leaves, tensors["cotangent"])).isnan()

    got, flash = nans(strict(causal)), nans(causal)
    with sdpa_kernel(SDPBackend.MATH):
        agree = nans(causal) == flash
    assert torch.equal(got[agree], flash[agree])
    assert flash[agree].any()


def test_a_symbolic_mask_follows_its_sizes():
    weight = torch.nn.Parameter(torch.randn(16, 256) / 4)

    def attend(x, mask):
        heads = (x @ weight).unflatten(2, (4, 64)).transpose(1, 2)
        return masked(heads, heads, heads, mask[:, None, None])

    compiled = strict(attend, cache="symbolic values")
    for batch, length in [(9, 100), (2, 3), (3, 700)]:
        args = [torch.randn(batch, length, 16, requires_grad=True), torch.rand(batch, length) < 0.7]
        assert_same(with_gradients(compiled, args), with_gradients(attend, args), strides=False)
        assert left_to_library(compiled) == []
    assert fulmen.cache_misses(compiled) == 1


def test_slices_of_one_projection_and_a_gradient_that_is_one_number():
    def attend(x):
        return causal(*x.permute(2, 0, 3, 1, 4), scale=0.3).sum() / 100

    assert left_to_library(check(attend, torch.randn(4, 128, 3, 4, 32, requires_grad=True))) == []


def test_one_tensor_may_be_all_three_without_gradients():
    compiled = check(lambda x: causal(x, x, x), torch.randn(4, 4, 128, 32))
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


def test_the_log_sum_exp_is_pytorchs():
    def attend(q, k, v):
        return getattr(torch.ops.aten, FLASH)(q, k, v, 0.0, True)

    assert left_to_library(check(attend, *operands(batch=8))) == []


@pytest.mark.parametrize("sharpness", [1, 30])
def test_rounding_is_like_eagers_and_the_same_with_any_threads(sharpness):
    def attend(q, k, v):
        return causal(q, k, v, scale=sharpness / 8)

    args = operands(groups=2, queries=300, keys=300)
    compiled = strict(attend)
    results = with_each_thread_count(lambda: with_gradients(compiled, args))
    assert left_to_library(compiled) == []
    exact = with_gradients(attend, [x.detach().double().requires_grad_() for x in args])
    for true, eager, first, *others in zip(exact, with_gradients(attend, args), *results, strict=True):
        assert all(torch.equal(first, other) for other in others)
        assert (first - true).norm() < 2 * (eager - true).norm()


def test_nans_and_infinities_reach_only_the_queries_that_see_them():
    q, k, v = (x.detach() for x in operands(batch=8))
    q[0, 0, 40, 3] = k[1, 1, 70, 5] = v[2, 2, 0, 7] = torch.nan
    q[3].abs_()
    k[3, 0, 50, 0], k[3, 1, :80, 0] = torch.inf, -torch.inf
    compiled = strict(causal)
    got, want = compiled(q, k, v), causal(q, k, v)
    assert left_to_library(compiled) == []
    assert_same(got, want)
    assert got[1, 1, :70].isfinite().all()
    assert got[1, 1, 70:].isnan().all()
    assert not got[3, 1, :80].any()


def test_one_compilation_serves_every_symbolic_size():
    def attend(x):
        return causal(*(x @ weight).unflatten(2, (8, 64)).transpose(1, 2).split([4, 2, 2], 1))

    weight = torch.nn.Parameter(torch.randn(16, 512) / 4)
    compiled = strict(attend, cache="symbolic values")
    for batch, length in [(9, 100), (2, 3), (3, 700), (5, 65)]:
        args = [torch.randn(batch, length, 16, requires_grad=True)]
        assert_same(with_gradients(compiled, args), with_gradients(attend, args), strides=False)
        assert left_to_library(compiled) == []
    assert fulmen.cache_misses(compiled) == 1


@pytest.mark.parametrize("sizes", [{"features": 48}, {"features": 288}, {"dtype": torch.float64}], ids=str)
def test_what_the_kernel_cannot_do_stays_with_the_library(sizes):
    assert left_to_library(check(causal, *operands(batch=1, **sizes))) == [FLASH, FLASH + "_backward"]


@pytest.mark.parametrize(
    ("products", "attend", "sizes", "is_ours"),
    [
        ("torch", causal, {"batch": 8}, True),
        ("torch", causal, {"batch": 1, "queries": 4, "keys": 4}, False),
        ("torch", causal, {"batch": 1, "queries": 1024, "keys": 1024}, False),
        ("torch", masked, {"batch": 8}, False),
        ("fulmen", masked, {"batch": 8}, True),
        ("fulmen", masked, {"batch": 1, "keys": 8192}, False),
    ],
)
def test_unless_forced_it_runs_where_it_skips_more_or_multiplies_faster(products, attend, sizes, is_ours, monkeypatch):
    monkeypatch.delenv("FULMEN_TEMPLATES")
    monkeypatch.setenv("FULMEN_CPU_ATTENTION", "fulmen")
    monkeypatch.setenv("FULMEN_CPU_PRODUCTS", products)
    assert left_to_library(check(attend, *operands(**sizes))) == ([] if is_ours else [FLASH, FLASH + "_backward"])


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True, "attn_mask": torch.eye(100)}, {"is_causal": True, "scale": -1.0}],
    ids=["both", "negative"],
)
def test_other_options_stay_with_the_library(options):
    def attend(q, k, v):
        return getattr(torch.ops.aten, FLASH)(q, k, v, **options)[0]

    assert left_to_library(check(attend, *operands(batch=8))) == [FLASH, FLASH + "_backward"]


def test_the_variable_can_choose_the_library_and_is_checked(monkeypatch):
    monkeypatch.delenv("FULMEN_TEMPLATES")
    monkeypatch.setenv("FULMEN_CPU_ATTENTION", "torch")
    assert left_to_library(check(causal, *operands(batch=8))) == [FLASH, FLASH + "_backward"]
    monkeypatch.setenv("FULMEN_CPU_ATTENTION", "yes")
    with pytest.raises(ValueError, match=r"FULMEN_CPU_ATTENTION must be 'fulmen' or 'torch', not .yes"):
        strict(causal)


@pytest.mark.parametrize("option", NARROWER_VECTORS)
def test_with_narrower_vectors(option):
    assert_tests_pass_with(option, __file__, "every or nans")
