"""Inputs for the programs, and what they observe."""

import torch

INF, NAN = float("inf"), float("nan")


def rand(*shape, seed=0, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_(grad)


def snap(tensor):
    return None if tensor is None else tensor.detach().clone()


def raised(fn, *args):
    """Name the closest built-in type of the exception that the call raises."""
    try:
        fn(*args)
    except Exception as error:
        return "raised " + next(c.__name__ for c in type(error).__mro__ if c.__module__ == "builtins")
    return "no error"


def with_grads(out, *leaves):
    """The result, and the gradients of a fixed weighting of it."""
    weights = torch.linspace(-1, 1, out.numel()).reshape(out.shape).to(out.dtype)
    return snap(out), torch.autograd.grad(out, leaves, weights, allow_unused=True)


def weights_of(module):
    return [snap(t) for t in module.state_dict().values()]


def tokens(*shape, seed=0):
    return torch.randint(3, 40, shape, generator=torch.Generator().manual_seed(seed))
