"""The "activation-checkpointing" plugin."""

from typing import Any

from fulmen._budget import checked_budget
from fulmen.core.recipe import Plugin


class ActivationCheckpointing(Plugin):
    """Keeps less for backward, which recomputes the rest.

    Args:
        budget: from 0 to 1, a fraction of what is kept by default, and above that a number of bytes. The default gives
            the lowest peak, for about one more forward pass.
    """

    def __init__(self, budget: float = 0) -> None:
        self.budget = checked_budget("budget", budget)

    def setup_config(self) -> dict[str, Any]:
        return {"memory_budget": self.budget}
