"""PyTorch's own choice of attention kernel."""

from fulmen._executors import sdpa as sdpa_ex

__all__ = ["sdpa_ex"]
