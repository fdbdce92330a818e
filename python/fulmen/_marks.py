"""Telling the compiler which sizes will change."""

from collections.abc import Iterable

import torch

from fulmen._pytorch.symbols import MARKS, STATIC

_LARGEST_SIZE = 2**62


def _dimensions(tensor: torch.Tensor, dims: int | Iterable[int] | None) -> list[int]:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"only a tensor's dimensions can be marked, not those of {type(tensor).__name__}")
    listed = list(range(tensor.ndim) if dims is None else dims if isinstance(dims, Iterable) else [dims])
    for dim in listed:
        if type(dim) is not int:
            raise TypeError(f"a dimension must be an integer, not {dim!r}")
        if not -tensor.ndim <= dim < tensor.ndim:
            raise IndexError(f"a tensor of {tensor.ndim} dimensions has no dimension {dim}")
    return [dim % tensor.ndim for dim in listed]


def _mark(tensor: torch.Tensor, dims: list[int], bounds: tuple[int, int | None]) -> torch.Tensor:
    setattr(tensor, MARKS, getattr(tensor, MARKS, {}) | dict.fromkeys(dims, bounds))
    return tensor


def mark_dynamic(
    tensor: torch.Tensor, dim: int | Iterable[int] | None = None, *, min: int = 2, max: int | None = None
) -> torch.Tensor:
    """Make sizes symbolic from the first compilation that sees this tensor, and return the tensor.

    Args:
        dim: one dimension or several. The default is all of them.
        min: the least size that the compilation serves. It may be 0 or 1.
        max: the greatest. A size outside the two gets a compilation of its own.
    """
    dims = _dimensions(tensor, dim)
    for name, bound in (("min", min), ("max", min if max is None else max)):
        if type(bound) is not int or not 0 <= bound < _LARGEST_SIZE:
            raise ValueError(f"{name} must be a size, not {bound!r}")
    if max is not None and max < min:
        raise ValueError(f"max is {max}, which is less than min, {min}")
    return _mark(tensor, dims, (min, max))


def mark_static(tensor: torch.Tensor, dim: int | Iterable[int] | None = None) -> torch.Tensor:
    """Keep sizes constant, with a compilation for each value, and return the tensor."""
    return _mark(tensor, _dimensions(tensor, dim), STATIC)
