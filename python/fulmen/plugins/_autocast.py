"""The "autocast" plugin."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fulmen._precision import layers
from fulmen._precision.mixed import checked_dtype, in_precision, widened
from fulmen._wrapping.methods import call_module
from fulmen.core.recipe import Lookaside, Plugin


class _Scopes:
    def __init__(self, dtype: torch.dtype, overrides: dict[torch.nn.Module, torch.dtype]) -> None:
        self.dtype, self.overrides = dtype, overrides
        self.is_open = False  # Only the interpreter sees it change.


class _Entry:
    """Stands in for a function through which a call may enter the model, or one of its modules."""

    def __init__(self, function: Callable[..., Any], scopes: _Scopes) -> None:
        self._function, self._scopes = function, scopes

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        scopes = self._scopes
        dtype = scopes.overrides.get(args[0]) if self._function is call_module else None
        if scopes.is_open and dtype is None:
            return self._function(*args, **kwargs)
        was_open, scopes.is_open = scopes.is_open, True
        if dtype == torch.float32:
            args, kwargs = widened((args, kwargs))
        try:
            with in_precision(dtype or scopes.dtype):
                return self._function(*args, **kwargs)
        finally:
            scopes.is_open = was_open


class Autocast(Plugin):
    """Runs the model as under `torch.autocast`. The model itself stays as it is.

    Args:
        dtype: `torch.bfloat16` or `torch.float16`.
        overrides: another dtype for some modules, given as themselves or by the ends of their names. One with
            `torch.float32` gets its inputs in that, and runs with autocast off.
    """

    def __init__(
        self, dtype: torch.dtype = torch.bfloat16, *, overrides: Mapping[Any, torch.dtype] | None = None
    ) -> None:
        if not isinstance(overrides, Mapping | None):
            raise TypeError(f"overrides must be a dict from modules or their names to dtypes, not {overrides!r}")
        layers.checked_selectors("the keys of overrides", list(overrides or ()))
        self._dtype = checked_dtype(dtype)
        self._overrides = {key: checked_dtype(value, torch.float32) for key, value in (overrides or {}).items()}
        self._pending: list[Lookaside] = []

    def validate(self, model: Any, plugins: Sequence[Plugin]) -> None:
        if any(isinstance(other, Autocast) for other in plugins):
            raise ValueError("there are two autocast plugins; give one of them overrides instead")
        overrides = {x: dtype for key, dtype in self._overrides.items() for x in layers.selected(model, key)}
        scopes = _Scopes(self._dtype, overrides)
        entry = type(layers.original(model)).forward if isinstance(model, torch.nn.Module) else model
        entry = entry.__func__ if isinstance(entry, types.MethodType) else entry
        self._pending = [
            Lookaside(torch.nn.Module.__call__, _Entry(call_module, scopes).call),
            Lookaside(entry, _Entry(entry, scopes).call),
        ]

    def setup_lookasides(self) -> list[Lookaside]:
        lookasides, self._pending = self._pending, []
        return lookasides

    def setup_config(self) -> dict[str, Any]:
        return {"fullgraph": True}  # Eager would compute something else.
