"""The two functions that the token loop compiles. A step reads no values, and changes its buffers in place."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput

from fulmen._generation.caches import PromptCache, StepCache
from fulmen._generation.workspace import Workspace

TAKES_CACHE_POSITION = transformers.__version__.startswith("4.")
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"


class BannedUntil:
    """A logits processor. For each token, `table` has the length that a sequence needs before that token may follow."""

    def __init__(self, table: torch.Tensor, length: torch.Tensor) -> None:
        self.table, self.length = table, length

    def __call__(self, sequences: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.where(self.length < self.table, -math.inf, scores)


class Choice(NamedTuple):
    """How a token comes from logits, and what the caller wants to see of that."""

    processors: Sequence[Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]
    samples: bool
    returns_scores: bool
    returns_logits: bool


def _last_logits(model: Any, cache_position: torch.Tensor, cache: Any, **inputs: Any) -> torch.Tensor:
    inputs[CACHE] = cache
    if TAKES_CACHE_POSITION:
        inputs["cache_position"] = cache_position
    return model(**inputs, use_cache=True, return_dict=True).logits[:, -1].float()


def read_prompt(model: Any, inputs: dict[str, Any]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Returns the logits of the next token, and each layer's keys and values."""
    tokens = inputs["input_ids"]
    length = tokens.shape[1]
    if any(inputs[name].shape != tokens.shape for name in ("attention_mask", "position_ids")):
        raise ValueError("the mask and the positions must have the shape of the tokens")
    cache = PromptCache(length)
    logits = _last_logits(model, torch.arange(length, device=tokens.device), cache, **inputs)
    return logits, cache.states()


def choose_token(workspace: Workspace, choice: Choice, logits: torch.Tensor) -> tuple[Any, Any]:
    """Appends a token to each sequence and readies the next step. Returns the scores and logits that are wanted."""
    scores = logits
    for processor in choice.processors:
        scores = processor(workspace.sequences, scores)
    best = torch.multinomial(scores.softmax(-1), 1).squeeze(1) if choice.samples else scores.argmax(-1)
    chosen = torch.where(workspace.unfinished, best, workspace.padding)
    unfinished = workspace.unfinished & ~workspace.is_end[best]
    goes_on = unfinished.any(0, keepdim=True)

    workspace.sequences.index_copy_(1, workspace.length, chosen[:, None])
    workspace.length.add_(1)
    workspace.chosen.copy_(chosen)
    workspace.unfinished.copy_(unfinished)
    workspace.goes_on.copy_(goes_on)
    # A step that was launched after the end repeats the last one, so it meets no index that eager would not.
    workspace.tokens.copy_(torch.where(goes_on, chosen[:, None], workspace.tokens))
    workspace.position_ids.add_(goes_on)
    workspace.slot.add_(goes_on)
    return scores if choice.returns_scores else None, logits if choice.returns_logits else None


def step(model: Any, workspace: Workspace, choice: Choice, options: dict[str, Any]) -> tuple[Any, Any]:
    capacity = workspace.mask.shape[1]
    is_filled = torch.arange(capacity, device=workspace.mask.device) <= workspace.slot  # Not every decoder is causal.
    logits = _last_logits(
        model,
        workspace.slot,
        StepCache(workspace.states, workspace.slot, capacity),
        input_ids=workspace.tokens,
        attention_mask=workspace.mask * is_filled,
        position_ids=workspace.position_ids,
        **options,
    )
    return choose_token(workspace, choice, logits)
