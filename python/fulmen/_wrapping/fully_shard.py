"""Modules under PyTorch's own `fully_shard`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Without importing `FSDPModule`, which is slow."""
    return hasattr(module.__class__, "set_requires_gradient_sync")


def innermost_units(module: torch.nn.Module) -> list[torch.nn.Module]:
    inner = [unit for child in module.children() for unit in innermost_units(child)]
    return inner or ([module] if is_fully_sharded(module) else [])


@contextlib.contextmanager
def forward_replaced(module: torch.nn.Module, forward: Any) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
