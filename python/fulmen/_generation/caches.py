"""The caches that a model is given by the compiled prompt and step. Each lasts for one forward pass."""

from typing import Any

import torch
from transformers import Cache


class _Layer:
    is_sliding = False  # Every position is kept, and the model's mask applies the window.

    def __init__(self, keys: Any = None, values: Any = None) -> None:
        self.keys, self.values = keys, values
        self.is_updated = False


class PromptCache(Cache):
    """Starts empty, and only takes note of the keys and values."""

    is_compileable = False

    def __init__(self, length: int) -> None:
        self.layers: list[_Layer] = []
        self.length = length
        self.updated: list[int] = []

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.layers += [_Layer() for _ in range(len(self.layers), layer_idx + 1)]
        self.layers[layer_idx] = _Layer(key_states, value_states)
        self.updated.append(layer_idx)
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0, *args: Any, **kwargs: Any) -> int:
        return self.length if layer_idx < len(self.layers) else 0

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.length, 0

    def states(self) -> list[torch.Tensor]:
        """Empty unless each layer was written once, with an entry for each token."""
        states = [state for layer in self.layers for state in (layer.keys, layer.values)]
        is_regular = self.updated == list(range(len(self.layers)))
        return states if is_regular and all(s.ndim == 4 and s.shape[2] == self.length for s in states) else []


class StepCache(Cache):
    """Writes one position of fixed buffers. That position is a tensor, for sliding layers too."""

    is_compileable = True

    def __init__(self, states: list[torch.Tensor], slot: torch.Tensor, capacity: int) -> None:
        # This tells the compiler that the lengths are one symbol.
        if any(state.shape[2] != capacity for state in states):
            raise ValueError("the layers of a cache must have one length")
        self.layers = [_Layer(states[index], states[index + 1]) for index in range(0, len(states), 2)]
        self.slot = slot
        self.capacity = capacity

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        layer = self.layers[layer_idx]
        layer.keys.index_copy_(2, self.slot, key_states)
        layer.values.index_copy_(2, self.slot, value_states)
        layer.is_updated = True
        return layer.keys, layer.values

    def get_seq_length(self, layer_idx: int = 0, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.slot[0] + 1 if layer_idx < len(self.layers) and self.layers[layer_idx].is_updated else self.slot[0]

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.capacity, 0

    def get_max_length(self, *args: Any, **kwargs: Any) -> int:
        return self.capacity

    get_max_cache_shape = get_max_length
