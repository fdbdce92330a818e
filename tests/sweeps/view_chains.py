"""Generates long chains of views and rearrangements of a large tensor, and compares them with eager.

Every element is distinct and every step is exact, so one wrong index shows. Odd seeds compile with symbolic sizes.

python -m tests.sweeps.view_chains [--device cuda] [--first SEED] [--count N] [--workers N]
"""

import math
import random
import sys

import torch

from tests.support.checks import strict
from tests.sweeps.programs import define, sweep

FACTORS = (2, 2, 3, 3, 4, 5, 6, 7, 8, 16, 17, 31, 64, 256)
MOST_ELEMENTS = 300_000

# Each keeps `x` flat and as long as it was. That length is a multiple of `4 * a * b`.
STEPS = (
    "x.view({a}, -1).t().reshape(-1)",
    "x.view(-1, {a}).t().reshape(-1)",
    "x.view({a}, -1, {b}).permute({order}).reshape(-1)",
    "x.view(2, {a}, -1, {b}, 2).movedim({d}, 4).transpose(0, 1).flatten()",
    "torch.pixel_shuffle(x.view(-1, 4, {a}, {b}), 2).flatten()",
    "torch.pixel_unshuffle(x.view(-1, 1, 2 * {a}, 2 * {b}), 2).flatten()",
    "torch.channel_shuffle(x.view(1, 2 * {a}, -1, {b}), {a}).flatten()",
    "x.view({a}, -1, {b}).roll({shift}, {d}).flatten()",
    "x.view({a}, -1, {b}).flip({d}).flatten()",
    "x.view({a}, -1).rot90().flatten()",
    "torch.nn.functional.pad(x.view(-1, 4 * {a}), (1, -1), value=0.5).flatten()",
    "torch.nn.functional.pad(x.view({a}, -1), (0, 3)).t().flatten()[: len(x)]",
    "torch.cat([x[::2], x[1::2]])",
    "torch.stack(x.view({a}, -1).chunk(2, 1), -1).flatten()",
    "x.view({a}, -1).repeat(2, 1).t().flatten()[1::2].contiguous()",
    "x.view(-1, {b}).repeat_interleave(2, 0).view(2, -1).sum(0)",
    "x + x.view({b}, -1).t().flatten()",
)


def generate(rng):
    """The function, its source, and what the length of its argument must be a multiple of."""
    factors = []
    for factor in rng.choices(FACTORS, k=rng.randint(2, 8)):
        if 4 * math.prod(factors) * factor <= MOST_ELEMENTS // 3 or len(factors) < 2:
            factors.append(factor)
    steps = rng.sample(STEPS, rng.choice((1, 2, 4, len(STEPS))))
    lines = []
    for _ in range(rng.randint(4, 24)):
        a, b = rng.sample(factors, 2)
        order, shift = rng.sample(range(3), 3), rng.randint(-9, 9)
        step = rng.choice(steps).format(a=a, b=b, d=rng.randrange(3), order=order, shift=shift)
        lines.append(f"x = {step}{rng.choice(('', ' + 1'))}")
    return *define(lines, ["x"], ["x"]), 4 * math.prod(factors)


def observe(fn, length, device):
    x = torch.arange(length, dtype=torch.float64, device=device, requires_grad=True)
    (y,) = fn(x)
    return y, torch.autograd.grad(y, x, x.detach())


def check_program(seed, device):
    """An empty string, or the program and what went wrong."""
    program, source, unit = generate(random.Random(seed))
    count = max(MOST_ELEMENTS // unit, 3)
    is_symbolic = seed % 2 == 1
    compiled = strict(program, cache="symbolic values") if is_symbolic else strict(program)
    for length in (unit * count, unit * (count - 1), unit) if is_symbolic else (unit * count,):
        try:
            got, want = observe(compiled, length, device), observe(program, length, device)
            torch.testing.assert_close(got, want, rtol=0, atol=0)
        except Exception as error:
            return f"seed {seed}, length {length}: {type(error).__name__}: {error}\n{source}"
    return ""


if __name__ == "__main__":
    sys.exit(sweep(check_program, __doc__))
