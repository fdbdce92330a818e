"""Products of more than a few rows on Hopper. Without a GPU, each case is still fused and compiled for one."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, strict
from fulmen._precision import formats, operators
from gpu_kernels import BF16, F16, check_against_doubles, cuda_kernels, random, shifted


@pytest.fixture(autouse=True)
def _only_on_hopper(device):
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")


def layer(depth, columns, dtype, device):
    weight = random(columns, depth, dtype=dtype, device=device, scale=depth**-0.5)
    return weight, random(columns, dtype=dtype, device=device)


def packed(name, columns, depth, dtype, device):
    block = formats.FORMATS[name].block or formats.padded_depth(depth)
    sizes = 2.0 ** torch.randint(-3, 1, (columns, depth // 16), device=device).repeat_interleave(16, 1)
    weight = torch.randn(columns, depth, device=device) * sizes * depth**-0.5
    return *formats.pack(weight, name, block), name, block, depth, dtype


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [(17, 256, 256, F16), (128, 1024, 1024, BF16), (100, 2880, 388, F16), (33, 320, 1001, BF16), (65, 256, 9000, BF16)],
    ids=str,
)
def test_linear(rows, depth, columns, dtype, device):
    x = random(rows, depth + 8, dtype=dtype, device=device)[:, :depth]
    weight, bias = layer(depth, columns, dtype, device)
    compiled = strict(lambda *args: F.linear(*args))
    check_against_doubles(compiled, F.linear, x, weight, bias)
    check_against_doubles(compiled, F.linear, shifted(x), shifted(weight), shifted(bias))
    assert cuda_kernels(compiled, device) == ["warpgroup_product"]


def test_siblings_share_a_kernel_and_an_activation_joins_its_product(device):
    def block(x, layers):
        q, k, v = (F.linear(x, *each) for each in layers[:3])
        hidden = F.gelu(F.linear(q, *layers[3]))
        last = F.linear(hidden, *layers[4])
        return k, v, last, last.relu() + x

    x = random(2, 35, 320, dtype=BF16, device=device)
    layers = [layer(*sizes, BF16, device) for sizes in [(320, 512), (320, 264), (320, 257), (512, 640), (640, 320)]]
    compiled = strict(block)
    check_against_doubles(compiled, block, x, layers)
    assert cuda_kernels(compiled, device) == ["warpgroup_products", *["warpgroup_product_epilogue"] * 2]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "bias"),
    [(129, 256, 256, (256,)), (32, 264, 256, (256,)), (32, 4096, 256, (256,)), (32, 256, 256, (32, 256))],
    ids=["many rows", "odd depth", "few columns", "a bias for each row"],
)
def test_other_products_stay_with_cublas(rows, depth, columns, bias, device):
    def product(x, weight, bias):
        return torch.addmm(bias, x, weight.T)

    x, bias = (random(*sizes, dtype=BF16, device=device) for sizes in [(rows, depth), bias])
    compiled = strict(product)
    check_against_doubles(compiled, product, x, layer(depth, columns, BF16, device)[0], bias)
    assert cuda_kernels(compiled, device) == []


# For each format: rows, depth, columns and dtype.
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
    def product(x, weight, bias):
        return F.linear(x, operators.unpack(*weight), bias)

    rows, depth, columns, dtype = PACKED[name]
    x, bias = random(rows, depth, dtype=dtype, device=device), random(columns, dtype=dtype, device=device)
    codes, *rest = packed(name, columns, depth, dtype, device)
    want = F.linear(x.double(), formats.unpack(codes, *rest).double(), bias.double())
    compiled = strict(product)
    for move in (torch.clone, shifted):
        assert_same(compiled(move(x), (move(codes), *rest), bias).double(), want, dtype=dtype)
    assert cuda_kernels(compiled, device) == ["warpgroup_packed_product"]


def test_one_trace_serves_packed_products_of_every_length(device):
    weights = [packed("int4", columns, 256, BF16, device) for columns in (512, 136)]

    def products(x):
        return [F.linear(x, operators.unpack(*weight)) for weight in weights]

    compiled = strict(products, cache="symbolic values")
    for rows in (70, 2, 32, 33, 257, 4500):
        x = random(rows, 256, dtype=BF16, device=device)
        assert_same(compiled(x), products(x))
    assert fulmen.cache_misses(compiled) == 1
    assert cuda_kernels(compiled, device) == ["warpgroup_packed_products"]
