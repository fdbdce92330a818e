"""Decides between plain steps and trees, by what each has cost and gained."""

import collections
import statistics

_TIMED_STEPS = 7  # Enough for a median to pass over those that compile or capture a graph.
_ALLOWANCE = 0.03  # The share of the plain steps' time that trees may waste.
_MOST_CREDIT = 16.0
_CREDIT_TO_RESUME = 2.0


class Pace:
    """Keeps an account in plain steps. A tree earns one for each token, and pays for its time."""

    def __init__(self) -> None:
        self.trees = self.tokens_from_trees = 0
        self._plain_seconds: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
        self._tree_seconds: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
        self._credit = _MOST_CREDIT
        self._is_paused = False

    @property
    def wants_trees(self) -> bool:
        return len(self._plain_seconds) == _TIMED_STEPS and not self._is_paused

    def step_seconds(self) -> tuple[float, float]:
        """Of a plain step, and of one with a tree."""
        return statistics.median(self._plain_seconds), statistics.median(self._tree_seconds)

    def _earn(self, steps: float) -> None:
        self._credit = min(self._credit + steps, _MOST_CREDIT)
        self._is_paused = self._credit < (_CREDIT_TO_RESUME if self._is_paused else 0)

    def note_plain_step(self, seconds: float) -> None:
        self._plain_seconds.append(seconds)
        self._earn(_ALLOWANCE)

    def note_tree(self, seconds: float, tokens: int) -> None:
        self.trees += 1
        self.tokens_from_trees += tokens
        self._tree_seconds.append(seconds)
        if len(self._tree_seconds) == _TIMED_STEPS:
            plain, tree = self.step_seconds()
            self._earn(tokens - tree / plain)
