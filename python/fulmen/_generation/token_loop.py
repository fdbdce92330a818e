"""Greedy search and sampling, in which the host only launches one compiled step for each token."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.utils import ModelOutput

from fulmen._generation.progress import Progress
from fulmen._generation.request import Bans, Request
from fulmen._generation.state import GenerationState
from fulmen._generation.steps import CACHE, BannedUntil, Choice, choose_token, read_prompt, step
from fulmen._generation.workspace import Layout, Workspace, capacity_for
from fulmen._marks import mark_dynamic

# `max_new_tokens` is often far more than is used, so the buffers grow, by at least this many tokens at a time.
# On a GPU each size costs a CUDA graph, and on the CPU attention reads the empty part too.
_ROOM = {"cpu": 32, "cuda": 1024}


class HandOver(NamedTuple):
    """transformers' loop is to go on. If there is a `first_output`, that stands for its first call of the model."""

    first_output: Callable[[], Any] | None = None


def _prompt_inputs(request: Request) -> dict[str, Any]:
    given = {"input_ids": request.tokens, "attention_mask": request.mask, "position_ids": request.position_ids}
    return request.options | {
        name: mark_dynamic(tensor.to(torch.int64, copy=True, memory_format=torch.contiguous_format))
        for name, tensor in given.items()
    }


def _layout(logits: torch.Tensor, states: list[torch.Tensor], length: int) -> Layout:
    return Layout(
        batch=logits.shape[0],
        capacity=capacity_for(length),
        vocabulary=logits.shape[1],
        states=tuple((state.shape[1], state.shape[3], state.dtype) for state in states),
        device=logits.device,
        stream=torch.cuda.current_stream(logits.device).cuda_stream if logits.is_cuda else 0,
        is_inference=torch.is_inference_mode_enabled(),
    )


def _among(tokens: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A flag for each token of the vocabulary. `tokens` may lie outside it."""
    return torch.isin(torch.arange(layout.vocabulary, device=layout.device), tokens.to(layout.device))


def _start(workspace: Workspace, request: Request, states: list[torch.Tensor]) -> None:
    """Leaves the workspace as if a step had just read the prompt's last token."""
    length = request.tokens.shape[1]
    workspace.fill(request.tokens, request.mask, states)
    workspace.tokens.copy_(request.tokens[:, -1:])
    workspace.position_ids.copy_(request.last_position_ids)
    workspace.slot.fill_(length - 1)
    workspace.length.fill_(length)
    workspace.unfinished.fill_(True)
    workspace.is_end.fill_(False)
    for tokens in request.end_tokens:
        workspace.is_end |= _among(tokens, workspace.layout)
        workspace.padding.copy_(request.config._pad_token_tensor)


def _choice(workspace: Workspace, request: Request) -> Choice:
    processors: list[Any] = []
    for processor in request.processors:
        if isinstance(processor, Bans):
            table = workspace.ban_table(sum(isinstance(earlier, BannedUntil) for earlier in processors)).zero_()
            for tokens, length in sorted(processor.until, key=lambda ban: ban[1]):
                table.masked_fill_(_among(tokens, workspace.layout), length)
            processor = BannedUntil(table, workspace.length)
        processors.append(processor)
    config = request.config
    returns = (bool(config.return_dict_in_generate and flag) for flag in (config.output_scores, config.output_logits))
    return Choice(processors, bool(config.do_sample), *returns)


def _filled_cache(request: Request, states: list[torch.Tensor], length: int) -> dict[str, Any]:
    positions = {"cache_position": torch.arange(length, device=states[0].device)}
    for layer in range(len(states) // 2):
        keys, values = (state[:, :, :length].clone() for state in states[2 * layer : 2 * layer + 2])
        request.cache.update(keys, values, layer, positions)
    return {CACHE: request.cache}


def _prompt_output(request: Request, logits: torch.Tensor, states: list[torch.Tensor]) -> Any:
    return ModelOutput(logits=logits[:, None], **_filled_cache(request, states, request.tokens.shape[1]))


def _result(workspace: Workspace, request: Request, choice: Choice, extras: list[tuple[Any, Any]]) -> Any:
    length = request.tokens.shape[1] + len(extras)
    sequences = workspace.sequences[:, :length].clone(memory_format=torch.contiguous_format)
    if length - 1 > (request.length_criterion.max_position_embeddings or length):
        request.length_criterion(sequences[:, :-1], None)  # For its warning.
    if not request.config.return_dict_in_generate:
        return sequences
    scores, logits = zip(*extras, strict=True)
    return GenerateDecoderOnlyOutput(
        sequences=sequences,
        scores=scores if choice.returns_scores else None,
        logits=logits if choice.returns_logits else None,
        **_filled_cache(request, workspace.states, length - 1),
    )


def generate(generation: GenerationState, model: Any, request: Request) -> Any:
    """Gives a `HandOver` if the prompt shows that the model has side effects, or uses its cache in some other way."""
    prompt_length, max_length = request.tokens.shape[1], request.length_criterion.max_length
    max_length = max(max_length, prompt_length + 1)
    compiled = generation.compiled(read_prompt)
    logits, states = compiled(model, _prompt_inputs(request))
    if len(states) < 2 * max(len(request.cache.layers), 1):
        return HandOver()
    if not compiled._last_stages or any(stage.has_side_effects for stage in compiled._last_stages):
        return HandOver(functools.partial(_prompt_output, request, logits, states))
    room = _ROOM[logits.device.type]
    workspace = generation.workspaces.take(_layout(logits, states, min(max_length, prompt_length + room)))
    try:
        _start(workspace, request, states)
        del states
        choice = _choice(workspace, request)
        progress = Progress(logits.device, request.streamer, choice.samples)
        extras = [choose_token(workspace, choice, logits)]
        progress.note_step(workspace)
        # transformers has a mixture of experts use other kernels for single tokens.
        with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
            for length in range(prompt_length + 1, max_length):
                if progress.has_ended:
                    break
                if length == workspace.layout.capacity:
                    layout = workspace.layout._replace(capacity=capacity_for(min(max_length, length + room)))
                    smaller, workspace = workspace, generation.workspaces.take(layout)
                    workspace.take_over(smaller)
                    generation.workspaces.give_back(smaller)
                    del smaller
                    choice = _choice(workspace, request)
                compiled_step = generation.compiled(step, is_step=True)
                extras.append(compiled_step(model, workspace, choice, request.options))
                progress.note_step(workspace)
        progress.finish()
        if request.streamer is not None:
            request.streamer.end()
        return _result(workspace, request, choice, extras[: progress.steps])
    finally:
        generation.workspaces.give_back(workspace)
