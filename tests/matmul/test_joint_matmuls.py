"""Several matmuls in one launch of the Hopper kernel. Without a GPU, the cases are still compiled for one."""

import functools
import random as python_random

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import IS_HOPPER, assert_same, on_hopper, products, strict
from examples.agreement import relative_error
from gpu_kernels import BF16, F16, cuda_kernels, random, shifted


@pytest.fixture(autouse=True)
def _wherever_possible(request, monkeypatch):
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cuda" and not IS_HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("FULMEN_TEMPLATES", "hopper_matmul")


def integers(*sizes, device, dtype=BF16):
    """Their products add up exactly in any order."""
    return torch.randint(-1, 2, sizes, device=device).to(dtype)


def run(fn, device, *args, exact=True):
    """The names of its kernels."""
    compiled = strict(fn)
    got, want = compiled(*args), fn(*args)
    torch.testing.assert_close(got, want, rtol=0, atol=0) if exact else assert_same(got, want, dtype=args[0].dtype)
    return cuda_kernels(compiled, device)


def rotate(x, cos, sin):
    heads = x.unflatten(-1, (-1, cos.shape[-1]))
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


@pytest.mark.parametrize("shares_weight", [False, True])
def test_siblings_share_a_launch_and_keep_their_epilogues(shares_weight, device):
    def fn(x, first, second, third, bias, z):
        if shares_weight:
            return (first @ x.T).float(), second @ x.T, (third @ x.T).relu()
        return F.linear(x, first, bias) * z, F.linear(x, second), F.linear(x, third).relu()

    sizes = (328, 136), (200, 136), (72, 136), (520, 136), (200,), (328, 200)
    assert run(fn, device, *(integers(*each, device=device) for each in sizes)) == ["hopper_matmuls_epilogue"]


def test_a_matmul_that_needs_its_sibling_waits_for_it(device):
    def fn(x, weight):
        return x @ (x @ weight).clamp(-1, 1)

    kernels = run(fn, device, integers(136, 136, device=device), integers(136, 136, device=device))
    assert kernels == ["hopper_matmul_epilogue", "hopper_matmul"]


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("keeps_results", [False, True])
@pytest.mark.parametrize("is_one_weight", [False, True])
def test_a_gate_is_computed_from_both_weights_at_once(is_one_weight, keeps_results, is_transposed, device):
    def fn(x, weight, bias):
        weight = weight.T if is_transposed else weight
        if is_one_weight:
            results = (F.linear(x, weight, bias),)
            gate, value = results[0].chunk(2, -1)
        else:
            results = gate, value = [F.linear(x, *pair) for pair in zip(weight.chunk(2), bias.chunk(2), strict=True)]
        return gate.relu() * value, *(results if keeps_results else ())

    weight = integers(*((136, 400) if is_transposed else (400, 136)), device=device)
    kernels = run(fn, device, integers(300, 136, device=device), weight, integers(400, device=device))
    assert kernels == ["hopper_matmuls_epilogue"]


def test_the_gradients_of_both_halves_of_a_gate_come_from_one_epilogue(device):
    def fn(x, weight, z):
        gradient = x @ weight
        gate, value = z.chunk(2, -1)
        return torch.cat([gradient * value, gradient * gate], -1)

    operands = (integers(*each, device=device) for each in ((300, 136), (136, 200), (300, 400)))
    assert run(fn, device, *operands) == ["hopper_matmul_epilogue"]


@pytest.mark.parametrize("head", [16, 32, 64, 128])
def test_rotary_embeddings_are_epilogues(head, device):
    def fn(x, query, key, value, cos, sin):
        return rotate(F.linear(x, query), cos, sin), rotate(F.linear(x, key), cos, sin), F.linear(x, value)

    sizes = (3, 100, 72), (5 * head, 72), (2 * head, 72), (2 * head, 72), (100, 1, head), (100, 1, head)
    assert run(fn, device, *(integers(*each, device=device) for each in sizes)) == ["hopper_matmuls_epilogue"]


def test_rotary_embeddings_follow_a_joint_projection(device):
    def fn(x, weight, cos, sin):
        query, key, value = F.linear(x, weight).unflatten(-1, (3, -1)).unbind(-2)
        return rotate(query, cos, sin), rotate(key, cos, sin), value + 1

    sizes = (16, 256, 64), (3 * 384, 64), (256, 1, 64), (256, 1, 64)
    assert run(fn, device, *(integers(*each, device=device) for each in sizes)) == ["hopper_matmuls_epilogue"]


@pytest.mark.parametrize("is_wide", [False, True])
def test_matmuls_that_are_added_up_share_their_sums(is_wide, device):
    def fn(z, *operands):
        terms = [left @ right for left, right in zip(operands[::2], operands[1::2], strict=True)]
        return sum((term.float() for term in terms), z.float()) if is_wide else sum(terms, z)

    sizes = (1030, 520), (1030, 200), (200, 520), (1030, 24), (24, 520), (1030, 136), (136, 520)
    kernels = run(fn, device, *(integers(*each, device=device) for each in sizes))
    assert kernels == (["hopper_matmuls", "pointwise"] if is_wide else ["hopper_matmuls_epilogue"])


def test_the_parts_of_a_cat_along_k_are_not_copied(device):
    def fn(first, second, weight, bias):
        return F.linear(torch.cat([first, second], -1), weight, bias)

    sizes = (2, 1030, 64), (2, 1030, 320), (520, 384), (520,)
    assert run(fn, device, *(integers(*each, device=device) for each in sizes)) == ["hopper_matmuls_epilogue"]


@pytest.mark.parametrize("tiling", ["pingpong-64x64-splitk2", "pingpong-64x64-splitk3", "pingpong-64x128-splitk4"])
@pytest.mark.parametrize("kind", ["plain", "gate", "rotary"])
def test_blocks_that_share_k_give_exact_sums(kind, tiling, device, monkeypatch):
    def fn(x, weight, bias, cos):
        y = F.linear(x, weight, bias)
        return y if kind == "plain" else torch.mul(*y.chunk(2, -1)) if kind == "gate" else rotate(y, cos, cos)

    monkeypatch.setenv("FULMEN_TEMPLATES", f"hopper_matmul:{tiling}")
    operands = (integers(*each, device=device) for each in ((150, 648), (448, 648), (448,), (150, 1, 64)))
    (kernel,) = run(fn, device, *operands)
    assert kernel.startswith("hopper")


@pytest.mark.parametrize("shares_right", [False, True])
def test_a_batch_takes_an_epilogue(shares_right, device):
    def fn(left, right, z):
        return torch.bmm(left, (right[:1].expand_as(right) if shares_right else right).mT) * z

    operands = (integers(*each, device=device, dtype=F16) for each in ((5, 150, 72), (5, 200, 72), (5, 150, 200)))
    assert run(fn, device, *operands) == ["hopper_matmul_epilogue"]


def group_ends(counts, device):
    return torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)


def grouped_by_rows(x, weights, counts):
    return torch.cat([rows @ weight for rows, weight in zip(x.split(counts), weights, strict=False)])


COUNTS = [0, 1, 63, 64, 65, 0, 0, 129, 300, 7, 0]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_groups_of_rows_meet_their_own_weights(is_transposed, device):
    def fn(x, weights, ends):
        gate, value = torch._grouped_mm(x, weights.mT if is_transposed else weights, ends).chunk(2, -1)
        return torch.where((torch.arange(len(x), device=x.device) < ends[-1])[:, None], gate * value, 0)

    weights = integers(len(COUNTS), *((400, 136) if is_transposed else (136, 400)), device=device)
    x = integers(sum(COUNTS) + 150, 136, device=device)
    assert run(fn, device, x, weights, group_ends(COUNTS, device)) == ["grouped_hopper_matmuls_epilogue"]


def test_groups_along_k_see_nothing_of_their_neighbours(device):
    left, right = integers(sum(COUNTS), 136, device=device), integers(sum(COUNTS), 200, device=device)
    left[0] = right[0] = torch.nan
    compiled = strict(lambda left, right, ends: torch._grouped_mm(left.T, right, ends))
    want = torch.stack([a.T @ b for a, b in zip(left.split(COUNTS), right.split(COUNTS), strict=True)])
    for x in (left, shifted(left))[: 2 if device == "cuda" else 1]:
        got = compiled(x, right, group_ends(COUNTS, device))
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert cuda_kernels(compiled, device) == ["grouped_hopper_matmul"]


@on_hopper
@pytest.mark.parametrize("seed", range(6))
def test_random_groups_give_exact_sums_in_both_passes(seed):
    choose = python_random.Random(seed)
    groups, k, n = choose.choice([1, 8, 33, 200]), 8 * choose.randint(8, 40), 8 * choose.randint(8, 70)
    compiled = strict(lambda x, weights, ends: torch._grouped_mm(x, weights.mT, ends), cache="symbolic values")
    weights = integers(groups, n, k, device="cuda").requires_grad_()
    for most in (5, 100, 700):
        counts = [choose.choice([0, choose.randint(0, most)]) for _ in range(groups - 1)] + [most]
        x = integers(sum(counts), k, device="cuda").requires_grad_()
        got, want = compiled(x, weights, group_ends(counts, "cuda")), grouped_by_rows(x, weights.mT, counts)
        gradient = integers(*want.shape, device="cuda")
        outcomes = [(y, *torch.autograd.grad(y, (x, weights), gradient)) for y in (got, want)]
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)
    assert not products(fulmen.last_traces(compiled)[-1])


def adapted(x, weight, down, up, rate=0.0):
    """As peft computes it, with float32 adapters."""
    update = F.linear(F.linear(F.dropout(x.to(down.dtype), rate), down), up) * 0.7
    return (F.linear(x, weight) + update).to(x.dtype)


def test_infinities_stay_infinite_in_pieces(device):
    def fn(x, thin, weight, short, up):
        return x.float() @ thin, (F.linear(x.nan_to_num(0, 0, 0), weight) + F.linear(short, up)).to(BF16)

    x, weight = integers(1024, 512, device=device), integers(520, 512, device=device)
    thin, short, up = (torch.randn(each, device=device) for each in ((512, 12), (1024, 12), (520, 12)))
    x[3, 5] = thin[7, 2] = short[9, 1] = up[4, 6] = torch.inf
    compiled = strict(fn)
    operands = x, thin, weight, short, up
    torch.testing.assert_close(compiled(*operands), fn(*operands), rtol=0.02, atol=0.3, equal_nan=True)
    assert {"hopper_matmul_in_parts", "hopper_matmuls"} <= {
        name.removesuffix("_epilogue") for name in cuda_kernels(compiled, device)
    }


def test_an_adapter_rides_along_with_its_base(device):
    x, weight = random(1024, 512, dtype=BF16, device=device), random(520, 512, dtype=BF16, device=device, scale=0.04)
    down, up = torch.randn(12, 512, device=device) / 20, torch.randn(520, 12, device=device) / 3
    kernels = run(adapted, device, x, weight, down, up, exact=False)
    assert [name for name in kernels if "matmul" in name] == ["hopper_matmul_in_parts", "hopper_matmuls_epilogue"]


@on_hopper
@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
@pytest.mark.parametrize(("dtype", "rate"), [(torch.float32, 0.0), (torch.float32, 0.1), (BF16, 0.0)], ids=str)
def test_training_an_adapter(dtype, rate, cache):
    def outcome(function):
        torch.manual_seed(1)
        y = function(x)
        return y, *torch.autograd.grad(y, (x, down, up), gradient)

    x, gradient = random(2, 2052, 1024, dtype=BF16, device="cuda"), random(2, 2052, 1032, dtype=BF16, device="cuda")
    weight = random(1032, 1024, dtype=BF16, device="cuda", scale=0.03)
    down, up = (torch.randn(sizes, device="cuda", dtype=dtype) / 8 for sizes in ((16, 1024), (1032, 16)))
    for tensor in (x, down, up):
        tensor.requires_grad_()
    layer = functools.partial(adapted, weight=weight, down=down, up=up, rate=rate)
    compiled = strict(lambda x: layer(x), cache=cache)
    first = outcome(compiled)
    for got, want in zip(first, outcome(layer), strict=True):
        assert relative_error(got, want) < (3e-6 if got.dtype == torch.float32 else 6e-3)
    torch.testing.assert_close(outcome(compiled), first, rtol=0, atol=0)
    if dtype == torch.float32:
        assert not products(fulmen.last_backward_traces(compiled)[-1])


@on_hopper
def test_a_thin_matmul_of_a_widened_operand_keeps_the_digits_of_float32():
    def fn(x, thin):
        return x.float() @ thin, thin.T @ x.T.float(), x.float() @ thin.bfloat16().float()

    x, thin = random(3000, 4104, dtype=BF16, device="cuda"), torch.randn(4104, 20, device="cuda")
    compiled = strict(fn)
    exact = x.double() @ thin.double()
    for got, want in zip(compiled(x, thin), (exact, exact.T, x.double() @ thin.bfloat16().double()), strict=True):
        assert ((got - want).norm() / want.norm()).item() < 2e-6
    assert not products(fulmen.last_traces(compiled)[-1])
