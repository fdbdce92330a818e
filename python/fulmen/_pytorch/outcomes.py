"""The results of calls that run on real tensors in the middle of a compiled call."""

from typing import Any

import torch

from fulmen._pytorch.policy import is_constant
from fulmen._pytorch.tensors import describe_tensor, tensor_obstacle
from fulmen._pytorch.trees import leaves, map_leaves

TENSOR_PLACEHOLDER = object()


def describe_outcome(result: Any, operands: list[torch.Tensor]) -> str:
    """All that the rest of a trace may assume about a result."""
    if not isinstance(result, torch.Tensor | tuple | list):
        return repr(result)
    seen = {id(operand): index for index, operand in enumerate(operands)}

    def describe(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return seen.setdefault(id(leaf), len(seen) + len(operands)), describe_tensor(leaf)

    return repr(map_leaves(describe, result))


def outcome_obstacle(result: Any) -> str | None:
    for leaf in leaves(result):
        if isinstance(leaf, torch.Tensor):
            if obstacle := tensor_obstacle(leaf):
                return f"a result is {obstacle}"
        elif not is_constant(leaf):
            return f"it needs a `{type(leaf).__name__}` from a tensor"
    return None
