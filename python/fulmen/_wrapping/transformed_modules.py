"""Applying transforms to a module and to its state."""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fulmen.core.transform_common import Transform


@contextlib.contextmanager
def restored_on_error(model: torch.nn.Module) -> Iterator[None]:
    """Puts back every submodule's class, attributes, tensors and hooks. Writes into tensors cannot be undone."""
    modules = [(module, type(module), dict(vars(module))) for module in model.modules()]
    tables = [(x, copy.copy(x)) for _, _, state in modules for x in state.values() if isinstance(x, dict | set)]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        yield
    except BaseException:
        for module, kind, state in modules:
            module.__class__ = kind
            tables.append((vars(module), state))
        for table, contents in tables:
            table.clear()
            table.update(contents)
        for parameter, flag in flags:
            parameter.requires_grad = flag
        raise


def convert_state(model: Any, state: Mapping[str, Any], transforms: Sequence[Transform], hook: str) -> dict[str, Any]:
    """Passes each submodule's part of a state dict through that hook of each transform."""
    parts: dict[str, dict[str, Any]] = {name: {} for name, _ in model.named_modules(remove_duplicate=False)}
    for key, value in state.items():
        owner, _, name = key.rpartition(".")
        parts.setdefault(owner, {})[name] = value
    converted: Any = collections.OrderedDict()
    for owner, part in parts.items():
        for transform in transforms if part else ():
            part = getattr(transform, hook)(model, owner, part)
        converted.update({f"{owner}.{name}" if owner else name: value for name, value in part.items()})
    if hasattr(state, "_metadata"):
        converted._metadata = state._metadata
    return converted
