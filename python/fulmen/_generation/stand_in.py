"""The object that transformers' `generate` gets as `self`: the model's own state, under a class that runs compiled."""

import functools
import sys
from typing import Any

from fulmen._generation.lengths import cache_in, lengths_marked, relate_lengths
from fulmen._generation.state import GenerationState

# The token loop repeats what these versions do. Others keep their own loop.
KNOWN_VERSIONS = (["4", "55"], ["5", "17"], ["5", "27"])

# What transformers and peft store on a model while it generates. As slots, they stay off the user's model.
_DIVERTED = ("_cache", "_previous_max_cache_length", "prepare_inputs_for_generation")


def forward(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    relate_lengths(kwargs)
    return model(*args, **kwargs)


def encode(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return encoder(*args, **kwargs)


class _Methods:
    """Copied into a subclass of the model's class."""

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        first_output, self._fulmen_first_output = self._fulmen_first_output, None
        if first_output is not None:
            return first_output()
        with lengths_marked(kwargs):
            return self._fulmen_generation.compiled(self._fulmen_entry)(self._fulmen_model, args, kwargs)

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

    def _sample(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        from fulmen._generation import request, token_loop

        wanted = request.understand(self, *args, **kwargs) if self._fulmen_makes_cache else None
        if wanted is not None:
            result = token_loop.generate(self._fulmen_generation, self._fulmen_model, wanted)
            if not isinstance(result, token_loop.HandOver):
                return result
            self._fulmen_first_output = result.first_output
            del result
        return type(self._fulmen_model)._sample(self, *args, **kwargs)


@functools.lru_cache(maxsize=64)
def _subclass(base: type, has_token_loop: bool) -> type:
    """It has the name of its base, by which transformers recognises some models."""
    namespace = {
        name: method
        for source in ((_Methods, _TokenLoopMethods) if has_token_loop else (_Methods,))
        for name, method in vars(source).items()
        if callable(method) and hasattr(base, name)
    }
    slots = (*(f"_fulmen_{x}" for x in ("model", "generation", "entry", "makes_cache", "first_output")), *_DIVERTED)
    return type(base.__name__, (base,), {**namespace, "__slots__": slots, "__module__": base.__module__})


def stand_in_for(model: Any, generation: GenerationState, entry: Any) -> Any:
    """Calling it calls `entry`, compiled, on `model`."""
    transformers = sys.modules["transformers"]
    is_known = transformers.__version__.split(".")[:2] in KNOWN_VERSIONS
    has_token_loop = is_known and getattr(type(model), "_sample", None) is transformers.GenerationMixin._sample
    stand_in: Any = object.__new__(_subclass(type(model), has_token_loop))  # type: ignore[arg-type]
    attributes = {
        "__dict__": vars(model),
        "_fulmen_model": model,
        "_fulmen_generation": generation,
        "_fulmen_entry": entry,
        "_fulmen_makes_cache": False,
        "_fulmen_first_output": None,
        "prepare_inputs_for_generation": getattr(model, "prepare_inputs_for_generation", None),
    }
    for name, value in attributes.items():
        object.__setattr__(stand_in, name, value)
    return stand_in
