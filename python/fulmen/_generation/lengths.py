"""Tells the compiler which sizes of a forward pass's arguments are lengths, so that it need not see them change."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fulmen._pytorch.symbols import MARKS

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # By the version of transformers, and the model.
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
_LENGTH_DIMS = {"cache_position": 0} | {prefix + name: 1 for name in _BY_TOKEN for prefix in ("", "decoder_")}


def cache_name(kwargs: Mapping[str, Any]) -> str:
    return next((name for name in _CACHE_NAMES if kwargs.get(name) is not None), _CACHE_NAMES[0])


def cache_in(kwargs: Mapping[str, Any]) -> Any:
    return kwargs.get(cache_name(kwargs))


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
                rank = getattr(tensor, "ndim", 0)
                yield tensor, 2 if rank == 4 or (rank == 3 and name.endswith("position_ids")) else _LENGTH_DIMS[name]
    yield getattr(kwargs.get("encoder_outputs"), "last_hidden_state", None), 1
    yield from _cached(cache_in(kwargs))


def grows_by_token(kwargs: Mapping[str, Any]) -> bool:
    """Whether this call has sizes that no other step of the same `generate` has."""
    states = (state for state, _ in _cached(cache_in(kwargs)))
    return kwargs.get("use_cache") is False or any(getattr(state, "ndim", 0) == 4 for state in states)


def relate_lengths(kwargs: Mapping[str, Any]) -> bool:
    """Whether the cache and the new tokens add up to the mask. Asking that in compiled code joins their symbols."""
    tokens: Any = kwargs.get("input_ids")
    mask: Any = kwargs.get("attention_mask")
    if getattr(tokens, "ndim", 0) != 2 or getattr(mask, "ndim", 0) != 2:
        return False
    positions: Any = kwargs.get("position_ids")
    if len(mask) != len(tokens) or (positions is not None and positions.shape[-2:] != tokens.shape):
        return False
    if cache_in(kwargs) is not None and not grows_by_token(kwargs):
        return bool(mask.shape[1] == tokens.shape[1])
    states = (state for state, _ in _cached(cache_in(kwargs)) if getattr(state, "ndim", 0) == 4)
    return all(state.shape[2] + tokens.shape[1] == mask.shape[1] for state in states)


@contextlib.contextmanager
def lengths_marked(kwargs: Mapping[str, Any], with_batch: bool) -> Iterator[None]:
    """The marks come off again, since the tensors may be the user's."""
    marked = []
    try:
        for tensor, dim in _lengths(kwargs):
            if isinstance(tensor, torch.Tensor) and dim < tensor.ndim and MARKS not in vars(tensor):
                marked.append(tensor)
                has_batch = with_batch and dim == 1 and tensor.shape[1] > 1 and "encoder_outputs" not in kwargs
                vars(tensor)[MARKS] = dict.fromkeys((0, 1) if has_batch else (dim,), (2, None))
        yield
    finally:
        for tensor in marked:
            vars(tensor).pop(MARKS, None)
