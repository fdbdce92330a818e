"""What the training examples share: real text, as bytes, and the comparison of two runs."""

from collections.abc import Callable
from pydoc_data.topics import topics

import torch

VOCABULARY = 256

Wrap = Callable[[torch.nn.Module], torch.nn.Module]  # Compiles a model, or leaves it as it is.


def windows(count: int, length: int, seed: int = 0) -> torch.Tensor:
    """Random pieces of the language reference that Python ships, one in each row."""
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()
    starts = torch.randint(len(text) - length, (count, 1), generator=torch.Generator().manual_seed(seed))
    return text[starts + torch.arange(length)]


def check_losses(actual: list[float], expected: list[float], tolerance: float) -> float:
    """Returns the largest relative difference between two loss curves, the second of which must go down."""
    if not expected[-1] < expected[0]:
        raise AssertionError(f"the model learns nothing: {expected}")
    error = max(abs(got - want) / want for got, want in zip(actual, expected, strict=True))
    if not all(abs(got - want) <= tolerance * want for got, want in zip(actual, expected, strict=True)):
        raise AssertionError(f"the losses are {actual}; eager's are {expected}")
    return error
