"""PyTorch's dtypes, under Thunder's names."""

from torch import bfloat16, complex64, complex128, float16, float32, float64, int8, int16, int32, int64, uint8
from torch import bool as bool8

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
    "uint8",
]
