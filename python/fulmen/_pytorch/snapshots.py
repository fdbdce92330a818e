"""Copies of tensors and generator states, each with a function that puts it back."""

import _random
import contextlib
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulmen._pytorch import private
from fulmen._pytorch.arrays import snapshot_numpy_generator
from fulmen._pytorch.trees import leaves, map_leaves

_MOST_BYTES_ON_A_GPU = 1 << 28
_SELECTIVE_METHODS = frozenset(
    {"__setitem__", "put_", "masked_fill_", "masked_scatter_", "scatter_", "scatter_add_", "scatter_reduce_"}
    | {f"index_{verb}_" for verb in ("put", "add", "copy", "fill", "reduce")}
)


def _copy(tensor: torch.Tensor, size_of_all: int) -> torch.Tensor:
    """A GPU may have no room for a second set of parameters and optimizer state."""
    return tensor.detach().to("cpu" if size_of_all > _MOST_BYTES_ON_A_GPU else tensor.device, copy=True)


def _snapshot_history(tensor: torch.Tensor) -> Callable[[], None]:
    """Takes back what autograd records of writes to the tensor."""
    base = tensor if tensor._base is None else tensor._base
    grad_fn, earlier = base.grad_fn, None
    if grad_fn is not None:
        with torch.inference_mode(False), torch.enable_grad():
            earlier = private.reshape_in_own_right(base, base.shape)

    def restore() -> None:
        if base.grad_fn is grad_fn:
            return
        base.detach_()
        if earlier is not None:
            with torch.inference_mode(False), torch.enable_grad():
                base.copy_(earlier)

    return restore


def _place_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def snapshot_tensors(tensors: list[torch.Tensor], most_bytes: int | None = None) -> Callable[[], None] | None:
    """None if they are larger than that."""
    may_be_recorded = any(tensor.requires_grad for tensor in tensors)
    size = sum(tensor.nbytes for tensor in tensors)
    if most_bytes is not None and size > most_bytes:
        return None
    copies = [(tensor, tensor.detach(), _copy(tensor, size)) for tensor in tensors]
    histories = [_snapshot_history(tensor) for tensor in tensors if may_be_recorded]

    def restore() -> None:
        for tensor, memory, copy in copies:
            if _place_of(tensor) != _place_of(memory):
                tensor.data = memory
            if not torch.equal(memory, copy.to(memory.device)):
                with torch.inference_mode(tensor.is_inference()):
                    memory.copy_(copy)
        for restore_history in histories:
            restore_history()

    return restore


def _selection(
    view: torch.Tensor, name: str, selector: Sequence[Any]
) -> tuple[Callable[[], torch.Tensor], Callable[[torch.Tensor], object]]:
    """How to copy out the elements that an in-place operator selects, and how to put such a copy back."""
    if not selector or view.ndim == 0:
        return view.clone, view.copy_
    if name.startswith("put_"):
        return functools.partial(view.take, selector[0]), functools.partial(view.put_, selector[0])
    if name == "__setitem__":
        key = selector[0]
    elif name.startswith("masked_"):
        key = selector[0].expand_as(view)
    elif "index_put" in name:
        key = tuple(slice(None) if index is None else index for index in selector[0])
    else:
        dim, index = selector[0], selector[1]
        index = index if index.dtype is torch.int64 else index.long()
        if name.startswith("scatter"):
            return functools.partial(view.gather, dim, index), functools.partial(view.scatter_, dim, index)
        index = index if index.ndim == 1 else index.reshape(-1)
        if not name.startswith("index_fill"):  # That alone counts negative indices from the end.
            return functools.partial(view.index_select, dim, index), functools.partial(view.index_copy_, dim, index)
        key = (*[slice(None)] * (dim % view.ndim), index)
    return lambda: view[key].clone(), functools.partial(view.__setitem__, key)


def _with_own_indices(selector: Any, copies: dict[int, torch.Tensor]) -> Any:
    """The program's may change before the copy is put back. The layers of a decoder's cache all share theirs."""
    if isinstance(selector, torch.Tensor):
        if id(selector) not in copies:
            copies[id(selector)] = selector.clone()
        return copies[id(selector)]
    if type(selector) is list or type(selector) is tuple:
        return type(selector)([_with_own_indices(item, copies) for item in selector])
    return map_leaves(lambda leaf: _with_own_indices(leaf, copies), selector) if type(selector) is slice else selector


def _snapshot_selection(view: torch.Tensor, name: str, selector: Sequence[Any]) -> Callable[[], None]:
    """Leaves the rest alone, since other threads may be writing there."""
    read, write = _selection(view, name, selector)
    copy = read()

    def restore() -> None:
        if not torch.equal(read(), copy):
            with torch.inference_mode(view.is_inference()):
                write(copy)

    return restore


def _in_turn(restorers: Sequence[Callable[[], object]]) -> Callable[[], None]:
    def restore() -> None:
        for restorer in restorers:
            restorer()

    return restore


def snapshot_parts(
    parts: list[tuple[torch.Tensor, Sequence[Any]]], most_bytes: int | None
) -> Callable[[], None] | None:
    """What a segment will write of its inputs. None if more than `most_bytes` is copied for want of its indices."""
    restorers = []
    indices: dict[int, torch.Tensor] = {}
    for tensor, (sizes, strides, offset, target, selector) in parts:
        view = tensor.detach()
        if offset or tuple(sizes) != view.shape or tuple(strides) != view.stride():
            view = view.as_strided(sizes, strides, view.storage_offset() + offset)
        if most_bytes is not None and not selector and target:
            most_bytes -= view.nbytes
            if most_bytes < 0:
                return None
        restorers.append(_snapshot_selection(view, target.removeprefix("aten::"), _with_own_indices(selector, indices)))
    return _in_turn(restorers)


def snapshot_operands(function: Any, args: Sequence[Any], tensors: list[torch.Tensor]) -> Callable[[], None] | None:
    """What a call may write of its tensors."""
    name = getattr(function, "__name__", "")
    is_selective = name in _SELECTIVE_METHODS and function is getattr(private.TensorBase, name) and len(args) > 2
    if is_selective:
        with contextlib.suppress(IndexError, RuntimeError, TypeError):  # The call will raise, perhaps halfway.
            selector = args[1:3] if name.startswith(("index_", "scatter_")) and name != "index_put_" else args[1:2]
            restore = _snapshot_selection(tensors[0].detach(), name, _with_own_indices(selector, {}))
            return _in_turn([restore, _snapshot_history(tensors[0])])
    return snapshot_tensors(tensors)


def generator_restorers(arguments: Sequence[Any]) -> list[Callable[[], object]]:
    """Python's or NumPy's, if one is among `arguments`. Otherwise PyTorch's: the default ones, and any among those."""
    for argument in arguments:
        if restore_numpy := snapshot_numpy_generator(argument):
            return [restore_numpy]
        if isinstance(argument, random.Random):
            return [functools.partial(_random.Random.setstate, argument, _random.Random.getstate(argument))]
    generators = [torch.default_generator, *torch.cuda.default_generators]
    generators += [argument for argument in arguments if isinstance(argument, torch.Generator)]
    return [functools.partial(generator.set_state, generator.get_state()) for generator in generators]


def same_states(restorers: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether two results of `generator_restorers` would set the same states."""

    def numbers(functions: Sequence[Any]) -> list[Any]:
        states = leaves([function.args[-1] for function in functions])
        return [state.tolist() if hasattr(state, "tolist") else state for state in states]

    return numbers(restorers) == numbers(others)


def snapshot_generators(arguments: Sequence[Any]) -> Callable[[], None]:
    return _in_turn(generator_restorers(arguments))
