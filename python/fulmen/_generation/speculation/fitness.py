"""Which models can read a tree: those that learn a token's place from its position and the mask alone."""

from typing import Any

import torch

from fulmen._generation import fixed_cache
from fulmen._generation.cache_loan import CacheLoan
from fulmen._generation.fixed_inputs import FULL, SLIDING, Windows
from fulmen._generation.structure import Unfit


def windows_of(model: Any, loan: CacheLoan) -> Windows:
    """The tree's masks replace the model's, so they must show what its configuration and its cache both would."""
    if loan.needs_host or loan.is_recurrent or not any("position_ids" in name for name in loan.form.position_names):
        raise Unfit("it needs more than a position for each token")
    config = model.config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None)
    kinds = getattr(config, "layer_types", None) or [SLIDING if window else FULL] * len(loan.layers)
    by_kind = {FULL: None, SLIDING: window}
    if (
        loan.form.mask_name is None
        or getattr(config, "attention_chunk_size", None)
        or not set(kinds).issubset(by_kind)
        or [by_kind[kind] for kind in kinds[: len(loan.layers)]] != list(map(fixed_cache.window_of, loan.layers))
    ):
        raise Unfit("its layers see other keys than all, or those in one window")
    return tuple((kind, by_kind[kind]) for kind in sorted(set(kinds)))


def position_limit(model: Any) -> int:
    return getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or 2**31


def rescales_by_furthest_position(model: torch.nn.Module) -> bool:
    """Then a draft would change the rotary embedding of the tokens before it."""
    kinds = {str(vars(module).get("rope_type")) for module in model.modules()}
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)
