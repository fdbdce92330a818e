"""The "reduce-overhead" plugin."""

from typing import Any

from fulmen.core.recipe import Plugin


class ReduceOverhead(Plugin):
    """Uses CUDA graphs wherever they can be used. On the CPU it changes nothing."""

    def setup_config(self) -> dict[str, Any]:
        return {"cuda_graphs": True}
