"""Finds out whether the token loop does what the installed transformers does, by running both on a toy model."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.utils import ModelOutput

from fulmen._function import Options
from fulmen._generation.lengths import cache_in, cache_name
from fulmen._generation.state import GenerationState

_VOCABULARY = 11
_COMMON = {
    "eos_token_id": [3, 7],
    "pad_token_id": 1,
    "max_new_tokens": 7,
    "min_new_tokens": 2,
    "repetition_penalty": 1.5,
}
_COMMON |= {"return_dict_in_generate": True, "output_scores": True}
_OUTGROWS_BUFFERS = {"min_new_tokens": 35, "max_new_tokens": 38}
_SETTINGS: dict[bool, list[dict[str, Any]]] = {
    False: [{"do_sample": False} | _OUTGROWS_BUFFERS, {"do_sample": True, "top_k": 6, "top_p": 0.9}],
    True: [{"num_beams": 2, "length_penalty": 0.7}, {"num_beams": 2, "do_sample": True, "early_stopping": True}],
}


class _Toy(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Its logits depend on every token that the mask shows, and on its position."""

    _can_compile_fullgraph = True

    def __init__(self) -> None:
        super().__init__(transformers.PretrainedConfig(vocab_size=_VOCABULARY, num_hidden_layers=1))
        self.rates = torch.nn.Parameter(torch.linspace(0.3, 2.9, _VOCABULARY, dtype=torch.float32))

    def forward(self, input_ids: Any, attention_mask: Any = None, position_ids: Any = None, **kwargs: Any) -> Any:
        states = (input_ids * (position_ids + 1)).float()[:, None, :, None]
        keys, _ = cache_in(kwargs).update(states, states, 0)
        seen = (keys[:, 0, :, 0] * attention_mask).sum(-1)
        return ModelOutput(
            logits=2 * (seen[:, None, None] * self.rates).sin(), **{cache_name(kwargs): cache_in(kwargs)}
        )


class _Uncompiled(GenerationState):
    def compiled(self, fn: Callable[..., Any], runs_model: bool = True, **changes: Any) -> Callable[..., Any]:
        return fn


def _luck(weights: torch.Tensor) -> torch.Tensor:
    return 2 + torch.arange(weights.shape[-1]).sin()


class _WithoutChance(torch.overrides.TorchFunctionMode):
    """Sampling must leave the generator alone, which other threads may be using."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.exponential_:
            return args[0].copy_(1 / _luck(args[0]))
        if func is not torch.multinomial:
            return func(*args, **(kwargs or {}))
        weights, count = list(args) + list((kwargs or {}).values())
        return (weights * _luck(weights)).topk(count).indices


def _outcome(model: Any, settings: dict[str, Any]) -> Any:
    tokens = torch.tensor([[1, 1, 4, 9], [2, 8, 5, 6]]).repeat_interleave(24, 1)
    output = model.generate(tokens, attention_mask=(tokens != 1).long(), **_COMMON | settings)
    return type(output), {name: value for name, value in output.items() if name != cache_name(output)}


@functools.cache
def _rehearse(has_beams: bool, stand_in_for: Callable[..., Any]) -> bool:
    try:
        with torch.device("cpu"), _WithoutChance():
            toy = _Toy().eval()
            stand_in = stand_in_for(toy, _Uncompiled(Options((), False, False, 0)))
            for settings in _SETTINGS[has_beams]:
                (kind, got), (wanted_kind, wanted) = (_outcome(model, settings) for model in (stand_in, toy))
                if kind is not wanted_kind or got.keys() != wanted.keys():
                    return False
                for name, value in got.items():
                    mine, theirs = (torch.stack(x) if isinstance(x, tuple) else x for x in (value, wanted[name]))
                    if mine.shape != theirs.shape or not torch.allclose(mine, theirs):
                        return False
    except Exception:  # Whatever has changed, transformers' own loop still works.
        return False
    return True


def agrees(stand_in: Any, has_beams: bool, stand_in_for: Callable[..., Any]) -> bool:
    return isinstance(stand_in, _Toy) or _rehearse(has_beams, stand_in_for)
