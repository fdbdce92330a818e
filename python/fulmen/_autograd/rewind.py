"""Drawing the same random numbers again."""

from collections.abc import Sequence
from typing import Any

from fulmen._pytorch.snapshots import snapshot_generators


class Rewind:
    """A context in which PyTorch's default generators, and these, are as they were when it was made."""

    __slots__ = ("_generators", "_restore", "_resume")

    def __init__(self, generators: Sequence[Any] = ()) -> None:
        self._generators = generators
        self._restore = snapshot_generators(generators)

    def __enter__(self) -> None:
        self._resume = snapshot_generators(self._generators)
        self._restore()

    def __exit__(self, *error: object) -> None:
        self._resume()
