"""Calls each random program at several sizes and with changing numbers, and compares every call with eager.

python -m tests.sweeps.symbolic_programs [--device cuda] [--first SEED] [--count N] [--workers N]
"""

import collections
import random
import re
import sys
import warnings

import torch

import fulmen
from tests.support.checks import duplicate
from tests.sweeps import programs
from tests.sweeps.parallel import run_jobs

# `n` is an int and `f` a float. Differences and quotients of sizes reach 0 and 1, as do sizes that depend on values.
OWN_EXACT = """
{a} + n; {a} * f; n - {a}; {a} // n; {a} % n; {a} > f; {a}.clamp(-n, f); {a}.add({b}, alpha=n)
{a}.masked_fill({b} > 0, f); torch.full_like({a}, n); {a}.fill_(f); {a} + {b}.size(-1) % 4; {a}.tril(n)
{a}[:n]; {a}[..., n:]; {a}[..., -n:]; {a}[::n]; {a}[n]; {a}[..., 1:]; {a}[:-1]; {a}[2:]; {a}[1:-1]
{a}[..., : {a}.size(-1) // 2]; {a}[: {b}.size(0)]; {a}[1:] - {a}[:-1]; {a}[n : n + 1].mul_(2)
{a}.split(n, {d})[0]; {a}.split([1, {a}.size({d}) - 1], {d})[1]; {a}.roll(n, {d}); {a}.repeat(n, 1, 1)
{a}.reshape({a}.size(0), -1); {a}.view(-1, {a}.size(-1)); {a}.flatten().view({a}.shape)
torch.nn.functional.pad({a}, (n, 0)); torch.arange({a}.size({d}), device={a}.device) % 5
{a}.new_ones({a}.size({d}) - 1, n); torch.cat([{a}[2:], {a}[:1]]); {a}.all({d}); {a}.squeeze({d})
{a}[{a} > 1]; {a}[{a}.flatten(1).sum(1) > 2]; {a}.nonzero() % 3; {a}[: int(({b} > 2).any()) + 1]
{a}.index_select(0, ({a}.reshape(len({a}), -1)[:, 0] > 1).nonzero()[:, 0]); {a}.masked_select({b} > 2)
"""

OWN_INEXACT = """
{a}.var({d}); {a}.norm(dim={d}); {a}.abs().add(1) ** f; {a} ** n; {a} / f; {a}.lerp({a}.sin(), f)
{a}.addcmul({a}, {a}, value=f); torch.nn.functional.leaky_relu({a}, f); torch.nn.functional.elu({a}, f)
{a} / {a}.size({d}); torch.nn.functional.mse_loss({a}, {a}.cos()); {a} * {a}.size(-1) ** -0.5
"""

SMALL_SIZES = (2, 2, 3, 3, 4, 5, 7, 8, 17)
SMALL_CALLS = 5

# Calls in which no two sizes are equal and none is near an edge. One compilation should serve them all.
ROOMY_SHAPES = ((12, 16, 20), (16, 24, 28), (20, 28, 36), (24, 32, 44))
MOST_ROOMY_COMPILATIONS = 2

# Lines that decide on a value or on a size that comes from one, and those that may pin a step or a length.
DECIDING = (" if ", "nonzero", "masked_select", "> 1]", "> 2]", "int(", "::n", "split(n", "diagonal")


def make_calls(rng, device):
    """Arguments that differ in sizes and numbers, but not in dtypes or in the order of strides."""
    rank, input_seeds = rng.randint(1, 3), [rng.random() for _ in range(rng.randint(1, 3))]

    def call(shape, n, f):
        return [*(programs.random_input(random.Random(seed), shape[:rank], device) for seed in input_seeds), n, f]

    small = [
        call(
            rng.choices(SMALL_SIZES, k=3), rng.choice((-1, 0, 1, 1, 2, 2, 3, 5)), rng.choice((-1.5, 0.0, 0.5, 2.0, 3.0))
        )
        for _ in range(SMALL_CALLS)
    ]
    return small, [call(shape, 2 + index, 1.0 + index) for index, shape in enumerate(ROOMY_SHAPES)]


def reaches_results(source, error):
    """Whether the results depend on the line that raised. Compiled code drops other lines, with their errors."""
    lines = source.splitlines()
    frame = error.__traceback__.tb_next
    if frame.tb_frame.f_code.co_name != "program":
        return True
    if re.search(r"(zero|fill|copy)_\(", source):  # What the line gave may have been overwritten.
        return False
    needed = set(re.findall(r"v\d+", lines[-1]))
    for line in reversed(lines[1:-1]):
        if line.split()[0] in needed and not re.search(r"_like|new_ones|size\(|shape| if ", line):
            needed.update(re.findall(r"v\d+", line))
    return lines[frame.tb_lineno - 1].split()[0] in needed


def check_call(compiled, program, source, every_value, args):
    try:
        values = every_value(*duplicate(args))
        programs.observe(program, args)
    except programs.ERRORS as refusal:
        try:
            programs.observe(compiled, args)
        except programs.ERRORS as error:
            assert not isinstance(error, fulmen.CaptureError), error
            return
        assert not reaches_results(source, refusal), f"only eager raised: {refusal}"
        return
    if all(map(programs.is_tame, values[:-1])):
        programs.assert_agrees(compiled, program, source, args)


def check_program(seed, device):
    """An empty string, or the program and what went wrong; and how many compilations its small calls took."""
    warnings.simplefilter("ignore")
    rng = random.Random(seed)
    torch.manual_seed(seed)
    small, roomy = make_calls(rng, device)
    *tensors, n, f = small[0]
    lines, inputs, outputs = programs.grow(
        rng, tensors, {"n": n, "f": f}, programs.EXACT + OWN_EXACT, programs.INEXACT + OWN_INEXACT
    )
    program, source = programs.define(lines, inputs, outputs)
    every_value = programs.define(lines, inputs, [*inputs[:-2], *(line.split()[0] for line in lines)])[0]
    counts, args = [], small[0]
    try:
        for calls in (small, roomy):
            compiled = fulmen.jit(program, fullgraph=True, cache="symbolic values")
            for args in calls:
                check_call(compiled, program, source, every_value, args)
            counts.append(1 + len(fulmen.explain(compiled).recompilations))
        if not any(word in source for word in DECIDING):
            assert counts[1] <= MOST_ROOMY_COMPILATIONS, fulmen.explain(compiled)
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}\n{programs.describe(args)}\n{source}", 0
    return "", counts[0]


def main():
    jobs, workers = programs.jobs_from_command_line(__doc__)
    failures, compilations = 0, collections.Counter()
    for (seed, _), result in run_jobs(check_program, jobs, workers):
        problem, count = result or (f"seed {seed}: the process died", 0)
        if problem:
            failures += 1
            print(problem, flush=True)
        else:
            compilations[count] += 1
    print(f"programs by their compilations for {SMALL_CALLS} small calls: {dict(sorted(compilations.items()))}")
    print(f"{len(jobs)} programs: {failures} wrong")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
