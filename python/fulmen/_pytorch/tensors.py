"""Questions about real tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from fulmen._lookasides.intrinsics import name_at
from fulmen._pytorch import private
from fulmen._pytorch.watched import Watched

_HAS_NAMED_TENSORS = hasattr(torch.Tensor, "has_names")  # Later versions have dropped them.
_SCRATCH = "_fulmen_is_scratch"


def has_overrides(kind: Any) -> bool:
    plain = (torch.Tensor.__torch_function__.__func__, private.disabled_torch_function)  # type: ignore[attr-defined]
    function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    # The default __torch_function__ makes results instances of the subclass.
    keeps_subclass = kind is not torch.Tensor and function is plain[0]
    return keeps_subclass or function not in plain or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def tensor_obstacle(tensor: torch.Tensor) -> str | None:
    """What makes a tensor more than sizes, strides and memory, if anything does."""
    kind = type(tensor)
    if kind not in (torch.Tensor, torch.nn.Parameter, Watched) and has_overrides(kind):
        return "a jagged tensor" if kind.__name__ == "NestedTensor" else f"a tensor of the subclass {kind.__name__}"
    return layout_obstacle(tensor)


def layout_obstacle(tensor: torch.Tensor) -> str | None:
    """The same, whatever its class."""
    if tensor.is_nested or tensor.is_quantized:
        return "a nested tensor" if tensor.is_nested else "a quantized tensor"
    if tensor.layout != torch.strided:
        return "an MKL-DNN tensor" if tensor.is_mkldnn else "a sparse tensor"
    if not tensor.is_cpu and not tensor.is_cuda:
        return f"a tensor on the device {tensor.device}"
    if private.is_zero_tensor(tensor):
        return "a tensor of zeros that has no memory"
    if private.is_functorch_wrapper(tensor) or private.is_legacy_batched(tensor):
        return "a tensor inside a function transform"
    if _HAS_NAMED_TENSORS and tensor.has_names():
        return "a named tensor"
    return None


def name_untraceable_tensor(path: str, obstacle: str) -> str:
    return f"{name} is {obstacle}" if (name := name_at(path)) else f"it uses {obstacle}"


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    return tensor_obstacle(tensor) is None and not tensor.is_conj() and not tensor.is_neg()


def replace_data(tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    tensor.data = data
    return tensor


def address_of(tensor: torch.Tensor) -> int | None:
    return tensor.data_ptr() if tensor.layout == torch.strided and not tensor.is_nested else None


def mark_scratch(tensor: torch.Tensor) -> torch.Tensor:
    """Lets a function that was compiled with `writes_to_scratch` write to it."""
    vars(tensor)[_SCRATCH] = True
    return tensor


def is_scratch(tensor: torch.Tensor) -> bool:
    return _SCRATCH in vars(tensor)


def is_aligned(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() % 16 == 0


def restride(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy with the given strides, which may repeat elements only where the tensor has equal ones."""
    result = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(1) if stride == 0 else slice(None) for stride in strides)
    result[distinct].copy_(tensor[distinct])
    return result


def announce_writes(tensors: list[torch.Tensor]) -> None:
    """Does for generated kernels what PyTorch does around its own in-place ops."""
    if not torch.is_inference_mode_enabled() and any(map(torch.Tensor.is_inference, tensors)):
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    torch.autograd.graph.increment_version(tensors)


def describe_tensor(tensor: object) -> str:
    if not isinstance(tensor, torch.Tensor):
        return type(tensor).__name__
    if obstacle := tensor_obstacle(tensor):
        return obstacle
    if tensor.is_conj() or tensor.is_neg():
        return "a lazily conjugated or negated tensor"
    return f"{tensor.device} {tensor.dtype}{list(tensor.shape)} strides {tensor.stride()} grad {tensor.requires_grad}"


def spell(constant: object) -> str:
    """A Python expression for an argument, as far as there is one."""
    if isinstance(constant, torch.Generator):
        return "torch.Generator()"
    if isinstance(constant, complex):
        return f"complex({str(constant)!r})"
    if isinstance(constant, torch.layout | torch.memory_format | int):
        return str(constant)
    return f"torch.ops.{constant}" if isinstance(constant, private.OpOverload) else "..."
