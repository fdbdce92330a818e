"""The object that transformers' `generate` gets as `self`: the model's own state, under a class that runs compiled."""

import functools
from typing import Any

from fulmen._generation.lengths import cache_in, grows_by_token, lengths_marked, relate_lengths
from fulmen._generation.state import GROWING, GenerationState, PromptRead

# What transformers and peft store on a model while it generates. As slots, they stay off the user's model.
_DIVERTED = ("_cache", "_previous_max_cache_length", "prepare_inputs_for_generation")


def forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    relate_lengths(kwargs)
    return model(*args, **kwargs)


def forward_on_growing_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return forward(model, args, kwargs)


def encode(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return encoder(*args, **kwargs)


class _Methods:
    """Copied into a subclass of the model's class."""

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._fulmen_entry is forward and not self._fulmen_reads_prompt and grows_by_token(kwargs):
            compiled = self._fulmen_generation.compiled(forward_on_growing_inputs, **GROWING)
        else:
            compiled = self._fulmen_generation.compiled(self._fulmen_entry)
        with lengths_marked(kwargs, with_batch=self._fulmen_reads_prompt):
            return compiled(self._fulmen_model, args, kwargs)

    def get_encoder(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        encoder = self._fulmen_model.get_encoder(*args, **kwargs)
        return self._fulmen_generation.stand_in(encoder, encode)

    # Either of these two keeps transformers from calling torch.compile.
    def _valid_auto_compile_criteria(self: Any, /, *args: Any, **kwargs: Any) -> bool:
        return False

    def get_compiled_call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self


class _TokenLoopMethods:
    def _prepare_cache_for_generation(self: Any, config: Any, model_kwargs: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._fulmen_makes_cache = cache_in(model_kwargs) is None
        return type(self._fulmen_model)._prepare_cache_for_generation(self, config, model_kwargs, *args, **kwargs)

    def _update_model_kwargs_for_generation(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Each of transformers' loops first calls this once it has read the prompt."""
        if self._fulmen_reads_prompt:
            raise PromptRead(*args)
        return type(self._fulmen_model)._update_model_kwargs_for_generation(self, *args, **kwargs)

    def _sample(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from fulmen._generation.take_over import search

        return search(self, "_sample", args, kwargs, stand_in_for)

    def _beam_search(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from fulmen._generation.take_over import search

        return search(self, "_beam_search", args, kwargs, stand_in_for)

    def _assisted_decoding(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from fulmen._generation.take_over import assist

        return assist(self, args, kwargs, stand_in_for)


@functools.lru_cache(maxsize=64)
def _subclass(base: type) -> type:
    """It has the name of its base, by which transformers recognises some models."""
    namespace = {
        name: method
        for source in (_Methods, _TokenLoopMethods)
        for name, method in vars(source).items()
        if callable(method) and hasattr(base, name)
    }
    slots = (*(f"_fulmen_{x}" for x in ("model", "generation", "entry", "makes_cache", "reads_prompt")), *_DIVERTED)
    return type(base.__name__, (base,), {**namespace, "__slots__": slots, "__module__": base.__module__})


def stand_in_for(model: Any, generation: GenerationState, entry: Any = forward) -> Any:
    """Calling it calls `entry`, compiled, on `model`."""
    stand_in: Any = object.__new__(_subclass(type(model)))  # type: ignore[arg-type]
    attributes = {
        "__dict__": vars(model),
        "_fulmen_model": model,
        "_fulmen_generation": generation,
        "_fulmen_entry": entry,
        "_fulmen_makes_cache": False,
        "_fulmen_reads_prompt": False,
        "prepare_inputs_for_generation": getattr(model, "prepare_inputs_for_generation", None),
    }
    for name, value in attributes.items():
        object.__setattr__(stand_in, name, value)
    return stand_in
