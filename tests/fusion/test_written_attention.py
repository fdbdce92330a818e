"""Attention that a program writes out as a softmax between two matmuls."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulmen
from attentions import assert_fused, attention_ops, operands, stages_for, stages_run, trace_after
from checks import NO_GPU, check, strict
from examples.agreement import relative_error
from gpu_kernels import BF16, F16, widened


def later_keys(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None] < torch.arange(k.shape[-2], device=q.device)


def lowered(hidden, like):
    return torch.where(~hidden, like.new_zeros(()), torch.finfo(BF16 if like.dtype == BF16 else F16).min)


def repeated(x, like):
    return x[:, :, None].expand(-1, -1, like.shape[1] // x.shape[1], -1, -1).flatten(1, 2)


def plain(q, k, v, extra):
    return (q @ repeated(k, q).mT / q.shape[-1] ** 0.5).softmax(-1) @ repeated(v, q)


def filled(q, k, v, extra):
    scores = (q * q.shape[-1] ** -0.5) @ repeated(k, q).mT
    return scores.masked_fill(later_keys(q, k), -torch.inf).softmax(-1) @ repeated(v, q)


def capped(q, k, v, extra):
    """As Gemma 2 has it."""
    scores = (q @ repeated(k, q).mT * 0.125 / 5).tanh() * 5 + lowered(later_keys(q, k), q)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype) @ repeated(v, q)


def with_sinks(q, k, v, extra):
    """As gpt-oss has it."""
    scores = q @ repeated(k, q).mT * 0.125 + lowered(later_keys(q, k), q)
    scores = torch.cat([scores, extra[:, 0, 0].reshape(1, -1, 1, 1).expand(*q.shape[:3], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeated(v, q)


def learnt_bias(q, k, v, extra):
    """As T5 has it."""
    bias = torch.where(~later_keys(q, k), extra, torch.finfo(F16).min)
    return (q @ repeated(k, q).mT * 0.125 + bias).softmax(-1) @ repeated(v, q)


def in_windows(q, k, v, extra):
    """As Swin has it: pairs of windows have a mask each."""
    scores = (q * 0.125) @ repeated(k, q).mT + extra[None]
    scores = scores.view(-1, 2, *scores.shape[1:]) + (extra[:2, None].detach() > 1) * q.new_full((), -100)
    return scores.flatten(0, 1).softmax(-1) @ repeated(v, q)


def flat_heads(q, k, v, extra):
    """As BLOOM has it."""
    q, k, v = (repeated(x, q).flatten(0, 1) for x in (q, k, v))
    slopes = extra[:, :1].detach().repeat(len(q) // len(extra), 1, 1)
    return torch.bmm(torch.baddbmm(slopes, q, k.mT, alpha=0.125).softmax(-1), v)


def wide_scores(q, k, v, extra):
    """As GPT-J has it."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = torch.where(later_keys(q, k), -1e30, q.to(wide) @ repeated(k, q).to(wide).mT) / 8
    return scores.softmax(-1).to(v.dtype) @ repeated(v, q)


def math_kernel(q, k, v, extra):
    """PyTorch has no fused kernel for a bias whose keys are not neighbours."""
    return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), extra.mT.contiguous().mT[None])


def fused_kernel(q, k, v, extra):
    return F.scaled_dot_product_attention(q, repeated(k, q), repeated(v, q), extra[None])


FORMS = [plain, filled, capped, with_sinks, learnt_bias, in_windows, flat_heads, wide_scores]


def arguments(batch, heads, groups, queries, keys, features, dtype=BF16, device="cuda", **sizes):
    extra = torch.randn(heads, queries, keys, device=device).to(dtype).requires_grad_()
    return [*operands(batch, heads, groups, queries, keys, features, dtype, device, **sizes), extra]


def outcome(fn, args):
    torch.manual_seed(0)
    result = fn(*args)
    cotangent = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 3
    wanted = [x for x in args if x.requires_grad]
    return [result, *torch.autograd.grad(result, wanted, cotangent.to(result.dtype), allow_unused=True)]


def as_function(trace):
    names = ["q", "k", "v", "extra"]
    return lambda *args: trace.python_callable()(*(args[names.index(x.name)] for x in trace.args))[0]


def assert_as_exact_as_eager(got, eager, exact):
    for mine, eagers, right in zip(got, eager, exact, strict=True):
        assert (mine is None) == (right is None)
        if right is not None:
            assert relative_error(mine, right) <= 1.5 * relative_error(eagers, right) + 1e-4


def check_both_passes(fn, args):
    compiled = strict(fn)
    exact = [x.detach().requires_grad_(x.requires_grad) for x in widened(args)]
    rounded = fused_kernel if fn is math_kernel else fn  # Unlike any fused one, the math kernel rounds only once.
    assert_as_exact_as_eager(outcome(compiled, args), outcome(rounded, args), outcome(fn, exact))
    assert_fused(compiled)


@pytest.mark.parametrize("fn", FORMS)
def test_each_form_becomes_an_op_that_gives_the_same(fn):
    args = arguments(4, 4, 2, 20, 24, 16, F16, "cpu")
    trace = trace_after(check(fn, *args), "softmax between matmuls")
    assert len(attention_ops(trace)) == 1
    got = outcome(as_function(trace), args)
    exact = outcome(fn, [x.detach().requires_grad_() for x in widened(args)])
    got[0] = got[0].view_as(exact[0])
    assert_as_exact_as_eager(got, outcome(fn, args), exact)


@pytest.mark.parametrize("fn", [capped, with_sinks, learnt_bias, in_windows, math_kernel])
def test_both_passes_compile(fn, path):
    compiled = strict(fn)
    compiled(*arguments(4, 4, 2, 140, 130, 32, BF16, "cpu"))
    trace = trace_after(compiled, "softmax between matmuls")
    stages = stages_for(trace, "sm_90" if path == "wgmma" else "sm_80", with_gradients=True)
    assert sum(name.endswith("ward") for name in stages) == 2


def weights_too(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def scores_used_twice(q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v + scores[..., :1]


def along_queries(q, k, v):
    return (q @ k.mT).softmax(-2) @ v


def transposed_scores(q, k, v):
    return (q @ k.mT).mT.softmax(-1) @ v


def doubled_weights(q, k, v):
    return ((q @ k.mT).softmax(-1) * 2) @ v


def less_the_maximum_of_columns(q, k, v):
    scores = q @ k.mT
    return (scores - scores.amax(-2)[..., None]).softmax(-1) @ v


def detached_weights(q, k, v):
    return (q @ k.mT).softmax(-1).detach() @ v


@pytest.mark.parametrize(
    "fn",
    [
        weights_too,
        scores_used_twice,
        along_queries,
        transposed_scores,
        doubled_weights,
        less_the_maximum_of_columns,
        detached_weights,
    ],
)
def test_what_only_looks_like_attention_stays(fn):
    compiled = strict(fn)
    compiled(*operands(2, 2, 2, 16, 16, 16, BF16, "cpu"))
    assert not any(attention_ops(trace) for trace in fulmen.last_traces(compiled))


def test_a_mask_of_dropout_is_drawn_outside_the_op(path):
    def fn(q, k, v):
        return (q @ k.mT / 4).softmax(-1) * (torch.rand(2, 2, 16, 16) > 0.25) / 0.75 @ v

    args = operands(2, 2, 2, 16, 16, 16, F16, "cpu")
    compiled = strict(fn)
    compiled(*args)
    trace = trace_after(compiled, "softmax between matmuls")
    assert "pack_kept" in stages_for(trace, with_gradients=True)
    got = outcome(as_function(trace), args)
    for mine, eagers in zip(got, outcome(fn, args), strict=True):
        assert relative_error(mine.view_as(eagers), eagers) < 5e-3


@NO_GPU
@pytest.mark.parametrize("seed", range(27))
def test_random_sizes_of_each_form(seed, path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups = rng.randint(1, 3)
    queries, keys = (rng.choice([2, 49, 64, 65, 128, rng.randint(2, 600), rng.randint(130, 600)]) for _ in range(2))
    features = rng.choice([8, 32, 40, 64, 64, 96, 128, 136, 256])
    sizes = rng.choice([2, 8]), groups * rng.choice([2, 3]), groups, queries, keys, features, rng.choice([BF16, F16])
    fn = [*FORMS, math_kernel][seed % 9]
    check_both_passes(fn, arguments(*sizes, value_features=rng.choice([features, features, 64])))


@NO_GPU
@pytest.mark.parametrize("features", [64, 256])
@pytest.mark.parametrize("is_called", [False, True])
def test_dropout_keeps_the_weights_that_eager_keeps(is_called, features, path):
    def fn(q, k, v, bias):
        if is_called:
            return F.scaled_dot_product_attention(q, k, v, bias.mT[None], dropout_p=0.2)
        return F.dropout((q @ k.mT * features**-0.5 + bias).softmax(-1), 0.2) @ v

    args = arguments(4, 6, 6, 440, 440, features, F16)
    compiled = strict(fn)
    for mine, eagers in zip(outcome(compiled, args), outcome(fn, args), strict=True):
        assert relative_error(mine, eagers) < 5e-3
    assert_fused(compiled)


@NO_GPU
@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(BF16).min, -torch.inf])
@pytest.mark.parametrize("way", ["added", "replaced", "stored", "stored for each head"])
def test_queries_that_see_no_key_give_what_eager_gives(way, fill, path):
    def fn(q, k, v, mask):
        scores = q @ k.mT / 8
        if way == "replaced":
            return scores.masked_fill(~mask, fill).softmax(-1) @ v
        return (scores + (torch.where(mask, q.new_zeros(()), fill) if way == "added" else mask)).softmax(-1) @ v

    mask = torch.ones(2, 1, 384, 384, dtype=torch.bool, device="cuda").tril()
    mask[1, ..., :150] = False
    if way.startswith("stored"):
        mask = torch.where(mask, 0, fill).to(BF16).repeat(1, 2 if way.endswith("head") else 1, 1, 1)
    args = [*operands(2, 2, 2, 384, 384, 64), mask]
    compiled = strict(fn)
    got, want = outcome(compiled, args), outcome(fn, args)
    assert torch.equal(got[0].isnan(), want[0].isnan())
    for mine, eagers in zip(got, want, strict=True):
        assert torch.equal(mine.isnan().flatten(1).any(1), eagers.isnan().flatten(1).any(1))
        assert relative_error(mine[~eagers.isnan()], eagers[~eagers.isnan()]) < 2e-2
    assert_fused(compiled)


@NO_GPU
@pytest.mark.parametrize("fn", [filled, capped])
def test_hidden_nans_go_where_they_do_in_eager(fn, path):
    q, k, v, extra = (x.detach() for x in arguments(2, 2, 2, 200, 500, 64))
    k[0, 1, -1, 5] = v[1, 0, -2, 7] = torch.nan
    assert torch.equal(strict(fn)(q, k, v, extra).isnan(), fn(q, k, v, extra).isnan())


@NO_GPU
def test_one_compilation_serves_many_lengths(path):
    compiled = strict(capped)
    for length in (300, 301, 40, 700):
        args = arguments(2, 4, 2, length, length, 64)
        exact = [x.detach().requires_grad_() for x in widened(args)]
        assert_as_exact_as_eager(outcome(compiled, args), outcome(capped, args), outcome(capped, exact))
        assert_fused(compiled)
    assert fulmen.cache_misses(compiled) <= 3


@NO_GPU
def test_the_math_kernel_runs_where_the_program_asks_for_it(path):
    with sdpa_kernel(SDPBackend.MATH):
        compiled = check(math_kernel, *arguments(2, 2, 2, 200, 200, 64))
    assert stages_run(fulmen.last_traces(compiled)) == []
