"""Parts of the scripts that reproduce a graph or a kernel."""

import math
from collections.abc import Sequence

import torch


def random_tensor_source(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, low: int = 0, high: int = 0
) -> str:
    """An expression for a tensor with that layout. Integers are drawn from `low` to `high`, both included."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) if math.prod(sizes) else 0
    is_integer = not dtype.is_floating_point and not dtype.is_complex
    values = f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, ({span},))" if is_integer else f"torch.randn({span})"
    return f'{values}.to("{device}", {dtype}).as_strided({tuple(sizes)}, {tuple(strides)})'
