"""Large matmuls with generated epilogues on Hopper. Without a GPU, the small cases are still compiled for one."""

import itertools
import random as python_random

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import IS_HOPPER, assert_same, check, on_hopper, products, strict
from examples.agreement import relative_error
from gpu_kernels import BF16, F16, F32, check_against_doubles, cuda_kernels, random, shifted
from matmuls import templates_used


@pytest.fixture(autouse=True)
def _wherever_possible(request, monkeypatch):
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cuda" and not IS_HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("FULMEN_TEMPLATES", "hopper_matmul")


def layer(m, n, k, dtype, device):
    sizes_and_scales = ((m, k), 1), ((n, k), k**-0.5), ((n,), 1)
    return [random(*sizes, dtype=dtype, device=device, scale=scale) for sizes, scale in sizes_and_scales]


def laid_out(matrix, is_transposed):
    """The same values inside a larger matrix of NaNs, with lines that start at multiples of 16 bytes."""
    lines = matrix.T if is_transposed else matrix
    height, length = lines.shape
    inside = matrix.new_full((height + 2, length // 8 * 8 + 16), torch.nan)[1:-1, :length].copy_(lines)
    return inside.T if is_transposed else inside


def gelu_layer(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


@pytest.mark.parametrize(("transposes_x", "transposes_weight"), list(itertools.product([False, True], repeat=2)))
def test_every_layout_with_ragged_edges(transposes_x, transposes_weight, device):
    def matmul(x, weight, bias):
        return torch.addmm(bias, x, weight.T)

    x, weight, bias = layer(333, 200, 147, F16 if transposes_x else BF16, device)
    compiled = strict(matmul)
    check_against_doubles(compiled, matmul, laid_out(x, transposes_x), laid_out(weight, transposes_weight), bias)
    assert templates_used(compiled, device) == ["hopper_matmul"]


@pytest.mark.parametrize("tiling", ["pingpong-64x128-1x1", "pingpong-192x128-2x1", "shared-128x256-1x2"])
def test_any_tiling_gives_exact_sums(tiling, device, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", f"hopper_matmul:{tiling}")
    operands = [torch.randint(-2, 3, sizes, device=device).half() for sizes in ((450, 136), (520, 136), (520,))]
    compiled = strict(lambda *args: F.linear(*args))
    assert torch.equal(compiled(*operands), F.linear(*(x.double() for x in operands)).half())
    assert templates_used(compiled, device) == ["hopper_matmul"]


EPILOGUES = {
    "gelu": lambda y, z: F.gelu(y),
    "gelu and its input": lambda y, z: (y, F.gelu(y)),
    "gate": lambda y, z: F.silu(z) * y,
    "float32 residual": lambda y, z: y.relu() + z.float(),
    "broadcast rows and columns": lambda y, z: y * z[0] + z[:, :1],
    "mask": lambda y, z: (torch.where(z > 0, y, 0), z > 0),
    "slice at an odd place": lambda y, z: y + z.flatten()[3 : 3 + y.shape[1]],
    "positions": lambda y, z: y + torch.arange(y.shape[1], device=y.device) % 5,
    "branches": lambda y, z: y.float().sin() / (z.float().abs() + 1).sqrt(),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_a_pointwise_kernel_becomes_the_epilogue(name, device):
    def fn(x, weight, bias, z):
        return EPILOGUES[name](F.linear(x, weight, bias), z)

    compiled = strict(fn)
    operands = *layer(300, 328, 136, BF16, device), random(300, 328, dtype=BF16, device=device)
    assert_same(compiled(*operands), fn(*operands), dtype=BF16)
    assert templates_used(compiled, device) == ["hopper_matmul"]


@on_hopper
@pytest.mark.parametrize(("m", "n"), [(4096, 1024), (3001, 328)])
def test_the_gradient_of_a_bias_is_added_up_by_the_epilogue(m, n):
    def fn(x, weight, z):
        y = F.linear(x, weight) * z
        return y, y.sum(0)

    operands = [torch.randint(-1, 2, sizes, device="cuda").half() for sizes in ((m, 64), (n, 64), (m, n))]
    compiled = strict(fn)
    for got, want in zip(compiled(*operands), fn(*(x.double() for x in operands)), strict=True):
        assert torch.equal(got, want.half())
    assert templates_used(compiled, "cuda")[0] == "hopper_matmul"


@on_hopper
@pytest.mark.parametrize("has_bias", [False, True])
def test_one_half_of_a_result_gates_the_other(has_bias):
    def fn(x, weight, bias):
        value, gate = F.linear(x, weight, bias if has_bias else None).chunk(2, -1)
        return value * F.gelu(gate)

    compiled = strict(fn)
    operands = layer(8200, 1040, 136, BF16, "cuda")
    assert_same(compiled(*operands), fn(*operands), dtype=BF16)
    assert set(templates_used(compiled, "cuda")) == {"hopper_matmul"}


@pytest.mark.parametrize(
    "after",
    [lambda y: y.softmax(-1), lambda y: y + y.flip(0), lambda y: y.T.contiguous()],
    ids=["a reduction", "another element", "a transposition"],
)
def test_other_kernels_stay_apart(after, device):
    def fn(x, weight, bias):
        return after(F.linear(x, weight, bias))

    compiled = strict(fn)
    check_against_doubles(compiled, fn, *layer(200, 200, 64, BF16, device))
    assert templates_used(compiled, device) == ["hopper_matmul", None]


@pytest.mark.parametrize(("n", "k", "dtype"), [(204, 64, BF16), (200, 68, BF16), (200, 64, F32)], ids=str)
def test_the_library_keeps_what_tma_cannot_move(n, k, dtype, device):
    compiled = strict(gelu_layer)
    check_against_doubles(compiled, gelu_layer, *layer(200, n, k, dtype, device))
    assert not any(templates_used(compiled, device))


def test_one_trace_serves_every_number_of_rows(device):
    _, weight, bias = layer(1, 520, 128, BF16, device)
    compiled = strict(lambda x: gelu_layer(x, weight, bias), cache="symbolic values")
    for rows in (300, 2, 129, 513, 2049) + ((9001, 70000) if device == "cuda" else ()):
        x = random(rows, 128, dtype=BF16, device=device)
        assert_same(compiled(x), gelu_layer(x, weight, bias))
    assert fulmen.cache_misses(compiled) == 1
    assert templates_used(compiled, device) == ["hopper_matmul"]


@on_hopper
@pytest.mark.parametrize("is_transposed", [False, True])
def test_misaligned_arguments(is_transposed):
    def fn(x, weight, bias, z):
        return F.linear(x, weight.T if is_transposed else weight, bias) * z

    x, weight, bias = layer(9000, 1000, 328, BF16, "cuda")
    operands = [
        x,
        weight.T.contiguous() if is_transposed else weight,
        bias,
        random(9000, 1000, dtype=BF16, device="cuda"),
    ]
    compiled = strict(fn)
    want = compiled(*operands)
    assert_same(want, fn(*operands))
    for moved in range(len(operands)):
        assert torch.equal(compiled(*(shifted(t) if i == moved else t for i, t in enumerate(operands))), want)


@on_hopper
@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_and_layouts_give_exact_sums(seed):
    def fn(x, weight, bias, z):
        return torch.addmm(bias, x, weight.T) * z

    choose = python_random.Random(seed)
    m, n, k = (
        choose.randint(129, 2 ** choose.randint(8, 14)),
        8 * choose.randint(1, 600),
        choose.randint(64, 2 ** choose.randint(7, 12)),
    )
    dtype = choose.choice([BF16, F16])
    # Small integers add up exactly in any order.
    x, weight, bias, z = (
        torch.randint(-2, 3, sizes, device="cuda").to(dtype) for sizes in ((m, k), (n, k), (n,), (m, n))
    )
    want = F.linear(x.double(), weight.double(), bias.double()).to(dtype) * z
    operands = laid_out(x, choose.random() < 0.3), laid_out(weight, choose.random() < 0.3), bias, z
    compiled = strict(fn)
    for _ in range(3):
        assert torch.equal(compiled(*operands), want)
    assert not products(fulmen.last_traces(compiled)[-1])


@on_hopper
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_gelu_and_silu_are_right_to_rounding_at_every_value(dtype):
    def fn(x, weight, bias):
        y = F.linear(x, weight, bias)
        return F.gelu(y), F.silu(y)

    bias = torch.arange(-(2**15), 2**15, device="cuda").to(torch.int16).view(dtype)
    compiled = strict(fn)
    results = compiled(bias.new_zeros(136, 64), bias.new_zeros(len(bias), 64), bias)
    assert templates_used(compiled, "cuda") == ["hopper_matmul"]
    wide, info = bias.double(), torch.finfo(dtype)
    least = max(info.tiny * info.eps, 1e-35)  # Below that, float32's own functions give 0.
    for got, want in zip(results, (wide / 2 * torch.erfc(-wide / 2**0.5), wide * wide.sigmoid()), strict=True):
        torch.testing.assert_close(got[-1].double(), want, rtol=0.55 * info.eps, atol=least, equal_nan=True)


@on_hopper
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_training_a_gated_and_a_gelu_layer(cuda_graphs):
    def fn(x, up, bias, gate, down):
        hidden = gelu_layer(x, up, bias) @ down.T
        return F.silu(F.linear(hidden, gate)) * F.linear(hidden, up)

    def outcome(function, operands):
        result = function(*operands)
        return result, *torch.autograd.grad(result.float().square().sum(), operands)

    x, up, bias = layer(3000, 1024, 512, BF16, "cuda")
    operands = [t.requires_grad_() for t in (x, up, bias, up.flip(0), layer(1, 512, 1024, BF16, "cuda")[1])]
    exact, eager = outcome(fn, [t.detach().float().requires_grad_() for t in operands]), outcome(fn, operands)
    compiled = strict(fn, cuda_graphs=cuda_graphs)
    for _ in range(5):
        for mine, eagers, right in zip(outcome(compiled, operands), eager, exact, strict=True):
            assert relative_error(mine, right) <= 1.2 * relative_error(eagers, right)
    assert sum(name.endswith("epilogue") for name in cuda_kernels(compiled, "cuda")) == 2


@on_hopper
def test_an_input_is_still_updated_in_place():
    def fn(total, x, weight, bias):
        total.mul_(0.5).add_(F.linear(x, weight, bias))

    check(fn, random(300, 328, dtype=BF16, device="cuda"), *layer(300, 328, 136, BF16, "cuda"))


@on_hopper
@pytest.mark.parametrize(
    ("setting", "m", "is_taken"), [("", 8192, True), ("fulmen", 130, True), ("torch", 8192, False)]
)
def test_the_variable_overrides_the_choice(setting, m, is_taken, monkeypatch):
    monkeypatch.delenv("FULMEN_TEMPLATES")
    monkeypatch.setenv("FULMEN_GPU_MATMUL", setting)
    compiled = check(gelu_layer, *layer(m, 3072, 768, BF16, "cuda"), kernels=1)
    assert products(fulmen.last_traces(compiled)[-1]) == ([] if is_taken else ["linear"])
