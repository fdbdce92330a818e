"""How much memory tensors really take."""

import itertools

import torch

MIB = 2**20


def peak_bytes(call, device):
    """The most that the tensors made by a warm call take at once."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events), default=0)


def saved_storages(call):
    """The size of each block of activations that autograd keeps for one call."""
    sizes = {}

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        result = call()
    del result
    return list(sizes.values())


def saved_bytes(call):
    return sum(saved_storages(call))
