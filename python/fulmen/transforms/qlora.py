"""Low-rank adapters on linear layers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from fulmen.core.transform_common import Transform

_ADAPTERS = ("lora_a", "lora_b")


class _AddAdapter:
    def __init__(self, scale: float, dropout: float) -> None:
        self.scale, self.dropout = scale, dropout

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
        x = args[0] if args else kwargs["input"]
        x = functional.dropout(x, self.dropout, layer.training) if self.dropout else x
        return output + functional.linear(functional.linear(x, layer.lora_a), layer.lora_b) * self.scale


def _is_called(layer: torch.nn.Module) -> bool:
    """`MultiheadAttention` uses the weight of its output layer, and never calls that layer."""
    return not isinstance(layer, torch.nn.modules.linear.NonDynamicallyQuantizableLinear)


class LORATransform(Transform):
    """Gives linear layers the parameters `lora_a` and `lora_b`, and freezes their own weights.

    A layer then adds `lora_alpha / r * dropout(x) @ lora_a.T @ lora_b.T` to its output, which starts as zero.

    Args:
        r: the rank. With 0 it changes nothing.
        weights: the layers, by their names or the ends of those. By default, all.
        merged: whether `original_state_dict()` adds the adapters into the weights, or leaves them out.
    """

    def __init__(
        self,
        *,
        r: int = 0,
        lora_alpha: float = 1,
        lora_dropout: float = 0.0,
        weights: Sequence[str] = (),
        merged: bool = False,
    ) -> None:
        if type(r) is not int or r < 0 or not 0 <= lora_dropout <= 1:
            raise ValueError(
                f"r must be an integer from 0 and lora_dropout from 0 to 1, not {r!r} and {lora_dropout!r}"
            )
        if isinstance(weights, str):
            raise TypeError(f"weights must be a list of names, not {weights!r}")
        self.r, self.lora_alpha, self.lora_dropout = r, lora_alpha, lora_dropout
        self.weights, self.merged = list(weights), merged

    def _chosen(self, model: Any) -> dict[str, Any]:
        layers = {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and _is_called(x)}
        chosen = {} if self.weights else layers
        for wanted in self.weights:
            found = {name: x for name, x in layers.items() if f".{name}".endswith("." + wanted.removesuffix(".weight"))}
            if not found:
                raise ValueError(f"the model has no linear layer named {wanted!r}")
            chosen |= found
        if not chosen:
            raise ValueError("the model has no linear layer")
        return chosen

    def transform_module(self, model: Any) -> None:
        for name, layer in self._chosen(model).items() if self.r else ():
            if hasattr(layer, "lora_a"):
                raise ValueError(f"the layer {name!r} has an adapter already")
            like = {"dtype": layer.weight.dtype, "device": "cpu" if layer.weight.is_meta else layer.weight.device}
            down = torch.nn.init.kaiming_uniform_(torch.empty(self.r, layer.in_features, **like), a=math.sqrt(5))
            layer.lora_a = torch.nn.Parameter(down)
            layer.lora_b = torch.nn.Parameter(torch.zeros(layer.out_features, self.r, **like))
            layer.weight.requires_grad_(False)
            adapter = _AddAdapter(self.lora_alpha / self.r, self.lora_dropout)
            layer.register_forward_hook(adapter, prepend=True, with_kwargs=True)

    def _adapts(self, model: Any, name: str) -> bool:
        layer = model.get_submodule(name)
        return hasattr(layer, "lora_a") and any(layer is chosen for chosen in self._chosen(model).values())

    def transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        if not self._adapts(model, submodule_name):
            return state_dict
        down, up = (getattr(model.get_submodule(submodule_name), name).detach() for name in _ADAPTERS)
        return {"lora_a": down, "lora_b": torch.zeros_like(up) if self.merged else up} | state_dict

    def reverse_transform_state_dict_for_submodule(
        self, model: Any, submodule_name: str, state_dict: dict[str, Any]
    ) -> dict[str, Any]:
        if not self._adapts(model, submodule_name):
            return state_dict
        original = {name: value for name, value in state_dict.items() if name not in _ADAPTERS}
        if self.merged:
            change = state_dict["lora_b"].float() @ state_dict["lora_a"].float() * (self.lora_alpha / self.r)
            original["weight"] = (original["weight"] + change).to(original["weight"].dtype)
        return original
