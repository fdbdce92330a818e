"""The results of calls that run on real tensors in the middle of a compiled call."""

from typing import Any

import torch

from fulmen._pytorch.tensors import tensor_obstacle
from fulmen._pytorch.trees import map_leaves

TENSOR_PLACEHOLDER = object()


def _kind_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.ndim, tensor.requires_grad, tensor.is_conj(), tensor.is_neg()


def describe_outcome(result: Any, kinds: list[Any], operands: list[torch.Tensor]) -> str:
    """All that the rest of a trace may assume about a result, apart from sizes and strides.

    `kinds` are its leaves, with a type in place of each number whose value is left open.
    """
    if not isinstance(result, torch.Tensor | tuple | list):
        return repr(kinds)
    remaining = iter(kinds)
    seen = {id(operand): index for index, operand in enumerate(operands)}

    def describe(_: Any) -> Any:
        leaf = next(remaining)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return seen.setdefault(id(leaf), len(seen) + len(operands)), tensor_obstacle(leaf) or _kind_of(leaf)

    return repr(map_leaves(describe, result))
