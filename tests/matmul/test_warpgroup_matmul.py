"""Matmuls of more than a few rows on Hopper. Without a GPU, each case is still fused and compiled for one."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, strict
from fulmen._precision import formats, operators
from gpu_kernels import BF16, F16, check_against_doubles, random, shifted
from matmuls import templates_used


@pytest.fixture(autouse=True)
def _wherever_possible(device, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("FULMEN_TEMPLATES", "warpgroup_matmul,-short_hopper_matmul")


def layer(k, n, dtype, device):
    weight = random(n, k, dtype=dtype, device=device, scale=k**-0.5)
    return weight, random(n, dtype=dtype, device=device)


def packed(name, n, k, dtype, device):
    block = formats.FORMATS[name].block or formats.padded_depth(k)
    sizes = 2.0 ** torch.randint(-3, 1, (n, k // 16), device=device).repeat_interleave(16, 1)
    weight = torch.randn(n, k, device=device) * sizes * k**-0.5
    return *formats.pack(weight, name, block), name, block, k, dtype


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype"),
    [(17, 256, 256, F16), (128, 1024, 1024, BF16), (100, 2880, 388, F16), (33, 320, 1001, BF16), (65, 256, 9000, BF16)],
    ids=str,
)
def test_linear(m, k, n, dtype, device):
    x = random(m, k + 8, dtype=dtype, device=device)[:, :k]
    weight, bias = layer(k, n, dtype, device)
    compiled = strict(lambda *args: F.linear(*args))
    check_against_doubles(compiled, F.linear, x, weight, bias)
    check_against_doubles(compiled, F.linear, shifted(x), shifted(weight), shifted(bias))
    assert templates_used(compiled, device) == ["warpgroup_matmul"]


@pytest.mark.parametrize("tiling", ["32x128-splitk1", "64x128-splitk3", "128x128-splitk6"])
def test_any_tiling_gives_exact_sums(tiling, device, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", f"warpgroup_matmul:{tiling}")
    operands = [torch.randint(-2, 3, sizes, device=device).half() for sizes in ((100, 448), (200, 448), (200,))]
    compiled = strict(lambda *args: F.linear(*args))
    assert torch.equal(compiled(*operands), F.linear(*(x.double() for x in operands)).half())
    assert templates_used(compiled, device) == ["warpgroup_matmul"]


def test_siblings_share_a_kernel_and_an_activation_joins_its_matmul(device):
    def block(x, layers):
        q, k, v = (F.linear(x, *each) for each in layers[:3])
        hidden = F.gelu(F.linear(q, *layers[3]))
        last = F.linear(hidden, *layers[4])
        return k, v, last, last.relu() + x

    x = random(2, 35, 320, dtype=BF16, device=device)
    layers = [layer(*sizes, BF16, device) for sizes in [(320, 512), (320, 264), (320, 257), (512, 640), (640, 320)]]
    compiled = strict(block)
    check_against_doubles(compiled, block, x, layers)
    assert templates_used(compiled, device) == ["warpgroup_matmul"] * 3


@pytest.mark.parametrize(
    ("m", "k", "n", "bias"),
    [(32, 264, 256, (256,)), (32, 256, 256, (32, 256))],
    ids=["a K that is not whole tiles", "a bias for each row"],
)
def test_the_library_keeps_what_it_cannot_do(m, k, n, bias, device):
    def matmul(x, weight, bias):
        return torch.addmm(bias, x, weight.T)

    x, bias = (random(*sizes, dtype=BF16, device=device) for sizes in [(m, k), bias])
    compiled = strict(matmul)
    check_against_doubles(compiled, matmul, x, layer(k, n, BF16, device)[0], bias)
    assert templates_used(compiled, device) == []


# For each format: M, K, N and dtype.
PACKED = {
    "int8": (300, 1088, 130, BF16),
    "int4": (1000, 576, 2304, BF16),
    "nf4": (17, 4096, 77, F16),
    "fp8": (129, 64, 1, F16),
    "mxfp8": (64, 128, 256, BF16),
    "mxfp6": (200, 448, 300, BF16),
    "mxfp6-e3m2": (40, 192, 8, F16),
    "mxfp4": (513, 320, 6000, BF16),
    "nvfp4": (100, 2304, 129, BF16),
}


@pytest.mark.parametrize("name", formats.FORMATS)
def test_a_packed_weight_is_decoded_as_it_goes(name, device):
    def matmul(x, weight, bias):
        return F.linear(x, operators.unpack(*weight), bias)

    m, k, n, dtype = PACKED[name]
    x, bias = random(m, k, dtype=dtype, device=device), random(n, dtype=dtype, device=device)
    codes, *rest = packed(name, n, k, dtype, device)
    want = F.linear(x.double(), formats.unpack(codes, *rest).double(), bias.double())
    compiled = strict(matmul)
    for move in (torch.clone, shifted):
        assert_same(compiled(move(x), (move(codes), *rest), bias).double(), want, dtype=dtype)
    assert templates_used(compiled, device) == ["warpgroup_matmul"]


def test_one_trace_serves_packed_matmuls_of_every_length(device):
    weights = [packed("int4", n, 256, BF16, device) for n in (512, 136)]

    def matmuls(x):
        return [F.linear(x, operators.unpack(*weight)) for weight in weights]

    compiled = strict(matmuls, cache="symbolic values")
    for m in (70, 2, 32, 33, 257, 4500):
        x = random(m, 256, dtype=BF16, device=device)
        assert_same(compiled(x), matmuls(x))
    assert fulmen.cache_misses(compiled) == 1
    assert templates_used(compiled, device) == ["warpgroup_matmul"]
