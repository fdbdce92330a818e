"""Copies of tensors and generator states, each with a function that puts it back."""

import _random
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulmen._pytorch.arrays import snapshot_numpy_generator

_MOST_BYTES_ON_A_WARM_CALL = 1 << 20
_MOST_BYTES_ON_A_GPU = 1 << 28


def _copy(tensor: torch.Tensor, size_of_all: int) -> torch.Tensor:
    """A GPU may have no room for a second set of parameters and optimizer state."""
    return tensor.detach().to("cpu" if size_of_all > _MOST_BYTES_ON_A_GPU else tensor.device, copy=True)


def snapshot_tensors(tensors: list[torch.Tensor], at_any_cost: bool) -> Callable[[], None] | None:
    """None if that costs too much."""
    size = sum(tensor.nbytes for tensor in tensors)
    if not at_any_cost and size > _MOST_BYTES_ON_A_WARM_CALL:
        return None
    copies = [(tensor, tensor.detach(), _copy(tensor, size)) for tensor in tensors]

    def restore() -> None:
        for tensor, memory, copy in copies:
            if tensor.shape != memory.shape or tensor.data_ptr() != memory.data_ptr():
                tensor.data = memory
            if not torch.equal(memory, copy.to(memory.device)):
                with torch.inference_mode(tensor.is_inference()):
                    memory.copy_(copy)

    return restore


def snapshot_generators(arguments: Sequence[Any]) -> Callable[[], None]:
    """Python's or NumPy's, if one is among `arguments`. Otherwise PyTorch's: the default ones, and any among those."""
    for argument in arguments:
        if restore_numpy := snapshot_numpy_generator(argument):
            return restore_numpy
        if isinstance(argument, random.Random):
            return functools.partial(_random.Random.setstate, argument, _random.Random.getstate(argument))
    generators = [torch.default_generator, *torch.cuda.default_generators]
    generators += [argument for argument in arguments if isinstance(argument, torch.Generator)]
    states = [generator.get_state() for generator in generators]

    def restore() -> None:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    return restore
