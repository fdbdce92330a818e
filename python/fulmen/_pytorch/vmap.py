"""`torch.vmap` inside compiled code. It really runs, on proxies, so what is recorded is already batched."""

import importlib
from collections.abc import Callable
from typing import Any

from fulmen._pytorch import private
from fulmen._pytorch.private import C


def enter_function_mode() -> None:
    """Stands for a refusal by the tracer, and is never run."""
    raise NotImplementedError


def _push_indexing_mode() -> None:
    """The mode that lets a batched tensor with no dimensions be an index."""
    module = importlib.import_module(private.INDEXING_MODE[0])
    C._push_on_torch_function_stack(getattr(module, private.INDEXING_MODE[1])())


def _pop_indexing_mode() -> None:
    C._pop_torch_function_stack()


def _push_mode(mode: object) -> None:
    if (type(mode).__module__, type(mode).__name__) != private.INDEXING_MODE:
        enter_function_mode()
    _push_indexing_mode()


def _pop_mode() -> None:
    _pop_indexing_mode()


def leave_vmap() -> None:
    """After a trace that stopped halfway. Nothing is compiled under the caller's own transforms or modes."""
    while private.are_functorch_transforms_active():
        C._functorch._vmap_decrement_nesting()
    while (count := private.function_mode_count()) and not private.default_device_of(
        private.function_mode_at(count - 1)
    ):
        _pop_indexing_mode()


RECORDED = [private.vmap_module._add_batch_dim, private.vmap_module._remove_batch_dim]
NATIVE = [
    private.vmap_module.lazy_load_decompositions,
    private.vmap_module._vmap_increment_nesting,
    private.vmap_module._vmap_decrement_nesting,
    _push_indexing_mode,
    _pop_indexing_mode,
]
LOOKASIDES: dict[Any, Callable[..., Any]] = {
    C._push_on_torch_function_stack: _push_mode,
    C._pop_torch_function_stack: _pop_mode,
}
