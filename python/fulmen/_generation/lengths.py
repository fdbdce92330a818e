"""Tells the compiler which sizes of a forward pass's arguments are lengths, so that it need not see them change."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fulmen._pytorch.symbols import MARKS

_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
_LENGTH_DIMS = {"cache_position": 0} | {prefix + name: 1 for name in _BY_TOKEN for prefix in ("", "decoder_")}


def cache_in(kwargs: Mapping[str, Any]) -> Any:
    """transformers has renamed that argument."""
    return kwargs.get("cache", kwargs.get("past_key_values"))


def _cached(cache: Any) -> Iterator[tuple[Any, int]]:
    for part in ("self_attention_cache", "cross_attention_cache"):
        if hasattr(cache, part):
            yield from _cached(getattr(cache, part))
    for layer in getattr(cache, "layers", ()):
        if not getattr(layer, "is_compileable", True):
            yield from ((getattr(layer, name, None), 2) for name in ("keys", "values"))


def _lengths(kwargs: Mapping[str, Any]) -> Iterator[tuple[Any, int]]:
    for name, value in kwargs.items():
        if name in _LENGTH_DIMS:
            for tensor in value.values() if isinstance(value, dict) else (value,):
                yield tensor, 2 if getattr(tensor, "ndim", 0) == 4 else _LENGTH_DIMS[name]
    yield getattr(kwargs.get("encoder_outputs"), "last_hidden_state", None), 1
    yield from _cached(cache_in(kwargs))


def relate_lengths(kwargs: Mapping[str, Any]) -> bool:
    """Whether the cache and the new tokens add up to the mask. Asking that in compiled code joins their symbols."""
    tokens: Any = kwargs.get("input_ids")
    mask: Any = kwargs.get("attention_mask")
    if getattr(tokens, "ndim", 0) != 2 or getattr(mask, "ndim", 0) != 2:
        return False
    states = (state for state, _ in _cached(cache_in(kwargs)) if getattr(state, "ndim", 0) == 4)
    return all(state.shape[2] + tokens.shape[1] == mask.shape[1] for state in states)


@contextlib.contextmanager
def lengths_marked(kwargs: Mapping[str, Any]) -> Iterator[None]:
    """The marks come off again, since the tensors may be the user's."""
    marked = []
    try:
        for tensor, dim in _lengths(kwargs):
            if isinstance(tensor, torch.Tensor) and dim < tensor.ndim and MARKS not in vars(tensor):
                marked.append(tensor)
                vars(tensor)[MARKS] = {dim: (2, None)}
        yield
    finally:
        for tensor in marked:
            vars(tensor).pop(MARKS, None)
