"""The random numbers of tokens that are yet to be chosen."""

import torch

from fulmen._generation.progress import default_generator


class Noise:
    """Draws a row for each place in the sequence as eager would, so that a seed gives the same tokens."""

    def __init__(self, ring: torch.Tensor, length: int) -> None:
        self._ring, self._drawn = ring, length
        self._generator = default_generator(ring.device)
        self._states = {length: self._generator.get_state()}  # Before the draw for each length.

    def _forget_if_shared(self) -> None:
        """Going back past another thread's draw would have it draw the same numbers again."""
        if not torch.equal(state := self._generator.get_state(), self._states[self._drawn]):
            self._states = {self._drawn: state}

    def draw_up_to(self, length: int) -> None:
        while self._drawn < length:
            self._forget_if_shared()
            self._ring[self._drawn % len(self._ring)].exponential_()
            self._drawn += 1
            self._states[self._drawn] = self._generator.get_state()
            self._states.pop(self._drawn - len(self._ring) - 1, None)

    def return_unused(self, length: int) -> None:
        self._forget_if_shared()
        if length in self._states:
            self._generator.set_state(self._states[length])
