"""Causal attention on Fulmen's own CPU kernels."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, check, gradients, library_calls, strict
from processors import NARROWER_VECTORS, assert_tests_pass_with, with_each_thread_count

FLASH = "_scaled_dot_product_flash_attention_for_cpu"


@pytest.fixture(autouse=True)
def own_attention(monkeypatch):
    monkeypatch.setenv("FULMEN_CPU_ATTENTION", "fulmen")


def causal(q, k, v, scale=None):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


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


def left_to_library(compiled):
    traces = fulmen.last_traces(compiled)[-1:] + fulmen.last_backward_traces(compiled)[-1:]
    return [name for trace in traces for name in library_calls(trace) if name.startswith(FLASH)]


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
    ],
)
def test_every_layout_and_remainder(sizes, layout):
    assert left_to_library(check(causal, *operands(*sizes, layout))) == []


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
    want[0, 0, 40] = want[1, 1, 70:] = torch.nan  # torch 2.5 gives zeros for some of these.
    assert_same(got, want)
    assert got[1, 1, :70].isfinite().all()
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


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1},
        {"batch": 16, "features": 48},
        {"features": 288},
        {"queries": 513, "keys": 513},
        {"queries": 200},
        {"batch": 64, "queries": 8},
        {"batch": 8, "dtype": torch.float64},
    ],
    ids=str,
)
def test_other_sizes_stay_with_the_library(sizes):
    assert left_to_library(check(causal, *operands(**sizes))) == [FLASH, FLASH + "_backward"]


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True, "attn_mask": torch.eye(100)}, {"is_causal": True, "scale": -1.0}],
    ids=["open", "masked", "negative"],
)
def test_other_options_stay_with_the_library(options):
    def attend(q, k, v):
        return getattr(torch.ops.aten, FLASH)(q, k, v, **options)[0]

    assert left_to_library(check(attend, *operands(batch=8))) == [FLASH, FLASH + "_backward"]


def test_the_variable_can_choose_the_library_and_is_checked(monkeypatch):
    monkeypatch.setenv("FULMEN_CPU_ATTENTION", "torch")
    assert left_to_library(check(causal, *operands(batch=8))) == [FLASH, FLASH + "_backward"]
    monkeypatch.setenv("FULMEN_CPU_ATTENTION", "yes")
    with pytest.raises(ValueError, match=r"FULMEN_CPU_ATTENTION must be 'fulmen' or 'torch', not .yes"):
        strict(causal)


@pytest.mark.parametrize("option", NARROWER_VECTORS)
def test_with_narrower_vectors(option):
    assert_tests_pass_with(option, __file__, "every or nans")
