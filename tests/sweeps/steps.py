"""The random programs, each followed inside the compiled function by backward and an update of its inputs."""

import sys

import torch

import fulmen
from tests.support.checks import duplicate
from tests.sweeps import programs


def as_step(program):
    def step(*args):
        leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
        results = program(*args)
        losses = [
            (x * torch.arange(x.numel(), device=x.device).view(x.shape).remainder(3)).sum()
            for x in results
            if x.requires_grad
        ]
        results = [x.detach().clone() for x in results]
        if losses:
            torch.autograd.backward(losses)
        with torch.no_grad():
            for x in leaves:
                if x.grad is not None and 0 not in x.stride():
                    x.sub_(x.grad.nan_to_num().clamp(-1, 1), alpha=0.25)
        return results

    return step


def observe(step, args, has_gradients):
    args = duplicate(args)
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    for x in tensors:
        x.grad = torch.ones_like(x) if has_gradients and x.requires_grad else None
    results = step(*args)
    return results, [x.detach() if x.is_floating_point() else x.float() for x in tensors], [x.grad for x in tensors]


def check_step(seed, device):
    """An empty string, or the program and what went wrong."""
    program, source, args = programs.generate(seed, device)
    step = as_step(program)
    compiled = fulmen.jit(step, fullgraph=True)
    try:
        for has_gradients in (False, True, True):
            want = observe(step, args, has_gradients)
            got = observe(compiled, args, has_gradients)
            programs.assert_same(got[0], want[0])
            assert [x is None for x in got[2]] == [x is None for x in want[2]], "other gradients are None"
            pairs = [(a, b) for a, b in zip(got[2], want[2], strict=True) if b is not None]
            assert all(a.stride() == b.stride() or 1 in b.shape or 0 in b.shape for a, b in pairs), "other strides"
            programs.assert_close_gradients([*pairs, *zip(got[1], want[1], strict=True)], want[1], source)
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}\n{programs.describe(args)}\n{source}"
    return ""


if __name__ == "__main__":
    sys.exit(programs.sweep(check_step, __doc__))
