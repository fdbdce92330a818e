"""The CUDA kernels of low precision, run by an emulator so that a machine without a GPU checks them too."""

import pytest
import torch
import torch.nn.functional as F
from low_precision import BF16, F16, F32, PRODUCTS

import fulmen
from checks import assert_same, before_fusion
from emulated_cuda import run_on_cpu
from fulmen._precision import formats, minifloats, operators

pytestmark = pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")


class Inputs(fulmen.Transform):
    def before_run(self, run, inputs):
        self.tensors = list(inputs)


def emulate(fn, folder):
    inputs = Inputs()
    compiled = fulmen.jit(fn, fullgraph=True, transforms=[inputs])
    return compiled(), run_on_cpu(before_fusion(fulmen.last_traces(compiled)), inputs.tensors, folder)


def packed_weight(name, columns, depth, dtype):
    block = formats.FORMATS[name].block or formats.padded_depth(depth)
    sizes = 2.0 ** torch.randint(-3, 1, (columns, depth // 16 + 1)).repeat_interleave(16, 1)[:, :depth]
    return *formats.pack(torch.randn(columns, depth) * sizes * depth**-0.5, name, block), name, block, depth, dtype


def test_products(tmp_path):
    """The last has a plain weight. Its kernel has run on a GPU, and so vouches for the emulator."""
    cases = []
    for name, (rows, depth, columns, dtype) in PRODUCTS.items():
        x, bias = torch.randn(rows, depth, dtype=dtype), torch.randn(columns, dtype=dtype)
        cases.append((x, packed_weight(name, columns, depth, dtype), bias))
    plain = torch.randn(11, 72, dtype=BF16), torch.randn(9, 72, dtype=BF16) / 8
    want, launches = emulate(
        lambda: [*(F.linear(x, operators.unpack(*weight), bias) for x, weight, bias in cases), F.linear(*plain)],
        tmp_path,
    )
    assert [name for name, _ in launches] == ["small_packed_matmul"] * len(cases) + ["small_matmul"]
    assert_same([got for _, (got,) in launches], want)


def test_norms_and_gates_join_small_packed_matmuls(tmp_path):
    x, y, scale = (torch.randn(1, 160, dtype=BF16) for _ in range(3))
    gate, up = (packed_weight("int4", 24, 160, BF16) for _ in range(2))
    heads = [packed_weight("nvfp4", columns, 160, BF16) for columns in (16, 5, 9)]

    def step():
        h, g = F.rms_norm(x, [160], scale[0], 1e-5), F.layer_norm(y, [160])
        gated = F.silu(F.linear(h, operators.unpack(*gate))) * F.linear(h, operators.unpack(*up))
        return [gated], [F.linear(g, operators.unpack(*weight)) for weight in heads]

    want, launches = emulate(step, tmp_path)
    assert [name for name, _ in launches] == ["prologue_small_packed_matmuls_epilogue", "prologue_small_packed_matmuls"]
    assert_same([results for _, results in launches], want)


def test_unpacking_is_exact(tmp_path):
    weights = [
        packed_weight(name, 35, (264, 283)[i % 2], (BF16, BF16, F16, F32)[i % 4])
        for i, name in enumerate(formats.FORMATS)
    ]
    want, launches = emulate(lambda: [operators.unpack(*weight) for weight in weights], tmp_path)
    assert [name for name, _ in launches] == ["unpack"] * len(weights)
    assert all(torch.equal(got, each) for (_, (got,)), each in zip(launches, want, strict=True))


def test_a_cast_and_its_transpose_are_one_kernel(tmp_path):
    g, x, w = (torch.randn(*sizes, dtype=BF16) for sizes in [(128, 192), (128, 64), (192, 64)])
    amax = torch.tensor(3.5)

    def backward():
        settings = ("tensorwise", True, True, amax, amax, None, False)
        return operators.scaled_product(g, w, 1, 0, *settings), operators.scaled_product(g, x * 2, 0, 0, *settings)

    def codes(matrix, kind):
        return minifloats.encode(matrix.float() * (1 / (amax / kind.largest)), kind)

    launches = emulate(backward, tmp_path)[1]
    got = [results for name, results in launches if name == "transpose"]
    gradient = codes(g, minifloats.E5M2)
    want = [[gradient, gradient.T], [codes(w, minifloats.E4M3).T], [codes(x * 2, minifloats.E4M3).T]]
    assert_same(sorted(got, key=lambda each: each[0].shape, reverse=True), want, strides=False)
    assert all(each.ndim == 0 for name, results in launches if name != "transpose" for each in results)
