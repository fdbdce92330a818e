"""The "speculate" plugin."""

from collections.abc import Sequence
from typing import Any

from fulmen._generation import checked_speculation, is_from_transformers
from fulmen.core.recipe import Plugin


class Speculate(Plugin):
    """Has `generate` check several drafted tokens in each step, and keep those that the model would have chosen.

    Args:
        nodes: how many tokens the model reads in a step, from 2 to 128. The default suits the device and the dtype.
    """

    def __init__(self, nodes: int | None = None) -> None:
        self.nodes = nodes if nodes is None else checked_speculation("nodes", nodes)

    def validate(self, model: Any, plugins: Sequence[Plugin]) -> None:
        if not (is_from_transformers(model) and hasattr(model, "generate")):
            raise TypeError(f'"speculate" needs a model of transformers that generates, not a {type(model).__name__}')

    def setup_config(self) -> dict[str, Any]:
        return {"speculate": self.nodes or True}
