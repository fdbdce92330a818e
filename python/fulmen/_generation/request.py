"""Decides whether the token loop can serve a call of transformers' `_sample` or `_beam_search`."""

import dataclasses
from typing import Any

import torch
from transformers import generation

from fulmen._generation.model_inputs import is_inherited, is_users


@dataclasses.dataclass
class Request:
    tokens: torch.Tensor
    processors: Any
    end_tokens: list[torch.Tensor]
    length_criterion: Any
    other_criteria: list[Any]
    pads: bool  # Whether a finished row gets padding, or goes on with the others.
    config: Any
    streamer: Any
    beams: int
    keeps_cache: bool  # Whether the caller gets to see it.
    nodes: int  # Of each tree of drafts. 0 if it does not speculate.
    assistant: Any = None  # The stand-in of a model that drafts.
    prompt_mask: torch.Tensor | None = None

    @property
    def max_length(self) -> int:
        return max(self.length_criterion.max_length, self.tokens.shape[1] + 1)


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
    # The libraries' hooks add adapters, or collect outputs that were asked for.
    return any(is_users(hook) for table in tables if table for hook in table.values())


def is_plain_model(model: Any, beams: int) -> bool:
    return (
        not (model.training or model._forward_hooks or model._forward_pre_hooks)
        and len(set(getattr(model, "hf_device_map", {}).values())) <= 1
        and is_inherited(model, "_has_unfinished_sequences")
        and (beams == 1 or not hasattr(model, "_reorder_cache"))
        and not _has_users_hooks(model)
    )


def tree_size(model: Any, asked: bool | int) -> int:
    """By default, about as many rows as a product takes while its time still goes into reading the weight."""
    if asked is not True:
        return asked
    return 32 if model.device.type == "cuda" and model.dtype in (torch.bfloat16, torch.float16) else 4


def understand(
    model: Any,
    has_beams: bool,
    /,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: list[Any],
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> Request | None:
    """None if the call needs transformers' own loop."""
    config, beams = generation_config, generation_config.num_beams if has_beams else 1
    lengths = [criterion for criterion in stopping_criteria if type(criterion) is generation.MaxLengthCriteria]
    ends = [criterion for criterion in stopping_criteria if type(criterion) is generation.EosTokenCriteria]
    others = [criterion for criterion in stopping_criteria if not any(criterion is each for each in lengths + ends)]
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    if (
        len(lengths) != 1
        or (pads and config._pad_token_tensor is None)
        or (has_beams and (others or config.low_memory or lengths[0].max_length != config.max_length))
        or not arguments.get("use_cache")
        or synced_gpus
        or config.is_assistant
        or config.output_attentions
        or config.output_hidden_states
        or input_ids.ndim != 2
        or len(input_ids) == 0
        or input_ids.device.type not in ("cpu", "cuda")
        or input_ids.device != model.device
        or not is_plain_model(model, beams)
    ):
        return None
    end_tokens = [criterion.eos_token_id for criterion in ends]
    keeps_cache = bool(config.return_dict_in_generate) or not model._fulmen_makes_cache
    nodes = tree_size(model, model._fulmen_generation.options.speculate) if len(input_ids) == 1 else 0
    return Request(
        input_ids, logits_processor, end_tokens, lengths[0], others, pads, config, streamer, beams, keeps_cache, nodes
    )
