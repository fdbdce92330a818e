"""Integers and indices near and past 32 and 64 bits, and programs whose formulas keep growing."""

import operator
import random
import signal

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import NO_GPU, assert_same, check, kernel_count, strict


def outcome(fn, *args):
    try:
        return fn(*args)
    except (ArithmeticError, ValueError, IndexError, RuntimeError, TypeError) as error:
        return type(error)


def check_calls(fn, calls, **options):
    compiled = strict(fn, **options)
    for args in calls:
        assert_same(outcome(compiled, *args), outcome(fn, *args))
    return compiled


def random_integer(rng):
    power = 2 ** rng.choice((1, 2, 3, 8, 16, 30, 31, 32, 40, 53, 61, 62, 63, 64, 90))
    return rng.choice((power, power - 1, rng.randrange(power), rng.randrange(power))) * rng.choice((1, 1, -1))


FORMULAS = (
    *(f"{{a}} {name} {{b}}" for name in ("+", "-", "*", "//", "%", "&", "|", "^")),
    *(f"{{a}} {name} ({{k}})" for name in ("+", "*", "//", "%", "&")),
    "({a} * {k} + {b}) % {m}",
    "({a} * {k} + 1) % {m}",
    "{k} - {a}",
    "({k}) // {a}",
    "{a} << {b} % 70",
    "{a} >> {b} % 70",
    "{a} ** {small}",
    "({k}) ** ({a} % 5)",
    "pow({a}, {small}, {m})",
    "-{a}",
    "~{a}",
    "abs({a})",
    "max({a}, {b})",
    "divmod({a}, {m})[{small} % 2]",
    "int({a} / {m})",
    "{a} if {a} < {k} else {b}",
    "{a} if {a} % {m} == {b} % 2 else {b}",
    "len(range({a} % {m} % 9))",
)


@pytest.mark.parametrize("seed", range(150))
def test_random_arithmetic_gives_pythons_results(seed):
    rng = random.Random(seed)
    names, lines = ["a", "b"], []
    for step in range(rng.randint(2, 9)):
        numbers = {"k": random_integer(rng), "m": abs(random_integer(rng)) + 1, "small": rng.randrange(6)}
        lines.append(f"v{step} = " + rng.choice(FORMULAS).format(a=names[-1], b=rng.choice(names), **numbers))
        names.append(f"v{step}")
    namespace = {}
    exec("def fn(a, b):\n" + "".join(f"    {line}\n" for line in lines) + f"    return {', '.join(names)}", namespace)
    small = [(rng.randint(-3, 12), rng.randint(-3, 12)) for _ in range(6)]
    large = [(random_integer(rng), random_integer(rng)) for _ in range(6)]
    check_calls(namespace["fn"], small + large if seed % 2 else large + small, cache="symbolic values")


@pytest.mark.parametrize(("factor", "modulus"), [(48271, 2**31 - 1), (1664525, 2**32), (2**30 + 3, 10**9 + 7)])
def test_a_congruential_generator_compiles_once(factor, modulus):
    def fn(x, state):
        for step in range(200):
            state = (state * factor + step) % modulus
        return x + state % 1000, state

    compiled = check_calls(fn, [(torch.ones(2), state) for state in (5, 0, 77, 10**9, 3)], cache="symbolic values")
    assert fulmen.cache_misses(compiled) == 1


@pytest.mark.parametrize("step", [lambda n: n + n // 3, lambda n: n * n % 1009, lambda n: n // 2 + n % 7 * (n % 5)])
def test_a_number_that_is_used_twice_in_each_step(step):
    def fn(n):
        for _ in range(100):
            n = step(n)
        return n

    compiled = check_calls(fn, [(n,) for n in (5, 11, 300)], cache="symbolic values")
    assert fulmen.cache_misses(compiled) == 1


@pytest.mark.parametrize("modulus", [3, 4093, 2**31 - 1, 2**61 - 1])
@pytest.mark.parametrize("use", [lambda n: len(range(n)), lambda n: {n: 1}, lambda n: n == 7, str])
def test_pinning_a_quotient_of_remainders(modulus, use):
    def fn(n):
        return use(n * n // (n % modulus + 1) % modulus), use(n**3 % modulus // (n % modulus + 2)), n * 2**40

    check_calls(fn, [(n,) for n in (7, 11, 3, 0, 8, 2**31 + 5, 7)])


LARGE = (3, 5, 2**31, 2**40, 2**62 - 1, 2**62, 2**63 - 1, 2**63, 2**64, -(2**62), -(2**63), 4)


@pytest.mark.parametrize(
    "fn",
    [
        operator.add,
        lambda x, n: x * (n * n),
        lambda x, n: x[:n] + 1,
        lambda x, n: x[-n : n * 2] + 1,
        lambda x, n: (x[:: abs(n)] + 1).flatten(),  # Eager orders the dimensions by strides in bytes, which overflow.
        lambda x, n: x.roll(n, 0) + 1,
        lambda x, n: x.tril(n) + 1,
        lambda x, n: x.split(n)[0] + 1,
        lambda x, n: x.narrow(0, n, n) + 1,
        lambda x, n: x[0, :1].expand(n, n)[-1, :2] + 1,
        lambda x, n: torch.arange(n - 5, n - 2),
    ],
)
@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_a_large_number_as_an_argument_of_an_op(fn, cache):
    check_calls(fn, [(torch.arange(12).view(6, 2), n) for n in LARGE], cache=cache)


def repeated(step, count):
    def fn(x):
        for _ in range(count):
            x = step(x)
        return x

    return fn


REARRANGEMENTS = {
    "interleave": lambda x: x.view(3, -1).t().reshape(-1) + 1,
    "deal": lambda x: x.view(-1, 6).t().reshape(-1),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x.view(-1, 9, 4, 2), 3).flatten(),
    "roll": lambda x: x.view(6, -1).roll(5, 1).t().flatten(),
    "evens_first": lambda x: torch.cat([x[::2], x[1::2]]),
}


@pytest.mark.parametrize("count", [4, 30])
@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_a_chain_of_rearrangements(name, count, device):
    x = torch.arange(9.0 * 2**15, dtype=torch.float64, device=device, requires_grad=True)
    compiled = check(repeated(REARRANGEMENTS[name], count), x)
    assert kernel_count(compiled) <= count // 2


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_a_chain_of_rearrangements_with_symbolic_sizes(name, device):
    calls = [(torch.arange(72.0 * n, device=device),) for n in (35, 1001, 2)]
    check_calls(repeated(REARRANGEMENTS[name], 24), calls, cache="symbolic values")


def test_a_long_chain_of_views_of_a_value_that_is_not_stored(device):
    def fn(x):
        x = x + 1
        for _ in range(40):
            x = x.view(6, 5, -1).permute(2, 0, 1).view(-1, 30).t().view(-1)[:]
        return x * 2

    check(fn, torch.arange(210.0, device=device))


def test_a_value_behind_very_many_views_is_stored():
    check(lambda x: repeated(torch.t, 601)(x + 1) * 2, torch.randn(5, 7), kernels=2)


@pytest.mark.parametrize("rank", [6, 14])
def test_slicing_every_dimension_of_symbolic_size(rank):
    def fn(x):
        return (x[(slice(1, None),) * rank] + 1).transpose(0, -1).flatten()

    check_calls(fn, [(torch.randn(3, *[2] * (rank - 2), last),) for last in (4, 5)], cache="symbolic values")


def far_rows(x, rows):
    """Elements whose place in the expanded tensor is past 32 bits."""
    return (x + 1).expand(rows, 4, len(x)).view(rows // 2, 8, len(x))[-1 :: rows // 8] * 2


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_places_past_32_bits_in_an_expanded_tensor(cache, device):
    calls = [(torch.arange(5.0, device=device), 2**bits) for bits in (4, 30, 33, 50, 6)]
    check_calls(far_rows, calls, cache=cache)


def spread_out(size, device):
    """Only the pages that are touched take memory on the CPU."""
    x = torch.empty(2**32 + 2**24, dtype=torch.uint8, device=device).as_strided((size, 24), (2**32 // 5, 3))
    return x.copy_(torch.arange(size * 24).view(size, 24))


@pytest.mark.parametrize("cache", ["constant values", "symbolic values"])
def test_offsets_past_32_bits(cache, device):
    def fn(x, rows):
        return x.t().reshape(-1).view(4, -1).flip(1) + 1, x.sum(0), x[rows], F.pad(x, (1, 1, 1, 0)).roll(1, 0)

    compiled = strict(fn, cache=cache)
    for size in (2, 3, 6, 2):
        args = spread_out(size, device), torch.tensor([-1, 0], device=device)
        assert_same(compiled(*args), fn(*args))


@NO_GPU
def test_rearranging_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB of GPU memory")
    fn = repeated(REARRANGEMENTS["interleave"], 3)
    x = torch.randint(256, (3 * 2**30,), dtype=torch.uint8, device="cuda")
    assert torch.equal(strict(fn)(x), fn(x))


def test_ctrl_c_stops_the_compilation_of_kernels(tmp_path, monkeypatch):
    def fn(xs):
        return [(x * 0.618).cosh() for x in xs]

    def presses_once_a_kernel_is_built(*_):
        if any(path.is_file() for path in tmp_path.rglob("*")):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    monkeypatch.setenv("FULMEN_CACHE_DIR", str(tmp_path))
    compiled, xs = strict(fn), [torch.ones(1000 + size) for size in range(400)]
    previous = signal.signal(signal.SIGALRM, presses_once_a_kernel_is_built)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt):
            compiled(xs)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert sum(path.is_file() for path in tmp_path.rglob("*")) < len(xs)
    assert_same(compiled(xs[:1]), fn(xs[:1]))
