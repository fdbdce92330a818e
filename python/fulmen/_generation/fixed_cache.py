"""transformers' caches, with the layers that grow replaced by layers that write into fixed buffers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from fulmen._generation.structure import Unfit, Withheld


def _classes(names: str) -> tuple[type, ...]:
    return tuple(getattr(cache_utils, name) for name in names.split() if hasattr(cache_utils, name))


_RECURRENT_LAYERS = _classes(
    "LinearAttentionLayer LinearAttentionAndFullAttentionLayer LinearAttentionAndSlidingWindowAttentionLayer"
)
_KNOWN_LAYERS = _classes("DynamicLayer DynamicSlidingWindowLayer") + _RECURRENT_LAYERS
_STATIC_CACHES = _classes("StaticCache SlidingWindowCache HybridCache")
_STATIC_LAYERS = _classes("StaticLayer StaticSlidingWindowLayer SlidingWindowLayer")
_OF_ATTENTION = ("keys", "values", "cumulative_length", "_sliding_window_tensor")


def own_part(cache: Any) -> Any:
    """Without the encoder's keys and values."""
    return cache.self_attention_cache if type(cache) is cache_utils.EncoderDecoderCache else cache


def is_dynamic(cache: Any) -> bool:
    """Whether it keeps its states as they come, in layers whose ways are known."""
    if type(cache) is cache_utils.EncoderDecoderCache:
        return is_dynamic(cache.self_attention_cache) and is_dynamic(cache.cross_attention_cache)
    return (
        type(cache) is cache_utils.DynamicCache
        and not getattr(cache, "offloading", False)
        and all(type(layer) in _KNOWN_LAYERS and not getattr(layer, "record_past", False) for layer in cache.layers)
    )


def is_static(cache: Any, of_attention_alone: bool) -> bool:
    own = own_part(cache)
    if type(own) not in _STATIC_CACHES or getattr(own, "offloading", False):
        return False
    return not of_attention_alone or (own is cache and all(type(layer) in _STATIC_LAYERS for layer in own.layers))


def is_recurrent(layer: Any) -> bool:
    return isinstance(layer, _RECURRENT_LAYERS)


def length_of(layer: Any) -> int:
    """How many tokens' keys it has seen."""
    return layer.get_seq_length() if getattr(getattr(layer, "keys", None), "ndim", 0) == 4 else 0


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def fill_static(static: Any, dynamic: Any) -> None:
    for index, layer in enumerate(dynamic.layers):
        if length := length_of(layer):
            dropped = (0, 0, length - layer.keys.shape[2], 0)  # They have left the window.
            states = [torch.nn.functional.pad(state, dropped) for state in (layer.keys, layer.values)]
            static.update(*states, index, {"cache_position": torch.arange(length, device=layer.keys.device)})


def of_ancestors(states: torch.Tensor, ancestry: torch.Tensor) -> torch.Tensor:
    """`ancestry` has the row that holds each position of each beam. `states` covers its last positions."""
    rows = ancestry[:, ancestry.shape[1] - states.shape[2] :]
    return states.gather(0, rows[:, None, :, None].expand(states.shape))


class Cursor(NamedTuple):
    """Where a step writes."""

    slot: torch.Tensor  # For each of its tokens.
    capacity: int
    ancestry: torch.Tensor | None


def _store(buffer: torch.Tensor, index: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    """A growing layer joins old and new in the wider dtype. Under autocast, new values are the narrower."""
    if torch.promote_types(buffer.dtype, states.dtype) != buffer.dtype:
        raise Unfit("a state in its cache changes dtype")
    return buffer.index_copy_(2, index, states.to(buffer.dtype))


class FixedLayer:
    """Its buffers cover the last positions of the capacity. Unless it slides, that is all of them."""

    is_compileable = is_initialized = True
    updates = 0
    keys: torch.Tensor
    values: torch.Tensor
    cursor: Cursor

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        slot, _, ancestry = self.cursor
        _, start = self.get_mask_sizes()
        index = slot - start if getattr(self, "is_sliding", False) else slot
        states = _store(self.keys, index, key_states), _store(self.values, index, value_states)
        self.updates += 1
        return states if ancestry is None else tuple(of_ancestors(state, ancestry) for state in states)

    def get_seq_length(self, *args: Any, **kwargs: Any) -> Any:
        if len(self.cursor.slot) > 1:  # The nodes of a tree have lengths of their own.
            return Withheld
        return self.cursor.slot[0] + 1 if self.updates else self.cursor.slot[0]

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self.keys.shape[2], self.cursor.capacity - self.keys.shape[2]

    def get_max_length(self, *args: Any, **kwargs: Any) -> int:
        return self.keys.shape[2]

    get_max_cache_shape = get_max_length


@functools.cache
def _fixed_class(kind: type) -> type:
    return type(kind)(kind.__name__, (FixedLayer, kind), {})


def as_fixed(layer: Any) -> Any:
    """A `FixedLayer` without keys and values, which shares any recurrent state with `layer`."""
    fixed: Any = object.__new__(_fixed_class(type(layer)))  # type: ignore[arg-type]
    if is_recurrent(layer):
        vars(fixed).update({name: member for name, member in vars(layer).items() if name not in _OF_ATTENTION})
    return fixed


def lend(layer: Any, length: Callable[..., int]) -> None:
    """Frees its keys and values while a workspace has them. A model that prepares its inputs may ask for the length."""
    layer.keys = layer.values = None
    layer.get_seq_length = length


def restore(layer: Any, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
    del layer.get_seq_length
    layer.keys, layer.values = keys, values
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = length
