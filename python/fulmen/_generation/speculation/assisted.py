"""Which calls of transformers' assisted decoding the token loop serves."""

from typing import Any

import torch
import transformers

from fulmen._generation import fixed_cache, processors
from fulmen._generation.lengths import cache_in
from fulmen._generation.model_inputs import attends_under_masks, is_made_for_fixed_caches
from fulmen._generation.request import Request, is_plain_model, tree_size

ARGUMENTS = ("inputs_tensor", "assistant_model", "assistant_tokenizer", "tokenizer")  # That `_sample` does not take.
_OTHER_DRAFTERS = ("assistant_early_exit", "assistant_ensemble_weight", "use_mtp", "speculation_type")


class _InChunks:
    """Assisted decoding gives a streamer a row of tokens for each sequence."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self.end = streamer, streamer.end

    def put(self, tokens: torch.Tensor) -> None:
        self._streamer.put(tokens[:, None])


def _can_draft(assistant: Any, model: Any) -> bool:
    return (
        isinstance(assistant, transformers.PreTrainedModel)
        and assistant.device == model.device
        and attends_under_masks(assistant)
        and is_made_for_fixed_caches(assistant)
        and is_plain_model(assistant, beams=1)
        and not (assistant.config.is_encoder_decoder or model.config.is_encoder_decoder)
    )


def adapt(request: Request, model: Any, arguments: dict[str, Any]) -> bool:
    """False if transformers would draw other random numbers, show users' code its drafts, or raise."""
    config, length = request.config, request.tokens.shape[1]
    if (
        config.do_sample
        or config.output_scores
        or config.output_logits
        or config.cache_implementation not in (None, "dynamic")
        or any(
            getattr(config, name, None) is not None and getattr(config, name) is not False for name in _OTHER_DRAFTERS
        )
        or len(request.tokens) != 1
        or request.other_criteria
        or processors.for_steps(request.processors, length) is None
        or not fixed_cache.is_dynamic(cache_in(arguments))
        or "candidate_generator" in arguments  # Older versions have made it already.
        or arguments.get("assistant_tokenizer") is not None
    ):
        return False
    if config.prompt_lookup_num_tokens is None:
        given = arguments.get("assistant_model")
        request.assistant = model._fulmen_generation.stand_in(getattr(given, "_model", given))
        request.prompt_mask = arguments.get("attention_mask")
        covers_prompt = request.prompt_mask is None or request.prompt_mask.shape == request.tokens.shape
        if not (covers_prompt and _can_draft(request.assistant, model)):
            return False
    elif config.prompt_lookup_num_tokens <= 0 or (config.max_matching_ngram_size or 2) <= 0:
        return False
    request.nodes = request.nodes or tree_size(model, True)
    request.streamer = request.streamer if request.streamer is None else _InChunks(request.streamer)
    return True
