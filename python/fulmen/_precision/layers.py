"""Finding a model's linear layers."""

import collections
import fnmatch
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fulmen._module import original as original

Selector = str | nn.Module


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"only a torch.nn.Module has weights to quantize, and not a {type(model).__name__}")


def transposed_class() -> Any:
    """The linear layer of transformers whose weight is `[in, out]`, if that is loaded."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_transposed(layer: nn.Module) -> bool:
    return isinstance(layer, transposed_class() or ())


def linear_layers(model: nn.Module) -> dict[str, Any]:
    return {name: x for name, x in original(model).named_modules() if isinstance(x, nn.Linear) or is_transposed(x)}


def checked_selectors(argument: str, selectors: object) -> tuple[Selector, ...]:
    if not isinstance(selectors, list | tuple | set) or not all(isinstance(x, Selector) for x in selectors):
        raise TypeError(f"{argument} must be a list of modules or their names, not {selectors!r}")
    return tuple(selectors)


def selected(model: Any, selector: Selector) -> list[nn.Module]:
    """A name is matched against the ends of the modules' names, and may have wildcards."""
    if isinstance(selector, nn.Module):
        return [original(selector)]
    if not isinstance(model, nn.Module):
        raise TypeError(f"a function has no layer named {selector!r}; give the module itself")
    named = original(model).named_modules(remove_duplicate=False)
    found = [x for name, x in named if name == selector or fnmatch.fnmatchcase(f".{name}", f"*.{selector}")]
    if not found:
        raise ValueError(f"the model has no module named {selector!r}")
    return found


def left_out(model: Any, skip: Sequence[Selector] | None) -> dict[nn.Module, str]:
    """The layers to leave as they are, each with the reason. By default that is a language model's head."""
    if skip is not None:
        return {x: "it is in skip" for each in skip for outer in selected(model, each) for x in outer.modules()}
    modules = original(model).modules() if isinstance(model, nn.Module) else ()
    heads = (x.get_output_embeddings() for x in modules if hasattr(x, "get_output_embeddings"))
    return {head: "it is the model's head" for head in heads if head is not None}


def shared_parameters(model: nn.Module) -> set[Tensor]:
    owners = collections.Counter(x for module in model.modules() for x in module.parameters(recurse=False))
    return {parameter for parameter, count in owners.items() if count > 1}


def devices_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    return [x.device for x in tensors] or [torch.device("cuda" if torch.cuda.is_available() else "cpu")]


def as_autocast_would(x: Tensor) -> Tensor:
    """An operand of a product."""
    kind = x.device.type
    is_cast = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(kind)) if is_cast and x.is_floating_point() else x
