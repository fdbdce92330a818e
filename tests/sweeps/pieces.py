"""Random Python programs with calls that cannot be traced at random places, compared with eager over several calls.

python -m tests.sweeps.pieces [--device cuda] [--first SEED] [--count N] [--workers N]
"""

import contextlib
import io
import random
import sys
import time
import types
import warnings

import torch

import fulmen
from tests.support.checks import assert_same, gradients
from tests.sweeps import programs

FUNCTIONS = 3
CALLS = 5

# `x` and `y` are tensors, `n` is a number, `own` is a list of the function's, and `s` is the state that calls share.
TRACEABLE = """
x = x.sin() + y; y = (x * y).tanh(); x, y = y, x; y = x[torch.tensor([1, 0, 2])]; x = x + s.total; x = x * (n % 3 + 1)
s.total += x.detach().float(); s.total[n % 3] = 1; s.total.mul_(0.5); y = torch.nn.functional.dropout(y)
s.log.append(n); s.log.append(y.detach() * 1); s.count += 1; n += s.count % 2; n = len(own); own.append(x); s.last = own
s.table[n % 2] = n; n += s.table.get(1, 0) % 2; x = x + own[-1]; n += int(x.sum().item() > 0); y = y * random.random()
print(n); x = x if y.mean() > 0 else -x; y = y[s.index]; n += Box(n).doubled % 3; own.append((lambda: y * 2)())
"""
UNTRACEABLE = """
time.time(); n += time.perf_counter() > 0; s.file.write(f'{n} {s.count}'); n += next(s.numbers) % 2; meddle(s, own)
x = x * disabled(len)(own); y = disabled(torch.cos)(y); disabled(s.total.add_)(1); disabled(fail_sometimes)(s)
y = y + eval('x'); n += Clocked(s).n; x = x + sum(each for each in halves(y, s)); x = x + s.sparse @ y.float()
y = y + torch.stack([each * (time.time() > 0) for each in own[:2]]).sum(0)
s.log.append(disabled(torch.is_grad_enabled)())
"""
BLOCKS = """
for n in range(2):|for y in [x, y]:|for n, x in enumerate(own[:2]):|for y in halves(x, s):|for n in {1: 0, 2: 0}:
if n % 2:|if x.sum() > 0:|with torch.no_grad():|with noting(s):|with contextlib.suppress(IndexError):|try:
""".strip().replace("\n", "|")

disabled = torch.compiler.disable


class Box:
    def __init__(self, n):
        self.n = n

    @property
    def doubled(self):
        return self.n * 2


class Clocked:
    def __init__(self, s):
        s.count += 1
        self.n = int(time.time() > 0) + s.count % 2


@disabled
def meddle(s, own):
    s.count += 3
    s.table[1] = len(s.log)
    own.append(own[0] * 2)


def fail_sometimes(s):
    if next(s.numbers) % 3 == 0:
        raise IndexError("for real")


def halves(x, s):
    for _ in range(2):
        s.log.append("half")
        x = x / 2
        yield x


@contextlib.contextmanager
def noting(s):
    s.log.append("in")
    try:
        yield
    finally:
        s.log.append("out")


def random_block(rng, function, depth):
    lines = []
    for _ in range(rng.randint(1, 5 - depth)):
        kind = rng.random()
        if kind < 0.2 and depth < 2:
            head = rng.choice(BLOCKS.split("|"))
            tails = [rng.choice(["except IndexError:", "finally:"])] if head == "try:" else []
            for opening in (head, *tails):
                lines += [opening, *(f"    {line}" for line in random_block(rng, function, depth + 1))]
        elif kind < 0.3 and function + 1 < FUNCTIONS:
            lines.append(f"x = y + f{rng.randrange(function + 1, FUNCTIONS)}(x, n, s)")
        else:
            lines.append(rng.choice(programs.templates(UNTRACEABLE if kind > 0.75 else TRACEABLE)))
    return lines


def random_source(rng):
    lines = []
    for function in range(FUNCTIONS):
        body = ["y, own = x * 2, [x]", *random_block(rng, function, 0), *random_block(rng, function, 0)]
        lines += [f"def f{function}(x, n, s):", *(f"    {line}" for line in body), "    return x + y * n"]
    return "\n".join(lines)


def observe(function, device):
    torch.manual_seed(0)
    random.seed(0)
    s = types.SimpleNamespace(
        total=torch.zeros(3, 2, device=device),
        sparse=torch.eye(3, device=device).flip(0).to_sparse(),
        log=[],
        count=0,
        table={},
        file=io.StringIO(),
        numbers=iter(range(1 << 30)),
        last=None,
    )
    seen = []
    with contextlib.redirect_stdout(s.file):
        for call in range(CALLS):
            x = torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True)
            # On a GPU a bad index would end the process.
            s.index = torch.tensor([0, 2, 7 if call == 3 and device == "cpu" else 1], device=device)
            try:
                result = function(x, call % 2, s)
                seen += [result, gradients(result, x)]
            except IndexError:
                seen.append("raised")
            seen += [s.total.clone(), s.count, len(s.log), dict(s.table), s.last, torch.is_grad_enabled()]
    return seen, s.log, s.file.getvalue(), next(s.numbers), torch.rand(1), random.random()


def check_pieces(seed, device="cpu"):
    """An empty string, or what went wrong."""
    source = random_source(random.Random(seed))
    namespace = dict(globals())
    exec(source, namespace)
    compiled = fulmen.jit(namespace["f0"], executors=["torch"])
    try:
        with warnings.catch_warnings(action="ignore", category=fulmen.FallbackWarning):
            assert_same(observe(compiled, device), observe(namespace["f0"], device), dtype=torch.float32)
    except Exception as error:
        return f"seed {seed}: {error!r}\n{source}"
    return ""


if __name__ == "__main__":
    sys.exit(programs.sweep(check_pieces, __doc__))
