"""The built-in executors that are written in Python, and passes for transforms."""

from typing import Any as _Any

from fulmen._lazy import submodule_getter as _submodule_getter

__getattr__ = _submodule_getter(__name__)


def get_torch_executor() -> _Any:
    return __getattr__("torchex").ex


def get_nvfuser_executor() -> _Any:
    return __getattr__("nvfuserex").ex
