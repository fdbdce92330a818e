"""What the arguments of `torch.compile` mean to `jit`."""

from collections.abc import Collection, Mapping
from typing import Any

from fulmen._pytorch.private import inductor_options

TRANSLATED = ("mode", "options", "backend")

_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "lite": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"cuda_graphs": False},
}
_BACKENDS = ("inductor", "fulmen")


def settings_of(mode: object, options: object, backend: object, own: Collection[str]) -> dict[str, Any]:
    """`options` may have `jit`'s `own` names, and Inductor's, which mostly tune kernels that Fulmen does not use."""
    if not isinstance(mode, str | None) or (mode or "default") not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if backend is not None and backend not in _BACKENDS:
        raise ValueError(f"Fulmen takes the place of the back end 'inductor', and cannot use {backend!r}")
    if not isinstance(options, Mapping | None):
        raise TypeError(f"options must be a dict, not {options!r}")
    settings = dict(_MODES[mode or "default"])
    for name, value in (options or {}).items():
        if name == "triton.cudagraphs":
            settings["cuda_graphs"] = bool(value)
        elif name in own or str(name).replace("-", "_") not in inductor_options():
            settings[name] = value
    return settings
