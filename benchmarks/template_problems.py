"""The problems that `benchmarks.templates` gives to each family of kernel templates."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fulmen._precision import formats, operators

Sizes = tuple[int, ...]
PACKINGS = {"int4": 128, "int8": 128, "nvfp4": 16}  # With the length of a block.


class Problem(NamedTuple):
    function: Callable[..., tuple[Tensor, ...]]
    arguments: tuple[Tensor, ...]
    weights: tuple[int, ...] = ()  # The arguments that a model would not find in the cache.
    reference: Callable[..., tuple[Tensor, ...]] | None = None  # Unless it is `function`, given float32.


class Family(NamedTuple):
    make: Callable[[Sizes, str, torch.dtype, str], Problem]
    dimensions: str
    shapes: dict[str, dict[str, Sizes]]  # For each device.
    variants: tuple[str, ...]

    def sizes(self, shape: str) -> Sizes:
        named = self.shapes["cuda"] | self.shapes["cpu"]
        if shape in named:
            return named[shape]
        sizes = shape.split("x")
        if len(sizes) != self.dimensions.count(",") + 1 or not all(size.isdecimal() and int(size) for size in sizes):
            raise ValueError(f"a shape is {self.dimensions}, joined by x, or one of {', '.join(named)}, not {shape!r}")
        return tuple(map(int, sizes))


def packed(weight: Tensor, name: str) -> tuple[tuple[Tensor, ...], Callable[..., Any]]:
    """Its tensors, and a function from a dtype and those to the weight."""
    codes, scales, factor = formats.pack(weight, name, PACKINGS[name])
    depth = weight.shape[1]

    def unpack(dtype: torch.dtype, codes: Tensor, scales: Tensor, factor: Tensor | None = None) -> Any:
        return operators.unpack(codes, scales, factor, name, PACKINGS[name], depth, dtype)

    return (codes, scales) if factor is None else (codes, scales, factor), unpack


def with_column_sums(x: Tensor) -> tuple[Tensor, ...]:
    return x, x.sum(0)


# Of a result, another tensor like it, and four positive numbers for each of its columns or channels.
EPILOGUES: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "plain": lambda x, y, *columns: (x,),
    "gelu": lambda x, y, *columns: (F.gelu(x),),
    "residual": lambda x, y, *columns: (x + 0.5 * y,),
    "gate": lambda x, y, *columns: (F.silu(y) * x,),
    "norm": lambda x, y, *columns: (F.batch_norm(x, *columns).relu(),),
    "norm-residual": lambda x, y, *columns: ((F.batch_norm(x, *columns) + y).relu(),),
    "gelu-gradient": lambda x, y, *columns: with_column_sums(torch.ops.aten.gelu_backward(x, y)),
}
LAYOUTS = ("kn", "mk", "mn")  # The contiguous dimensions of A and of B. The other variants have "kk".


def column_numbers(count: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    return [torch.rand(count, dtype=dtype, device=device) + 0.5 for _ in range(4)]


def gated(a: Tensor, b: Tensor) -> Problem:
    def gate(a: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
        return (F.silu(F.linear(a, first)) * F.linear(a, second),)

    return Problem(gate, (a, *(half.clone() for half in b.chunk(2))), (1, 2))


def siblings(a: Tensor, b: Tensor) -> Problem:
    thirds = (third.clone() for third in b.chunk(3))
    return Problem(lambda a, *weights: tuple(F.linear(a, weight) for weight in weights), (a, *thirds), (1, 2, 3))


def experts(a: Tensor, b: Tensor, divides_k: bool = False) -> Problem:
    """128 experts, of which a few get most of the rows."""
    shares = torch.randn(128, device=a.device, generator=torch.Generator(a.device).manual_seed(0)).exp()
    ends = (shares.cumsum(0) / shares.sum() * len(a)).round().int()
    if divides_k:
        return Problem(lambda x, a, ends: (torch._grouped_mm(x.T, a, ends),), (a @ b.T, a, ends))
    return Problem(lambda a, b, ends: (torch._grouped_mm(a, b.mT, ends),), (a, b.repeat(len(ends), 1, 1), ends))


# Of the operands of one matmul with the same work.
JOINT_MATMULS: dict[str, Callable[[Tensor, Tensor], Problem]] = {
    "gated": gated,
    "siblings": siblings,
    "experts": experts,
    "experts-gradient": lambda a, b: experts(a, b, divides_k=True),
}


def matmul(sizes: Sizes, variant: str, dtype: torch.dtype, device: str) -> Problem:
    m, n, k = sizes

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=dtype, device=device)

    layout = variant if variant in LAYOUTS else "kk"
    a, b = (random(rows, k) if side == "k" else random(k, rows).T for rows, side in zip((m, n), layout, strict=True))
    b *= k**-0.5
    if variant in PACKINGS:
        weight, unpack = packed(b, variant)
        return Problem(lambda a, *weight: (F.linear(a, unpack(a.dtype, *weight)),), (a, *weight), (1, 2))
    if variant in JOINT_MATMULS:
        return JOINT_MATMULS[variant](a, b)
    epilogue = EPILOGUES.get(variant, EPILOGUES["plain"])
    arguments = (a, b, random(n), random(m, n), *column_numbers(n, dtype, device))
    return Problem(lambda a, b, bias, *others: epilogue(F.linear(a, b, bias), *others), arguments, (1,))


def convolution(sizes: Sizes, variant: str, dtype: torch.dtype, device: str) -> Problem:
    images, channels, side, filters, taps, stride = sizes

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)

    def forward(x: Tensor, weight: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        return EPILOGUES[variant](F.conv2d(x, weight, None, stride, taps // 2), *others)

    x, weight = random(images, channels, side, side), random(filters, channels, taps, taps) / (taps * channels**0.5)
    results = (side - 1) // stride + 1
    other = random(images, filters, results, results)
    return Problem(forward, (x, weight, other, *column_numbers(filters, dtype, device)), (1,))


def attention(sizes: Sizes, variant: str, dtype: torch.dtype, device: str) -> Problem:
    batch, heads, key_heads, queries, keys, features = sizes
    q, gradient = torch.randn(2, batch, heads, queries, features, dtype=dtype, device=device)
    k, v = torch.randn(2, batch, key_heads, keys, features, dtype=dtype, device=device)
    mask = torch.zeros(batch, 1, queries, keys, dtype=dtype, device=device)
    mask[..., keys * 3 // 4 + 1 :] = -torch.inf

    def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
        options = {"is_causal": variant.startswith("causal"), "enable_gqa": heads != key_heads}
        return (F.scaled_dot_product_attention(q, k, v, mask if variant == "masked" else None, **options),)

    def backward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(forward(inputs[0], inputs[1], inputs[2], mask), inputs, gradient)

    if variant.endswith("backward"):
        return Problem(backward, (q, k, v, mask, gradient), (1, 2))
    return Problem(forward, (q, k, v, mask), (1, 2))


def unpacking(sizes: Sizes, variant: str, dtype: torch.dtype, device: str) -> Problem:
    weight, unpack = packed(torch.randn(sizes, device=device), variant)
    return Problem(lambda *x: (unpack(dtype, *x),), weight, (0, 1), lambda *x: (unpack(torch.float32, *x),))


def transposition(sizes: Sizes, variant: str, dtype: torch.dtype, device: str) -> Problem:
    """Codes are transposed only for an FP8 matmul, whose time is included. Eager PyTorch merely emulates that."""

    def multiply(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
        return (operators.scaled_product(x, weight, 1, 0, variant, True, False, None, None, None, False),)

    x, weight = (torch.randn(each, dtype=dtype, device=device) for each in ((16, sizes[0]), sizes))
    return Problem(multiply, (x, weight), (1,))


def embedding_gradient(sizes: Sizes, variant: str, dtype: torch.dtype, device: str) -> Problem:
    lookups, rows, width = sizes
    indices = (torch.rand(lookups, device=device) ** (8 if variant == "skewed" else 1) * (rows - 1)).long()

    def gradient(summands: Tensor, indices: Tensor) -> tuple[Tensor, ...]:
        return (torch.ops.aten.embedding_dense_backward(summands, indices, rows, -1, False),)

    return Problem(gradient, (torch.randn(lookups, width, dtype=dtype, device=device), indices), (0,))


def depthwise(sizes: Sizes, variant: str, dtype: torch.dtype, device: str) -> Problem:
    images, channels, rows, columns, taps, stride = sizes
    window = (taps if rows > 1 else 1, taps)
    strides, padding = [stride if rows > 1 else 1, stride], [size // 2 for size in window]

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=dtype, device=device).contiguous(memory_format=torch.channels_last)

    def forward(x: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        result = F.conv2d(x, weight, None, strides, padding, 1, channels)
        return (F.silu(result) if variant == "silu" else result,)

    def backward(x: Tensor, weight: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        wanted = [variant == "input-gradient", variant == "weight-gradient", False]
        options = strides, padding, [1, 1], False, [0, 0], channels, wanted
        return (torch.ops.aten.convolution_backward(gradient, x, weight, None, *options)[wanted.index(True)],)

    x, weight = random(images, channels, rows, columns), random(channels, 1, *window) / taps
    gradient = random(*forward(x, weight, x)[0].shape)
    return Problem(backward if variant.endswith("gradient") else forward, (x, weight, gradient), (0,))


MATMULS = {
    "decode-1b-up": (1, 8192, 2048),
    "decode-8b-down": (16, 4096, 14336),
    "batch-1b-out": (64, 2048, 2048),
    "vit-qkv": (25216, 2304, 768),
    "vit-out": (25216, 768, 768),
    "vit-up": (25216, 3072, 768),
    "vit-down": (25216, 768, 3072),
    "bert-up": (4096, 3072, 768),
    "bert-down": (4096, 768, 3072),
    "bert-large-up": (512, 4096, 1024),
    "gpt2-qkv": (8192, 2304, 768),
    "gpt2-up": (1024, 3072, 768),
    "resnet-expand": (200704, 256, 64),
    "resnet-reduce": (200704, 64, 256),
    "convnext-down": (401408, 96, 384),
    "swin-up": (200704, 384, 96),
    "llama-1b-up": (8192, 8192, 2048),
    "llama-1b-down": (8192, 2048, 8192),
    "llama-8b-out": (4096, 4096, 4096),
    "llama-8b-up": (4096, 14336, 4096),
    "ragged": (5000, 1496, 1000),
    "ragged-small": (328, 200, 72),
}
ATTENTIONS = {
    "decode": (1, 32, 8, 1, 1024, 64),
    "decode-long": (1, 32, 8, 1, 16384, 128),
    "decode-batch": (64, 32, 8, 1, 1024, 128),
    "bert": (1, 12, 12, 128, 128, 64),
    "vit": (128, 12, 12, 197, 197, 64),
    "llama": (2, 32, 8, 2048, 2048, 128),
}
CONVOLUTIONS = {
    "resnet-stem": (64, 3, 224, 64, 7, 2),
    "resnet-1": (64, 64, 56, 64, 3, 1),
    "resnet-2-down": (64, 128, 56, 128, 3, 2),
    "resnet-2-shortcut": (64, 256, 56, 512, 1, 2),
    "resnet-3": (64, 256, 14, 256, 3, 1),
    "resnet-4": (64, 512, 7, 512, 3, 1),
    "densenet-1": (64, 128, 56, 32, 3, 1),
    "unet-1": (2, 320, 64, 320, 3, 1),
    "unet-2": (2, 640, 32, 640, 3, 1),
    "decoder-2": (1, 512, 128, 512, 3, 1),
    "decoder-4": (1, 128, 512, 128, 3, 1),
}
DEPTHWISE = {
    "convnext-1": (128, 96, 56, 56, 7, 1),
    "convnext-3": (128, 384, 14, 14, 7, 1),
    "convnext-4": (128, 768, 7, 7, 7, 1),
    "efficientnet-2": (64, 96, 112, 112, 3, 2),
    "efficientnet-3": (64, 144, 56, 56, 3, 1),
    "efficientnet-4": (64, 144, 56, 56, 5, 2),
    "efficientnet-9": (64, 672, 14, 14, 5, 1),
    "efficientnet-16": (64, 1152, 7, 7, 3, 1),
    "mamba": (4, 1792, 1, 2048, 4, 1),
}
MATRICES: dict[str, dict[str, Sizes]] = {
    "cuda": {"llama-1b": (8192, 2048), "llama-8b": (14336, 4096), "ragged": (1000, 1504)},
    "cpu": {"gpt2": (3072, 768)},
}

# A template belongs to the family whose name is part of its own.
FAMILIES = {
    "matmul": Family(
        matmul,
        "M, N, K",
        {"cuda": {**MATMULS}, "cpu": {"tiny": (2, 64, 64), "token": (1, 3072, 768), "sentence": (128, 3072, 768)}},
        (*EPILOGUES, *LAYOUTS, *JOINT_MATMULS, *PACKINGS),
    ),
    "attention": Family(
        attention,
        "batch, heads, key heads, queries, keys, features",
        {"cuda": {**ATTENTIONS}, "cpu": {"short": (4, 4, 4, 256, 256, 64), "long": (1, 8, 2, 1024, 1024, 64)}},
        ("open", "masked", "causal", "open-backward", "causal-backward"),
    ),
    "convolution": Family(
        convolution,
        "images, channels, side, filters, taps, stride",
        {"cuda": {**CONVOLUTIONS}, "cpu": {}},
        ("plain", "norm", "norm-residual"),
    ),
    "depthwise": Family(
        depthwise,
        "images, channels, rows, columns, taps, stride",
        {"cuda": {**DEPTHWISE}, "cpu": {}},
        ("plain", "weight-gradient", "input-gradient", "silu"),
    ),
    "unpack": Family(unpacking, "rows, depth", MATRICES, tuple(PACKINGS)),
    "transpose": Family(transposition, "rows, columns", MATRICES, ("tensorwise",)),
    "sum_rows": Family(
        embedding_gradient,
        "lookups, rows, width",
        {"cuda": {"gpt2": (8192, 50257, 768), "llama": (8192, 128256, 2048)}, "cpu": {"small": (4096, 512, 64)}},
        ("uniform", "skewed"),
    ),
}


def family_of(template: str) -> Family:
    for name, family in FAMILIES.items():
        if name in template:
            return family
    raise ValueError(f"there are problems only for templates with one of {', '.join(FAMILIES)} in their name")
