"""Devices as proxies show them."""

import enum

import torch

__all__ = ["Device", "DeviceType", "to_torch_device"]


class DeviceType(enum.Enum):
    CPU = "cpu"
    CUDA = "cuda"
    META = "meta"


class Device(str):
    """A device's name, which PyTorch accepts, and which equals its `torch.device`. That cannot be subclassed."""

    def __new__(cls, device: "str | torch.device | DeviceType", index: int | None = None) -> "Device":
        parsed = torch.device(device.value if isinstance(device, DeviceType) else device)
        return super().__new__(cls, parsed if index is None else torch.device(parsed.type, index))

    @property
    def type(self) -> str:
        return to_torch_device(self).type

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return to_torch_device(self).index

    @property
    def devicetype(self) -> DeviceType:
        return DeviceType(self.type)

    def device_str(self) -> str:
        return str(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | torch.device) and str(self) == str(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def to_torch_device(device: str | torch.device) -> torch.device:
    return torch.device(str(device))
