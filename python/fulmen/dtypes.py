"""PyTorch's dtypes, under Thunder's names."""

from torch import bfloat16, complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8
from torch import bool as bool8
from torch import dtype as _dtype

__all__ = [
    "bfloat16",
    "bool8",
    "complex64",
    "complex128",
    "float16",
    "float32",
    "float64",
    "int8",
    "int16",
    "int32",
    "int64",
    "to_dtype",
    "to_torch_dtype",
    "uint8",
]


def to_torch_dtype(dtype: _dtype | None) -> _dtype | None:
    """Fulmen's dtypes are PyTorch's already."""
    return dtype


to_dtype = to_torch_dtype
