"""Which devices multiply which formats, and what is said about the others."""

import functools
import warnings
from collections.abc import Iterable

import torch

_ALIGNMENT = {"tensorwise": 16, "rowwise": 16}
_HAS_BLOCK_SCALED_MM = hasattr(torch.nn.functional, "scaled_mm")
# The torch that brought row-wise products, by major compute capability. Those of 2.5 need Hopper.
_ROWWISE_SINCE = {8: "2.7", 9: "2.5", 10: "2.8", 12: "2.9"}


@functools.cache
def capability(device_type: str, index: int | None) -> tuple[int, int]:
    return torch.cuda.get_device_capability(index) if device_type == "cuda" and torch.version.cuda else (0, 0)


def has_tensor_cores(device: torch.device, scaling: str) -> bool:
    """Whether PyTorch has a matrix product for that scaling there. It has none for 6-bit elements."""
    major, minor = capability(device.type, device.index)
    if scaling == "rowwise" and (major not in _ROWWISE_SINCE or torch.__version__ < _ROWWISE_SINCE[major]):
        return False
    if scaling in _ALIGNMENT:
        return (major, minor) >= (8, 9)
    if scaling == "mxfp4":
        return _HAS_BLOCK_SCALED_MM and major == 10
    return _HAS_BLOCK_SCALED_MM and major >= 10 and scaling in ("mxfp8", "nvfp4")


def alignment(scaling: str) -> int:
    """What that product wants both sizes of a weight to be multiples of."""
    return _ALIGNMENT.get(scaling, 32)


def warn_without_tensor_cores(devices: Iterable[torch.device], scaling: str, instead: str) -> None:
    name = {"tensorwise": "FP8", "rowwise": "row-wise FP8"}.get(scaling, scaling)
    for device in dict.fromkeys(devices):
        if device.type != "meta" and not has_tensor_cores(device, scaling):
            warnings.warn(
                f"PyTorch has no {name} matrix product on {device}, so {instead}", RuntimeWarning, stacklevel=2
            )
