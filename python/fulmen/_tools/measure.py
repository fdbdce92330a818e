"""Measuring the memory that a call needs."""

import itertools
from collections.abc import Callable

import torch

from fulmen._pytorch import private


def peak_memory(call: Callable[[], object], device: torch.device) -> int:
    """The most bytes that PyTorch's allocator holds during the call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        call()
    return max(itertools.accumulate(private.allocations(profile), initial=0))
