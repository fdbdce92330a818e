"""PyTorch, which runs whatever other executors leave."""

from fulmen._executors import pytorch as ex

__all__ = ["ex"]
