"""Has `save_pretrained` write packed and divided weights as plain ones, or `from_pretrained` would draw new ones.

The libraries' methods are wrapped, and not the model's, since only a part of what is saved may have been packed.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from fulmen._module import LAYOUT

_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
}
_wrapped: set[type] = set()


def _unpack_entries(layer: Any, state: dict[str, Any], prefix: str, *metadata: object) -> None:
    layer._unpack_entries(state, prefix, "cpu")


def _with_plain_weights(save: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save)
    def save_pretrained(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model, nn.Module) or getattr(model, "_hf_peft_config_loaded", False):  # It saves adapters.
            return save(model, *args, **kwargs)
        modules = model.named_modules(remove_duplicate=False)
        packed = {name: x for name, x in modules if hasattr(type(x), "_unpack_entries")}
        layout = vars(model).get(LAYOUT)
        if not packed and layout is None:
            return save(model, *args, **kwargs)
        call = inspect.signature(save).bind(model, *args, **kwargs)
        takes_state = "state_dict" in call.signature.parameters
        if layout is not None and takes_state and not layout.is_whole(call.arguments.get("state_dict") or {}):
            call.arguments["state_dict"] = layout.whole_state(to_cpu=True)
        if (given := call.arguments.get("state_dict")) is not None:
            call.arguments["state_dict"] = state = dict(given)
            for name, layer in packed.items():
                _unpack_entries(layer, state, f"{name}.")
        with contextlib.ExitStack() as hooks:
            for layer in packed.values():
                hooks.enter_context(layer.register_state_dict_post_hook(_unpack_entries))
            return save(*call.args, **call.kwargs)

    return save_pretrained


def wrap_savers() -> None:
    """Those that are loaded, as they are if a model of theirs exists."""
    for module, name in _SAVERS.items():
        if (kind := getattr(sys.modules.get(module), name, None)) is not None and kind not in _wrapped:
            _wrapped.add(kind)
            kind.save_pretrained = _with_plain_weights(kind.save_pretrained)
