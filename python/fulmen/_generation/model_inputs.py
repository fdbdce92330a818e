"""The model's arguments for each next token, as the model itself and transformers prepare them."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.utils import ModelOutput

from fulmen._generation.lengths import cache_in
from fulmen._generation.preparation import Deferred, deferring
from fulmen._generation.state import PromptRead

# transformers has renamed that argument.
CACHE = "cache" if "cache" in GenerateDecoderOnlyOutput.__dataclass_fields__ else "past_key_values"
_LIBRARIES = ("fulmen", "transformers")
_UPDATE = "_update_model_kwargs_for_generation"
_PREPARE = "prepare_inputs_for_generation"
_MIXIN = transformers.GenerationMixin
_FOR_ONE_TOKEN = {"next_sequence_length": 1}
if "next_sequence_length" not in inspect.signature(getattr(_MIXIN, _PREPARE)).parameters:
    _FOR_ONE_TOKEN = {}


def is_inherited(model: Any, name: str) -> bool:
    """`model` is a stand-in, whose class puts methods of its own in front of the model's."""
    method = getattr(model if name == _PREPARE else model._fulmen_model, name, None)
    return getattr(method, "__func__", method) is getattr(_MIXIN, name, None)


def is_made_for_fixed_caches(model: Any) -> bool:
    """By transformers' word."""
    return bool(model._can_compile_fullgraph) and is_inherited(model, "create_masks_for_generate")


def attends_under_masks(model: Any) -> bool:
    """Other kinds of attention would read the empty places of fixed buffers."""
    return model.config._attn_implementation in ("sdpa", "eager")


def is_users(function: Any, libraries: tuple[str, ...] = _LIBRARIES) -> bool:
    return str(getattr(function, "__module__", None)).partition(".")[0] not in libraries


def is_position(name: str) -> bool:
    return name.endswith(("position_ids", "cache_position"))


@functools.lru_cache(maxsize=64)
def _parameters(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


class ModelInputs:
    def __init__(self, model: Any, arguments: dict[str, Any], prompt_output: Any) -> None:
        self._model, self._arguments = model, arguments
        self._is_seq2seq = model.config.is_encoder_decoder
        self._skipped = 0
        prefix = "decoder_" if self._is_seq2seq else ""
        self.tokens_name, self.mask_name = f"{prefix}input_ids", f"{prefix}attention_mask"
        self.takes_mask = self.mask_name in _parameters(type(model).forward)
        self.needs_output = not is_inherited(model, _UPDATE)
        self.is_prepared_by_model = not is_inherited(model, _PREPARE)
        self.is_prepared_by_user = is_users(getattr(model, _PREPARE), (*_LIBRARIES, "peft"))
        self._prepare = getattr(model, _PREPARE)
        is_of_class = getattr(self._prepare, "__func__", None) is getattr(type(model._fulmen_model), _PREPARE)
        # Whether the model's method has so far only handed its arguments on to the one that it overrides.
        self.is_prepared_as_usual = self.is_prepared_by_model and is_of_class and not is_users(self._prepare)
        if self.is_prepared_as_usual:
            self._deferring = deferring(model._fulmen_model)
        before = dict(arguments)
        self.note_output(prompt_output)
        self.changing = {name for name, value in self._arguments.items() if value is not before.get(name)}

    @property
    def cache(self) -> Any:
        return cache_in(self._arguments)

    def has_masks_by_layer(self) -> bool:
        config = self._model.config.get_text_config(decoder=True)
        return any(getattr(config, name, None) for name in ("layer_types", "attention_chunk_size"))

    def note_output(self, output: Any, **count: int) -> None:
        update = getattr(self._model, _UPDATE)
        self._arguments = update(output, self._arguments, is_encoder_decoder=self._is_seq2seq, **count)

    def skip(self, tokens: int) -> None:
        """In place of `note_output`, where that does not need the output."""
        self._skipped += tokens

    def _catch_up(self, tokens: int) -> None:
        """Some versions of transformers extend a mask by one token, however many they are told of."""
        before = dict(self._arguments)
        self.note_output(ModelOutput(), num_new_tokens=tokens)
        lengths = (
            (x.shape[-1], self._arguments[name].shape[-1]) for name, x in before.items() if getattr(x, "ndim", 0)
        )
        if any(new not in (old, old + tokens) for old, new in lengths):
            self._arguments = before
            for _ in range(tokens):
                self.note_output(ModelOutput())

    def next(self, sequences: torch.Tensor) -> Mapping[str, Any]:
        if self._skipped:
            self._catch_up(self._skipped)
            self._skipped = 0
        given = _FOR_ONE_TOKEN | self._arguments
        prepared = (self._deferring if self.is_prepared_as_usual else self._prepare)(sequences, **given)
        self.is_prepared_as_usual = isinstance(prepared, Deferred) and prepared.is_untouched_result_for(
            given | {"input_ids": sequences}
        )
        return prepared if self.is_prepared_as_usual else dict(prepared)


def read_prompt(stand_in: Any, search: Callable[[], Any]) -> tuple[ModelInputs | None, Any]:
    """Leaves transformers' `search` with the model's first output. If it ends sooner, this gives its own result."""
    stand_in._fulmen_reads_prompt = True
    try:
        return None, search()
    except PromptRead as read:
        output, arguments = read.args
    finally:
        stand_in._fulmen_reads_prompt = False
    return ModelInputs(stand_in, arguments, output), output
