"""PyTorch's own batching of one operator, and the mode that goes with `torch.vmap`."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulmen._pytorch import private
from fulmen._pytorch.private import C
from fulmen._pytorch.trees import leaves, map_leaves

_CPU_ATTENTION = [
    private.unwrapped(getattr(torch.ops.aten, f"_scaled_dot_product_flash_attention_for_cpu{suffix}").default)
    for suffix in ("", "_backward")
]


def _attention(function: Callable[..., Any], mapped: Sequence[int], size: int, args: Any, kwargs: Any) -> list[Any]:
    """PyTorch has no rule for these. Here the examples join the sequences of one call."""
    indices = itertools.count()
    sequences = args[0].shape[-4]

    def fold(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        batch = leaf if next(indices) in mapped else leaf.unsqueeze(0)
        if batch.dim() == 3:  # A mask for all sequences and heads.
            batch = batch[:, None, None]
        return batch.expand(size, sequences, *batch.shape[2:]).flatten(0, 1)

    args, kwargs = map_leaves(fold, (args, kwargs))
    return [result.unflatten(0, (size, sequences)) for result in function(*args, **kwargs)]


def _vmap(
    function: Callable[..., Any],
    mapped: Sequence[int],
    positions: Sequence[int],
    size: int,
    randomness: str,
    /,
    *args: Any,
    **kwargs: Any,
) -> list[torch.Tensor]:
    """The results at `positions`, where the `mapped` tensors among the arguments have an extra first dimension."""
    if function in _CPU_ATTENTION:
        return _attention(function, mapped, size, args, kwargs)
    module = private.vmap_module
    module.lazy_load_decompositions()
    indices = itertools.count()
    with module.vmap_increment_nesting(size, randomness) as level:

        def wrap(leaf: Any) -> Any:
            is_mapped = isinstance(leaf, torch.Tensor) and next(indices) in mapped
            return module._add_batch_dim(leaf, 0, level) if is_mapped else leaf

        args, kwargs = map_leaves(wrap, (args, kwargs))
        results = leaves(function(*args, **kwargs))
        return [module._remove_batch_dim(results[at], level, size, 0) for at in positions]


def vmap_by_rule(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Raises for an operator without a rule, which PyTorch would call once for each example."""
    loops = C._functorch._is_vmap_fallback_enabled()
    C._functorch._set_vmap_fallback_enabled(False)
    try:
        return _vmap(*args, **kwargs)
    finally:
        C._functorch._set_vmap_fallback_enabled(loops)


def dense_vmap(*args: Any, **kwargs: Any) -> Any:
    """With results that share memory with nothing."""
    results = [result.clone(memory_format=torch.contiguous_format) for result in _vmap(*args, **kwargs)]
    return results[0] if len(results) == 1 else results


def enter_function_mode() -> None:
    """Stands for a refusal by the tracer, and is never run."""
    raise NotImplementedError


class _IndexingMode(torch.overrides.TorchFunctionMode):
    """Lets a batched tensor with no dimensions be an index. PyTorch's own hides the gradient in a custom function."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        indices = leaves(args[1]) if func is torch.Tensor.__getitem__ else [None]
        if not all(isinstance(index, torch.Tensor | int) for index in indices):
            return func(*args, **(kwargs or {}))
        tensors = [
            torch.full((), i, dtype=torch.int64, device=args[0].device) if isinstance(i, int) else i for i in indices
        ]
        return torch.ops.aten.index(args[0], tensors)


def push_indexing_mode() -> None:
    C._push_on_torch_function_stack(_IndexingMode())


def pop_indexing_mode() -> None:
    C._pop_torch_function_stack()


def _push_mode(mode: object) -> None:
    if (type(mode).__module__, type(mode).__name__) != private.INDEXING_MODE:
        enter_function_mode()
    push_indexing_mode()


def _pop_mode() -> None:
    pop_indexing_mode()


NATIVE = [push_indexing_mode, pop_indexing_mode]
LOOKASIDES: dict[Any, Callable[..., Any]] = {
    C._push_on_torch_function_stack: _push_mode,
    C._pop_torch_function_stack: _pop_mode,
}
