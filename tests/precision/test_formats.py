"""The bits of each format, from PyTorch's ops and from generated kernels, against ml_dtypes and NumPy."""

import ml_dtypes
import numpy
import pytest
import torch
from low_precision import BF16, F32, error

from checks import kernel_count, strict
from fulmen._precision import formats, minifloats, operators

ELEMENTS = {
    "fp8": (minifloats.E4M3, ml_dtypes.float8_e4m3fn),
    "gradient": (minifloats.E5M2, ml_dtypes.float8_e5m2),
    "mxfp6": (minifloats.Minifloat(2, 3), ml_dtypes.float6_e2m3fn),
    "mxfp6-e3m2": (minifloats.Minifloat(3, 2), ml_dtypes.float6_e3m2fn),
    "mxfp4": (minifloats.Minifloat(2, 1), ml_dtypes.float4_e2m1fn),
}
THEIRS = {name: dtype for name, (_, dtype) in ELEMENTS.items()}
THEIRS |= {"mxfp8": ml_dtypes.float8_e4m3fn, "nvfp4": ml_dtypes.float4_e2m1fn}


def values_of(dtype):
    return numpy.arange(1 << ml_dtypes.finfo(dtype).bits, dtype=numpy.uint8).view(dtype).astype(numpy.float32)


def hard_cases(dtype):
    """Every value, every tie between two, the floats on either side of those, and some that are too large."""
    values = numpy.unique(values_of(dtype))
    values = values[numpy.isfinite(values)]
    points = numpy.concatenate([values, (values[1:] + values[:-1]) / 2, values * 1.9], dtype=numpy.float32)
    return numpy.concatenate([points, numpy.nextafter(points, 1e9), numpy.nextafter(points, -1e9), -points])


def saturated(x, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    return x.clip(-largest, largest).astype(dtype)


@pytest.mark.parametrize(("kind", "dtype"), [*ELEMENTS.values(), (minifloats.E8M0, ml_dtypes.float8_e8m0fnu)])
def test_every_code_decodes(kind, dtype):
    want = values_of(dtype)
    got = minifloats.decode(torch.arange(len(want)).byte(), kind).numpy()
    numpy.testing.assert_array_equal(got, want)
    assert (numpy.signbit(got) == numpy.signbit(want))[~numpy.isnan(want)].all()


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_tie_encodes(name):
    kind, dtype = ELEMENTS[name]
    x = hard_cases(dtype)
    numpy.testing.assert_array_equal(minifloats.encode(torch.from_numpy(x), kind), saturated(x, dtype).view("uint8"))


@pytest.mark.parametrize("name", ELEMENTS)
def test_kernels_round_every_tie(name, device):
    """Through a product with the identity, where each row has the largest value and so a scale of one."""
    kind, dtype = ELEMENTS[name]
    cases = hard_cases(dtype)
    cases = cases[abs(cases) < 2 ** (numpy.floor(numpy.log2(kind.largest)) + 1)]
    x = numpy.zeros((len(cases), 32), numpy.float32)
    x[:, 0], x[:, 1] = cases, kind.largest
    is_blocked = name in formats.BLOCK_FORMATS
    amax = None if is_blocked else torch.tensor(kind.largest, device=device)
    settings = (name if is_blocked else "tensorwise", False, name == "gradient", amax, None, None, False)
    compiled = strict(lambda x, w: operators.scaled_product(x, w, 1, 1, *settings))
    got = compiled(torch.from_numpy(x).to(device), torch.eye(32, device=device) * (1 if is_blocked else 448))
    want = saturated(cases, dtype).astype(numpy.float32) * (1 if is_blocked else 448)
    numpy.testing.assert_array_equal(got[:, 0].cpu(), want)


def by_definition(x, name):
    """The codes and the scales of a block format, as the OCP and NVIDIA define them."""
    dtype = THEIRS[name]
    blocks = x.reshape(len(x), -1, 16 if name == "nvfp4" else 32)
    amax = abs(blocks).max(-1, keepdims=True)
    if name == "nvfp4":
        factor = abs(x).max() / numpy.float32(448 * 6)
        scales = saturated(amax / numpy.float32(6) / factor, ml_dtypes.float8_e4m3fn)
        steps = scales.astype(numpy.float32) * factor
    else:
        exponents = numpy.where(amax == 0, -127, numpy.frexp(amax)[1] - ml_dtypes.finfo(dtype).maxexp).clip(min=-127)
        steps = numpy.ldexp(numpy.float32(1), exponents)
        scales = steps.astype(ml_dtypes.float8_e8m0fnu)
    codes = saturated(blocks / numpy.where(steps == 0, 1, steps), dtype)
    values = codes.astype(numpy.float32) * steps
    return codes.view("uint8").reshape(x.shape), scales.view("uint8")[..., 0], values.reshape(x.shape)


@pytest.mark.parametrize("name", formats.BLOCK_FORMATS)
def test_block_formats_follow_their_definitions(name):
    spread = 8 if name == "nvfp4" else 120
    x = torch.randn(40, 96) * 2.0 ** torch.randint(-spread, spread, (40, 1))
    x[0, :32] = 0
    x[1] *= 2.0**-130 / x[1].abs().max()
    codes, scales, values = by_definition(x.numpy(), name)
    kind = formats.FORMATS[name]
    packed = formats.pack(x, name, kind.block)
    stream = numpy.unpackbits(codes[..., None], axis=-1, count=kind.bits, bitorder="little").reshape(40, -1)
    numpy.testing.assert_array_equal(packed.codes, numpy.packbits(stream, axis=-1, bitorder="little"))
    numpy.testing.assert_array_equal(packed.scales, scales)
    numpy.testing.assert_array_equal(operators.unpack(*packed, name, kind.block, 96, F32), values)


@pytest.mark.parametrize("name", formats.FORMATS)
def test_kernels_unpack_every_code(name, device):
    kind, dtype = formats.FORMATS[name], BF16 if name in ("int4", "mxfp6") else F32
    block = kind.block or 288
    packed = formats.pack(torch.randn(37, 283, device=device), name, block)
    packed.codes.random_(256)
    if name.endswith("fp8"):
        packed.codes[packed.codes & 0x7F == 0x7F] = 0  # No packed weight has a NaN.
    compiled = strict(lambda *packed: operators.unpack(*packed, name, block, 283, dtype))
    assert torch.equal(compiled(*packed), formats.unpack(*packed, name, block, 283, dtype))
    assert kernel_count(compiled) == 1


@pytest.mark.parametrize(("name", "most"), [("int8", 0.01), ("fp8", 0.03), ("int4", 0.11), ("nf4", 0.1)])
@pytest.mark.parametrize("size", [1e-25, 1, 1e36])
def test_the_error_does_not_depend_on_the_size(name, most, size):
    x = torch.randn(16, 256) * size
    x[0] = 0
    block = formats.FORMATS[name].block or 256
    got = formats.unpack(*formats.pack(x, name, block), name, block, 256, F32)
    assert error(got, x) < most
    assert not got[0].any()
