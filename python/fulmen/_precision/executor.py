"""The executor "fp8", which is the plugin of that name with its defaults."""

from collections.abc import Callable
from typing import Any

from fulmen._precision.scaled_layers import ScaledLayers
from fulmen.extend._executor import Executor, registered


class FP8Executor(Executor):
    @property
    def _lookasides(self) -> dict[Any, Callable[..., Any]]:
        scaled = ScaledLayers("current", None, None, force=False)
        scaled.warn_of_emulation(None)
        return scaled.lookasides()

    @_lookasides.setter
    def _lookasides(self, table: object) -> None:
        """They are made for each compilation, since transformers may have been loaded by then."""


fp8 = FP8Executor("fp8")
registered.add("fp8", fp8)
registered.add("transformer_engine", fp8)  # Thunder's name.
