"""Which logits processors can be part of a compiled step, where sequences are padded and their length is a tensor."""

import dataclasses
from typing import Any

import torch
from transformers import generation

from fulmen._generation.nucleus import Nucleus
from fulmen._generation.search import Processor, Search

_FOREVER = 2**31 - 1
_OF_SCORES_ALONE = (
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.MinPLogitsWarper,
    generation.TypicalLogitsWarper,
    generation.EpsilonLogitsWarper,
    generation.InfNanRemoveLogitsProcessor,
    generation.LogitNormalization,
)


@dataclasses.dataclass
class _Bans:
    """Sets of tokens, each with the length that a sequence needs before they may follow."""

    until: list[tuple[torch.Tensor, int]]


def _ban(processor: Any) -> tuple[torch.Tensor, int] | None:
    kind = type(processor)
    if kind is generation.MinLengthLogitsProcessor:
        return processor.eos_token_id, processor.min_length
    if kind is generation.MinNewTokensLengthLogitsProcessor:
        return processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens
    return (processor.suppress_tokens, _FOREVER) if kind is generation.SuppressTokensLogitsProcessor else None


def _skips_by_row(penalty: Any) -> bool:
    return isinstance(penalty.prompt_ignore_length, torch.Tensor)


class _PenaltyAfterPadding:
    """transformers' own form assigns to itself, which a step may not. A row's last token counts anyway."""

    def __init__(self, penalty: Any) -> None:
        self.skipped = penalty.prompt_ignore_length[:, None]
        self.plain = generation.RepetitionPenaltyLogitsProcessor(penalty.penalty)

    def __call__(self, sequences: torch.Tensor, scores: torch.Tensor) -> Any:
        is_skipped = torch.arange(sequences.shape[1], device=sequences.device) < self.skipped.to(sequences.device)
        return self.plain(torch.where(is_skipped, sequences[:, -1:], sequences), scores)


def _is_plain_penalty(processor: Any, prompt_length: int) -> bool:
    """One that leaves out no more than the prompt."""
    if type(processor) is not generation.RepetitionPenaltyLogitsProcessor:
        return False
    ignored = processor.prompt_ignore_length
    return bool(ignored.max() < prompt_length) if _skips_by_row(processor) else not ignored


def _acts_on_first_token_alone(processor: Any, prompt_length: int) -> bool:
    if type(processor) is generation.SuppressTokensAtBeginLogitsProcessor:
        return bool(processor.begin_index <= prompt_length)
    return type(processor) is generation.ForcedBOSTokenLogitsProcessor and prompt_length >= 1


def for_steps(given: list[Any], prompt_length: int) -> list[Any] | None:
    """Those for the tokens after the first. None if one of them must see the sequences as they are."""
    processors: list[Any] = []
    for processor in given:
        if ban := _ban(processor):
            if not (processors and isinstance(processors[-1], _Bans)):
                processors.append(_Bans([]))
            processors[-1].until.append((ban[0], min(ban[1], _FOREVER)))
        elif type(processor) is generation.TopPLogitsWarper and processor.min_tokens_to_keep == 1:
            processors.append(Nucleus(processor))
        elif type(processor) in _OF_SCORES_ALONE:
            processors.append(processor)
        elif _is_plain_penalty(processor, prompt_length):
            processors.append(_PenaltyAfterPadding(processor) if _skips_by_row(processor) else processor)
        elif not _acts_on_first_token_alone(processor, prompt_length):
            return None
    return processors


def bound_to(search: Search, processors: list[Any]) -> list[Processor]:
    bans = iter(range(len(processors)))
    return [search.banning(next(bans), each.until) if isinstance(each, _Bans) else each for each in processors]
