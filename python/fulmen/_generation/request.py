"""Decides whether the token loop can serve a call of transformers' `_sample`, and puts it in the loop's terms."""

import dataclasses
import inspect
from typing import Any

import torch
import transformers
from transformers import cache_utils, generation

from fulmen._generation.steps import CACHE, TAKES_CACHE_POSITION

_FOREVER = 2**31 - 1
_LIBRARIES = ("fulmen", "transformers")  # Their hooks add adapters, or collect outputs that were asked for.
# Sliding layers keep every position here, which may cost this many tokens or twice the window.
_LONGEST_PAST_A_WINDOW = 8192


def _classes(module: Any, names: str) -> tuple[type, ...]:
    return tuple(getattr(module, name) for name in names.split() if hasattr(module, name))


_SCORE_PROCESSORS = _classes(
    generation,
    "TemperatureLogitsWarper TopKLogitsWarper TopPLogitsWarper MinPLogitsWarper TypicalLogitsWarper "
    "EpsilonLogitsWarper InfNanRemoveLogitsProcessor LogitNormalization",
)
_PLAIN_CACHES = _classes(cache_utils, "DynamicCache StaticCache SlidingWindowCache HybridCache")
_PLAIN_LAYERS = _classes(
    cache_utils, "DynamicLayer DynamicSlidingWindowLayer StaticLayer StaticSlidingWindowLayer SlidingWindowLayer"
)
# The loop does the work of these, so a model must not have its own.
_REPLACED_METHODS = (
    "prepare_inputs_for_generation",
    "create_masks_for_generate",
    "_update_model_kwargs_for_generation",
    "_get_initial_cache_position",
    "_has_unfinished_sequences",
    "_prefill",
)


@dataclasses.dataclass
class Bans:
    """Sets of tokens, each with the length that a sequence needs before they may follow."""

    until: list[tuple[torch.Tensor, int]]


@dataclasses.dataclass
class Request:
    tokens: torch.Tensor
    mask: torch.Tensor
    position_ids: torch.Tensor
    last_position_ids: torch.Tensor  # The first new token's are one more.
    options: dict[str, Any]  # Further arguments of the model.
    processors: list[Any]
    end_tokens: list[torch.Tensor]
    length_criterion: Any
    config: Any
    cache: Any  # Empty, and filled only if it is returned.
    streamer: Any


def _ban(processor: Any) -> tuple[torch.Tensor, int] | None:
    kind = type(processor)
    if kind is generation.MinLengthLogitsProcessor:
        return processor.eos_token_id, processor.min_length
    if kind is generation.MinNewTokensLengthLogitsProcessor:
        return processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens
    return (processor.suppress_tokens, _FOREVER) if kind is generation.SuppressTokensLogitsProcessor else None


def _is_plain_penalty(processor: Any, prompt_length: int) -> bool:
    """One that leaves out nothing, or less than the whole prompt of each row."""
    if type(processor) is not generation.RepetitionPenaltyLogitsProcessor:
        return False
    ignored = processor.prompt_ignore_length
    return bool(ignored.max() < prompt_length) if isinstance(ignored, torch.Tensor) else not ignored


def _processors(given: list[Any], prompt_length: int) -> list[Any] | None:
    processors: list[Any] = []
    for processor in given:
        if ban := _ban(processor):
            if not (processors and isinstance(processors[-1], Bans)):
                processors.append(Bans([]))
            processors[-1].until.append((ban[0], min(ban[1], _FOREVER)))
        elif type(processor) in _SCORE_PROCESSORS or _is_plain_penalty(processor, prompt_length):
            processors.append(processor)
        else:
            return None
    return processors


def _is_inherited(model: Any, name: str) -> bool:
    method = getattr(model, name, None)
    return getattr(method, "__func__", method) is getattr(transformers.GenerationMixin, name, None)


def _is_users(function: Any) -> bool:
    return str(getattr(function, "__module__", None)).partition(".")[0] not in _LIBRARIES


def _has_users_hooks(model: Any) -> bool:
    """They would see the loop's buffers, a cache with empty places, and on a GPU a step after the end."""
    registry = torch.nn.modules.module
    tables = [registry._global_forward_hooks, registry._global_forward_pre_hooks]
    pending, seen = [model], {id(model), id(None)}
    for module in pending:  # `model.modules()` takes several times as long, since it builds their names.
        tables += module._forward_hooks, module._forward_pre_hooks
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return any(_is_users(hook) for table in tables if table for hook in table.values())


def _is_plain_decoder(model: Any) -> bool:
    return (
        model._can_compile_fullgraph  # transformers' word that it works with a cache of fixed size.
        and not (model.config.is_encoder_decoder or model.training or model._forward_hooks or model._forward_pre_hooks)
        and model.config._attn_implementation in ("sdpa", "eager")
        and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
        and all(_is_inherited(model, name) for name in _REPLACED_METHODS)
        and not _has_users_hooks(model)
    )


def _is_plain_cache(cache: Any, model: Any, max_length: int) -> bool:
    window = getattr(model.config.get_text_config(), "sliding_window", None)
    return (
        type(cache) in _PLAIN_CACHES
        and not getattr(cache, "offloading", False)
        and all(type(layer) in _PLAIN_LAYERS for layer in cache.layers)
        and not (window and max_length > max(2 * window, _LONGEST_PAST_A_WINDOW))
    )


def _positions(model: Any, mask: torch.Tensor, given: Any) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Those of the prompt, and those that the new tokens count on from."""
    if not TAKES_CACHE_POSITION:
        return (given, given[:, -1:]) if given is not None and given.shape == mask.shape else None
    if given is not None or "position_ids" not in inspect.signature(model.forward).parameters:
        return None
    counted = mask.long().cumsum(-1) - 1
    return counted.masked_fill(mask == 0, 1), counted[:, -1:]


def understand(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: list[Any],
    stopping_criteria: list[Any],
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    *,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    use_cache: bool = False,
    **options: Any,
) -> Request | None:
    """None if the call needs transformers' own loop."""
    config, cache = generation_config, options.pop(CACHE, None)
    if attention_mask is None and hasattr(config, "_mask_length"):  # transformers has dropped a mask of ones.
        attention_mask = torch.ones_like(input_ids)
    lengths = [criterion for criterion in stopping_criteria if type(criterion) is generation.MaxLengthCriteria]
    ends = [criterion.eos_token_id for criterion in stopping_criteria if type(criterion) is generation.EosTokenCriteria]
    processors = _processors(logits_processor, input_ids.shape[-1])
    if (
        processors is None
        or len(lengths) != 1
        or len(ends) + 1 != len(stopping_criteria)
        or (ends and config._pad_token_tensor is None)
        or not use_cache
        or synced_gpus
        or config.is_assistant
        or config.prefill_chunk_size is not None
        or config.output_attentions
        or config.output_hidden_states
        or not all(name == "logits_to_keep" and type(value) is int for name, value in options.items())
        or attention_mask is None
        or attention_mask.shape != input_ids.shape
        or input_ids.numel() == 0
        or input_ids.device.type not in ("cpu", "cuda")
        or not input_ids.device == attention_mask.device == model.device
        or not _is_plain_decoder(model)
        or not _is_plain_cache(cache, model, lengths[0].max_length)
    ):
        return None
    positions = _positions(model, attention_mask, position_ids)
    if positions is None:
        return None
    return Request(
        input_ids, attention_mask, *positions, options, processors, ends, lengths[0], config, cache, streamer
    )
