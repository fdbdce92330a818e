"""How a compiled module starts a call of `generate`."""

import types
from collections.abc import Callable
from typing import Any

import torch

from fulmen._errors import raise_capture_error, warn_of_fallback
from fulmen._generation.stand_in import forward, stand_in_for
from fulmen._generation.state import GenerationState

_MOST_NODES = 128


def checked_speculation(name: str, nodes: object) -> int:
    if type(nodes) is not int or not 2 <= nodes <= _MOST_NODES:
        raise ValueError(f"{name} must be a number of tokens from 2 to {_MOST_NODES}, not {nodes!r}")
    return nodes


def _comes_from(package: str, model: object) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in model.__class__.__mro__)


def is_from_transformers(model: object) -> bool:
    return isinstance(model, torch.nn.Module) and (_comes_from("transformers", model) or _comes_from("peft", model))


class Generation(GenerationState):
    def bind(self, model: Any, method: Any) -> Any:
        """`method`, which is the model's `generate`, made to run compiled for one call."""
        if getattr(method, "__self__", None) is model:
            return types.MethodType(method.__func__, self.stand_in(model))
        if "generate" not in vars(model):
            return self.stand_in(model).generate
        report = raise_capture_error if self.options.fullgraph else warn_of_fallback
        report("the model's `generate` has been replaced by something that is not one of its methods", "", 0)
        return method

    def stand_in(self, module: Any, entry: Callable[..., Any] = forward) -> Any:
        """peft's wrappers are copied, so that the copies lead to the stand-in for the model inside them."""
        if not _comes_from("peft", module):
            return stand_in_for(module, self, entry) if _comes_from("transformers", module) else module
        wrapper = object.__new__(type(module))
        children = {
            name: self.stand_in(child) if name in ("base_model", "model") else child
            for name, child in module._modules.items()
        }
        vars(wrapper).update(vars(module), _modules=children)
        return wrapper
