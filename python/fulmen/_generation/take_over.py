"""Lets transformers read the prompt in its own way, and then takes the loop over the new tokens from it."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import cache_utils, generation

from fulmen._generation import fixed_cache, rehearsal
from fulmen._generation.lengths import cache_in, cache_name
from fulmen._generation.model_inputs import CACHE, is_inherited, read_prompt
from fulmen._generation.request import Request, understand
from fulmen._generation.speculation import assisted
from fulmen._generation.token_loop import TokenLoop


def _dynamic_cache(config: Any) -> Any:
    new = functools.partial(cache_utils.DynamicCache, config=config.get_text_config(decoder=True))
    return cache_utils.EncoderDecoderCache(new(), new()) if config.is_encoder_decoder else new()


def _output(model: Any, request: Request, fields: dict[str, Any], cache: Any) -> Any:
    if not request.config.return_dict_in_generate:
        return fields["sequences"]
    side = "EncoderDecoder" if model.config.is_encoder_decoder else "DecoderOnly"
    kind = getattr(generation, f"Generate{'Beam' if request.beams > 1 else ''}{side}Output")
    return kind(**fields, **{CACHE: cache})


def search(
    stand_in: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], stand_in_for: Callable[..., Any]
) -> Any:
    """In place of the model's method `name`, which is `_sample` or `_beam_search`."""
    theirs = functools.partial(getattr(type(stand_in._fulmen_model), name), stand_in, *args)
    request = _request(stand_in, name, args, kwargs, stand_in_for)
    return theirs(**kwargs) if request is None else _run(stand_in, request, theirs, kwargs)


def assist(stand_in: Any, args: tuple[Any, ...], kwargs: dict[str, Any], stand_in_for: Callable[..., Any]) -> Any:
    """In place of the model's `_assisted_decoding`. Greedy tokens are those of `_sample`, whoever drafts."""
    kind, name = type(stand_in._fulmen_model), "_assisted_decoding"
    plain = {key: value for key, value in kwargs.items() if key not in assisted.ARGUMENTS}
    request = _request(stand_in, "_sample", args, plain, stand_in_for) if is_inherited(stand_in, name) else None
    if request is None or not assisted.adapt(request, stand_in, kwargs):
        return getattr(kind, name)(stand_in, *args, **kwargs)
    return _run(stand_in, request, functools.partial(kind._sample, stand_in, *args), plain)


def _request(
    stand_in: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], stand_in_for: Callable[..., Any]
) -> Request | None:
    if stand_in._fulmen_reads_prompt or not is_inherited(stand_in, name):
        return None
    has_beams = name == "_beam_search"
    request = understand(stand_in, has_beams, *args, **kwargs)
    return request if request is not None and rehearsal.agrees(stand_in, has_beams, stand_in_for) else None


def _run(stand_in: Any, request: Request, theirs: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    # The loop has buffers of its own, so a static cache would only cost memory and compilations.
    asked_for = cache_in(kwargs)
    is_replaced = stand_in._fulmen_makes_cache and fixed_cache.is_static(asked_for, request.keeps_cache)
    if is_replaced:
        kwargs = kwargs | {cache_name(kwargs): _dynamic_cache(stand_in.config)}
    inputs, output = read_prompt(stand_in, lambda: theirs(**kwargs))
    if inputs is None:
        return output
    logits = output.logits[:, -1].to(request.tokens.device, copy=True)
    del output
    fields = TokenLoop(stand_in, request, inputs, logits.shape[1]).run(logits)
    if is_replaced and request.keeps_cache:
        fixed_cache.fill_static(asked_for, inputs.cache)
    return _output(stand_in, request, fields, asked_for if is_replaced else inputs.cache)
