"""Generates random tensor programs and compares them with eager, forward and backward.

python -m tests.sweeps.programs [--device cuda] [--first SEED] [--count N] [--workers N]
"""

import argparse
import os
import random
import sys

import torch

import fulmen
from tests.support.checks import assert_same, duplicate, gradients
from tests.sweeps.parallel import run_jobs

ERRORS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)
REFUSED = object()
SIZES = (1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64)
DTYPES = (torch.float64,) * 4 + (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.uint8,
    torch.bool,
)

# Values start as small integers. These keep them exact in every dtype, or round once as eager does, so that
# comparisons, ties and conversions cannot go either way. `a` and `b` are tensors, and `d` and `e` dimensions of `a`.
EXACT = """
{a} + {b}; {a} - {b}; {a} * {b}; -{a}; {a}.abs(); {a} * 2; 3 - {a}; {a} + 0.5; {a} // 2; {a} % 3; {a}.relu()
torch.maximum({a}, {b}); {a}.clamp(-1, 2); {a} > {b}; {a} == 1; torch.where({a} > 0, {a}, {b}); {a} & {b}
{a}.masked_fill({b} > 0, 1); {a}.to({dtype}); {a}.clone(); {a}.contiguous(); {a}.detach(); {a}.sign()
{a}.transpose({d}, {e}); {a}.movedim({d}, 0); {a}.unsqueeze({d}); {a}.squeeze(); {a}.flatten({d}); {a}.reshape(-1)
{a}.select({d}, {i}); {a}.narrow({d}, {i}, 1); {a}[..., {i}::2]; {a}[{i}:]; {a}.chunk(2, {d})[-1]; {a}.expand_as({b})
{a}.unflatten({d}, (2, -1)); {a}.diagonal(0, {d}, {e}); {a}.flip({d}); {a}.tril(); {a}.roll(1, {d})
torch.cat([{a}, {b}], {d}); torch.stack([{a}, {a} * 2], {d}); torch.nn.functional.pad({a}, (1, {i}))
{a}.sum({d}); {a}.sum({d}, keepdim=True); {a}.sum(); {a}.amax({d}, keepdim=True); {a}.min({d})[0]; {a}.argmax({d})
{a}.any({d}); {a}.cumsum({d}); {a}.gather({d}, {a}.argmin({d}, keepdim=True)); torch.zeros_like({a})
{a}[torch.arange(2, device={a}.device) - 1]; {a} @ {b}.mT; {a} if {b}.sum() > 0 else {a} + 1
{a}.scatter_add({d}, {b}.long().expand_as({a}) % {a}.size({d}), {a}); {a}.sign().cumprod({d}); {a}.flip({d}).cumsum({d})
{a}.index_add({d}, torch.arange({a}.size({d}), device={a}.device) // 2, {a}); {a}.cumsum({d}).sum({e})
{a}.scatter_reduce({d}, {a}.argmax({d}, keepdim=True).expand_as({a}), {a}.flip({e}), "amin", include_self=False)
{a}.index_put_((torch.arange(3, device={a}.device) % {a}.size(0),), {b}.flatten()[0].clone(), accumulate=True)
{a}.add_({b}); {a}.mul_(2); {a}.copy_({b}); {a}.zero_(); {a}.clamp_(min=0); {a}.masked_fill_({b} > 0, 2)
{a}.select({d}, {i}).fill_(3); {a}[{i}:].sub_(1); {a}.narrow({d}, 0, 1).copy_({a}.amax({d}, keepdim=True))
"""

# These come last, on float64.
INEXACT = """
{a}.softmax({d}); {a}.log_softmax({d}); {a}.mean({d}); {a}.tanh() * {a}.sin(); {a}.logsumexp({d}); {a}.sigmoid()
{a}.logcumsumexp({d}); {a}.cos().cumprod({d})
torch.nn.functional.layer_norm({a}, {a}.shape[-1:]); torch.nn.functional.gelu({a}); {a} / ({a}.abs().sum({d}) + 1).sum()
"""


def templates(text):
    return [template.strip() for template in text.replace("\n", ";").split(";") if template.strip()]


def random_input(rng, shape, device):
    shape = [size if rng.random() < 0.85 else 1 for size in shape[rng.choice((0, 0, 0, 1)) :]]
    dtype, order = rng.choice(DTYPES), list(range(len(shape)))
    if rng.random() < 0.3:
        rng.shuffle(order)
    step, start = rng.choice(((1, 0), (1, 0), (1, 1), (2, 0)))
    count = torch.Size(shape).numel()
    memory = torch.randint(0 if dtype == torch.uint8 else -3, 4, (start + count * step,)).to(device, dtype)
    x = memory[start::step].view([shape[dim] for dim in order]).movedim(list(range(len(order))), order)
    return x.detach().requires_grad_(dtype == torch.float64 and rng.random() < 0.7)


def define(lines, inputs, outputs):
    source = f"def program({', '.join(inputs)}):\n" + "".join(f"    {line}\n" for line in lines)
    source += f"    return {', '.join(outputs)},\n"
    namespace = {"torch": torch}
    exec(source, namespace)
    return namespace["program"], source


def is_tame(x):
    """Small enough to be quick, and exact in bfloat16."""
    return x.numel() <= 40_000 and bool(((x.double().abs() <= 64) & (x.double() * 2 % 1 == 0)).all())


def generate(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
    args = [random_input(rng, shape, device) for _ in range(rng.randint(1, 3))]
    return *define(*grow(rng, args, {}, EXACT, INEXACT)), args


def grow(rng, args, numbers, exact, inexact):
    """Grows a program one line at a time, keeping the lines that eager accepts. `numbers` follow `args`, by name."""
    names = [f"x{i}" for i in range(len(args))]
    inputs, values, lines, length = [*names, *numbers], args, [], rng.randint(2, 14)
    for _ in range(200):
        if len(lines) > length:
            break
        is_last = len(lines) == length
        a = max(rng.randrange(len(names)), rng.randrange(len(names)))
        d, e = (rng.randrange(max(values[a].ndim, 1)) for _ in range(2))
        template = rng.choice(templates(inexact if is_last else exact))
        operand = f"{names[a]}.double()" if is_last else names[a]
        # A cast of a negative number to uint8 is undefined.
        dtype = rng.choice([dtype for dtype in DTYPES if dtype != torch.uint8])
        text = template.format(a=operand, b=rng.choice(names), d=d, e=e, i=rng.randrange(3), dtype=dtype)
        if ".copy_(" in text and values[a].dtype == torch.uint8:
            continue
        line, name = f"v{len(lines)} = {text}", f"v{len(lines)}"
        try:
            mine = duplicate(args)
            found = define([*lines, line], inputs, [*names, name])[0](*mine, **numbers)
            gradients(found, [x for x, original in zip(mine, args, strict=True) if original.requires_grad])
        except ERRORS:
            continue
        if "_(" in text and overlaps_itself(found, names, text, found[-1]):
            continue
        if is_last or all(map(is_tame, found)):
            lines, names, values = [*lines, line], [*names, name], found
    outputs = [*rng.sample(names, min(len(names), rng.randint(0, 4))), names[-1]]
    return lines, inputs, outputs


def overlaps_itself(values, names, text, written):
    """Whether an in-place op reads or writes elements that it also writes elsewhere, so that order matters."""
    storage = written.untyped_storage().data_ptr()
    readers = [x for x, name in zip(values, names, strict=False) if f"({name})" in text or f"({name} " in text]
    return 0 in written.stride() or any(x.untyped_storage().data_ptr() == storage for x in readers)


def aliasing(tensors):
    addresses = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
    return [
        [(a is b, p == q) for b, q in zip(tensors, addresses, strict=True)]
        for a, p in zip(tensors, addresses, strict=True)
    ]


def differentiate_carelessly(used, cotangents, tensors, leaves, rng):
    """Overwrites a tensor, and then runs passes that free their graph, for as long as autograd allows."""
    rng.choice(tensors).detach().zero_()
    found = []
    for x, cotangent in zip(used, cotangents, strict=True):
        asked = [leaf for leaf in leaves if rng.random() < 0.6] or leaves
        try:
            found += torch.autograd.grad(x, asked, cotangent, allow_unused=True)
        except RuntimeError as error:
            if "second time" not in str(error) and "inplace operation" not in str(error):
                raise
            return [*found, REFUSED]
    return found


def differentiate(results, inputs, leaves, rng):
    """Uses some results and leaves the rest alone. Gives the gradients of the leaves, and of the results it watches."""
    tracked = [x for x in results if x.requires_grad]
    used = [x for x in tracked if rng.random() < 0.6] or tracked[-1:]
    watched = [x for x in tracked if rng.random() < 0.4]
    style = rng.choice(("backward", "backward", "grad", "one by one", "create_graph", "careless"))
    if not used:
        return []
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(x.shape, generator=generator).to(x) for x in used]
    if style == "careless":
        return differentiate_carelessly(used, cotangents, [*results, *inputs], leaves, rng)
    if style in ("grad", "create_graph"):
        asked = [x for x in leaves if rng.random() < 0.7] + watched or leaves
        found = torch.autograd.grad(used, asked, cotangents, allow_unused=True, create_graph=style == "create_graph")
        return [None if grad is None else grad.detach() for grad in found]
    for x in watched:
        _ = x.grad_fn  # Or eager's `register_hook` crashes on a view whose base has been written to.
        x.retain_grad() if rng.random() < 0.5 else x.register_hook(lambda grad: None if grad is None else grad * 2)
    if style == "backward":
        torch.autograd.backward(used, cotangents)
    for x, cotangent in zip(used, cotangents, strict=True) if style == "one by one" else ():
        x.backward(cotangent, retain_graph=True)
    return [x.grad for x in (*leaves, *watched) if x.is_leaf or x.retains_grad]


def observe(fn, args, seed=0):
    mine = duplicate(args)
    tensors = [x for x in mine if isinstance(x, torch.Tensor)]
    leaves = [x for x in tensors if x.requires_grad]
    results = fn(*mine)
    grads = differentiate(results, tensors, leaves, random.Random(seed))
    return (results, tensors, aliasing([*results, *tensors])), grads


def assert_agrees(compiled, program, source, args, seed=0):
    (got, got_grads), (want, want_grads) = observe(compiled, args, seed), observe(program, args, seed)
    with torch.no_grad():  # A tensor that was overwritten carelessly may have no valid history left.
        assert_same(got, want)
    if want_grads and want_grads[-1] is REFUSED:  # Compiled code may still have what it needs.
        want_grads.pop()
        del got_grads[len(want_grads) :]
    assert not any(grad is REFUSED for grad in got_grads)
    assert [grad is None for grad in got_grads] == [grad is None for grad in want_grads]
    pairs = [(a, b) for a, b in zip(got_grads, want_grads, strict=True) if b is not None]
    assert_close_gradients(pairs, want[1], source)


def assert_close_gradients(pairs, inputs, source):
    # A gradient may have passed through any dtype that the program converts to.
    dtypes = {x.dtype for x in inputs} | {dtype for dtype in DTYPES if str(dtype) in source} | {torch.float32}
    rounding = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    for a, b in pairs:
        largest = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
        torch.testing.assert_close(a, b, rtol=0, atol=64 * rounding * (1 + largest), equal_nan=True)


def describe(args):
    return [
        f"{x.dtype}{list(x.shape)} strides {x.stride()} grad {x.requires_grad}" if isinstance(x, torch.Tensor) else x
        for x in args
    ]


def check_program(seed, device):
    """An empty string, or the program and what went wrong."""
    program, source, args = generate(seed, device)
    compiled = fulmen.jit(program, fullgraph=True)
    try:
        for call in range(3):
            assert_agrees(compiled, program, source, args, 3 * seed + call)
    except Exception as error:
        return f"seed {seed}: {type(error).__name__}: {error}\n{describe(args)}\n{source}"
    return ""


def jobs_from_command_line(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    return [(seed, options.device) for seed in range(options.first, options.first + options.count)], options.workers


def sweep(check, description):
    jobs, workers = jobs_from_command_line(description)
    failures = 0
    for (seed, _), problem in run_jobs(check, jobs, workers):
        if problem != "":
            failures += 1
            print(problem or f"seed {seed}: the process died", flush=True)
    print(f"{len(jobs)} programs: {failures} wrong")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(sweep(check_program, __doc__))
