"""The built-in plugins, and the registry of names for `fulmen.compile(plugins=...)`."""

from collections.abc import Callable as _Callable

from fulmen.core.recipe import Plugin as _Plugin
from fulmen.core.recipe import _plugins
from fulmen.plugins._checkpointing import ActivationCheckpointing
from fulmen.plugins._debug import Debug
from fulmen.plugins._findings import DebugError
from fulmen.plugins._parallel import DDP, FSDP, PipelineParallel, TensorParallel
from fulmen.plugins._profile import Profile
from fulmen.plugins._reduce_overhead import ReduceOverhead

__all__ = [
    "DDP",
    "FSDP",
    "ActivationCheckpointing",
    "Debug",
    "DebugError",
    "PipelineParallel",
    "Profile",
    "ReduceOverhead",
    "TensorParallel",
    "get_plugin",
    "get_plugin_names",
    "register_plugin",
]


def register_plugin(name: str, cls: _Callable[[], _Plugin]) -> None:
    """Make `name` stand for `cls()`."""
    if not callable(cls):
        raise TypeError(f"a plugin is registered by its class, not by {cls!r}")
    _plugins.add(name, cls)


def get_plugin(name: str) -> _Callable[[], _Plugin] | None:
    return _plugins.find(name)


def get_plugin_names() -> list[str]:
    return _plugins.names()


register_plugin("activation-checkpointing", ActivationCheckpointing)
register_plugin("ddp", DDP)
register_plugin("debug", Debug)
register_plugin("fsdp", FSDP)
register_plugin("pp", PipelineParallel)
register_plugin("profile", Profile)
register_plugin("reduce-overhead", ReduceOverhead)
register_plugin("tp", TensorParallel)
