"""Programs that could compile without end: they share their pieces, or turn eager after one warning."""

import copy
import functools
import itertools
import random
import time
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen
from checks import assert_same, gradients, names

CALLS, SETTLED_CALLS = 80, 25


def jit(fn, **options):
    """Kernels are not what these tests are about."""
    return fulmen.jit(fn, executors=["torch"], **options)


def layers(count):
    return nn.ModuleList(nn.Linear(8, 8) for _ in range(count))


def rows(count=4):
    return torch.randn(count, 8, requires_grad=True)


def run(function, make_args, calls):
    """The results and the first argument's gradient for each call, and what the generators give next."""
    torch.manual_seed(0)
    random.seed(0)
    for _ in range(calls):
        args = make_args()
        result = function(*args)
        yield result, gradients(result, args[0])
    yield torch.rand(1), random.random()


def settles(fn, make_args=lambda: (rows(),), op="linear", warning=None, reference=None, **options):
    """The last calls all come from the cache, and some of them have `op` compiled."""
    compiled, got, ops = jit(fn, **options), [], set()
    with warnings.catch_warnings(record=True, action="always", category=fulmen.FallbackWarning) as warned:
        for call, result in enumerate(run(compiled, make_args, CALLS), 1):
            got.append(result)
            if call == CALLS - SETTLED_CALLS:
                hits = fulmen.cache_hits(compiled)
            if call > CALLS - 4:
                ops.update(names(fulmen.last_traces(compiled)[0]))
    assert_same(got, list(run(reference or fn, make_args, CALLS)), strides=False)
    assert fulmen.cache_hits(compiled) == hits + SETTLED_CALLS, str(fulmen.explain(compiled))
    assert op in ops
    messages = [str(each.message) for each in warned]
    assert len(messages) == bool(warning) and all(warning in message for message in messages), messages
    assert bool(fulmen.explain(compiled).fallbacks) == bool(warning)
    return compiled


CHUNK_LOOPS = {
    "forward": lambda x: [x[i : i + 16].sum() for i in range(0, len(x), 16)],
    "counted": lambda x: [x[i : i + 16].sum() * n for n, i in enumerate(range(0, len(x), 16))],
    "reversed": lambda x: [x[i : i + 16].sum() for i in reversed(range(0, len(x), 16))],
    "from the end": lambda x: [x[:i].sum() for i in range(len(x), 0, -16)],
    "by count": lambda x: [x[16 * i : min(16 * i + 16, len(x))].sum() for i in range((len(x) + 15) // 16)],
}


@pytest.mark.parametrize("name", CHUNK_LOOPS)
def test_a_loop_over_chunks_guards_on_its_trips(name):
    fn = CHUNK_LOOPS[name]
    compiled = jit(fn, fullgraph=True, dynamic=True)
    for length in (20, 18, 31, 25, 40, 47, 35, 22):
        x = rows(length)
        assert_same(compiled(x), fn(x))
    assert fulmen.cache_misses(compiled) == 2


def test_symbolic_ranges_have_pythons_items():
    def fn(start, stop, step):
        kept = range(start, stop, step)
        return [i for i in range(start, stop, step)], list(range(stop)), (kept.stop, kept)  # noqa: C416

    def loop(start, stop, step):
        return [i for i in range(start, stop, step)]  # noqa: C416

    generator = random.Random(0)
    for function in (fn, loop):
        compiled = jit(function, fullgraph=True, dynamic=True)
        for _ in range(60):
            args = generator.randint(-6, 6), generator.randint(-6, 6), generator.choice([-3, -1, 1, 2, 5])
            assert compiled(*args) == function(*args)
        with pytest.raises(ValueError, match="must not be zero"):
            compiled(1, 5, 0)


@pytest.mark.parametrize(
    "padding",
    [lambda n: -n % 16, lambda n: (16 - n % 16) % 16, lambda n: 16 - n % 16, lambda n: (n + 15) // 16 * 16 - n],
)
def test_padding_to_a_multiple_stays_symbolic(padding, device):
    def fn(x):
        added = padding(len(x))
        chunks = nn.functional.pad(x, (0, 0, 0, added)).view(-1, 16, 8).softmax(1).flatten(0, 1)
        return chunks[: len(chunks) - added] * x

    compiled = fulmen.jit(fn, fullgraph=True)
    for length in (20, 37, 41, 50, 99, 33, 5, 9, 12, 70):
        x = rows(length).detach().to(device).requires_grad_()
        got, want = compiled(x), fn(x)
        assert_same((got, gradients(got, x)), (want, gradients(want, x)))
    assert fulmen.cache_misses(compiled) <= 3, str(fulmen.explain(compiled))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: max(a - b, 0),
        lambda a, b: torch.sym_max(a - b, 0),
        lambda a, b: min([a, b, 5]),
        lambda a, b: min(a / 2, b / 3),
        lambda a, b: torch.ones(max(a, b)).sum(),
    ],
)
def test_min_and_max_need_no_guard(fn):
    compiled = jit(fn, fullgraph=True, cache="symbolic values")
    for pair in ((3, 9), (9, 3), (4, 4), (8, 7)):
        assert_same(compiled(*pair), fn(*pair))
    assert fulmen.cache_misses(compiled) == 1


def test_max_keeps_the_winners_class():
    compiled = jit(lambda a, b: max(a, b), fullgraph=True, cache="symbolic values")
    assert [repr(compiled(*pair)) for pair in ((3, 2.5), (2, 2.5), (2, 2.0))] == ["3", "2.5", "2"]


def test_a_reshape_by_a_number_that_varies():
    compiled, x = jit(lambda x, n: x.reshape(n, -1).sum(-1), fullgraph=True, dynamic=True), torch.rand(6, 4, 8)
    for count in (48, 12, 3):
        assert_same(compiled(x, count), x.reshape(count, -1).sum(-1))
    assert fulmen.cache_misses(compiled) == 1


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("draw", [lambda: torch.rand([]), random.random])
def test_dropped_layers(draw, fullgraph):
    stack = layers(12)

    def fn(x):
        for depth, layer in enumerate(stack):
            if draw() > 0.3:
                update = layer(x).tanh()
                x = x + update / (depth + 1)
        return x

    assert fulmen.cache_misses(settles(fn, fullgraph=fullgraph)) < 12


def test_blocks_that_drop_themselves_and_keep_statistics():
    class Block(nn.Sequential):
        def forward(self, x):
            return x if torch.rand([]) < 0.3 else x + checkpoint(self[0], self[1](x), use_reentrant=False)

    model = nn.Sequential(*(Block(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(8)))
    reference = copy.deepcopy(model)
    settles(model, lambda: (rows(32),), reference=reference)
    assert_same(model.state_dict(), reference.state_dict())


def test_branches_in_a_row():
    a, b, c, d, e, f, g = layers(7)

    def fn(x):
        x = a(x) if random.random() > 0.5 else x
        x = b(x) if random.random() > 0.5 else x
        x = c(x) if random.random() > 0.5 else x
        x = d(x) if random.random() > 0.5 else x
        x = e(x) if random.random() > 0.5 else x
        x = f(x) if random.random() > 0.5 else x
        return g(x) if random.random() > 0.5 else x

    settles(fn)


def test_layers_that_are_switched_from_outside():
    stack = layers(10)

    def fn(x):
        for layer in stack:
            if layer.is_on:
                x = layer(x)
        return x

    def make_args():
        for layer in stack:
            layer.is_on = random.random() > 0.5
        return (rows(),)

    settles(fn, make_args)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("chosen", [lambda routes: routes.unique().tolist(), lambda routes: routes.unique()])
def test_routed_experts(chosen, fullgraph):
    experts = layers(16)

    def fn(x, routes):
        result = torch.zeros_like(x)
        for expert in chosen(routes):
            (mine,) = torch.where(routes == expert)
            result.index_add_(0, mine, experts[expert](x[mine]))
        return result

    settles(fn, lambda: (rows(12), torch.randint(len(experts), (12,))), fullgraph=fullgraph)


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
@pytest.mark.parametrize("earlier_calls", [0, 10])
@pytest.mark.parametrize("reads_clock", [False, True])
def test_a_checkpoints_rerun_finds_the_pieces_of_its_first_run(earlier_calls, reads_clock):
    stack = layers(6)

    def fn(x):
        for layer in stack:
            if reads_clock:
                time.perf_counter()
            if torch.rand([]) > 0.4:
                x = x + layer(x).tanh()
        return x

    def thrice(function):
        for _ in range(earlier_calls):
            function(rows())
        once = functools.partial(checkpoint, function, use_reentrant=False)
        return lambda x: once(once(once(x)))

    assert_same(*[list(run(thrice(function), lambda: (rows(),), 12)) for function in (jit(fn), fn)], strides=False)


def test_a_loop_until_a_value_is_small():
    def fn(x):
        while x.norm() > 1:
            x = x * 0.8
        return x

    settles(fn, lambda: (rows() * random.uniform(1, 1000),), op="mul")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: sum(x[i : i + 4].sin().sum() for i in range(0, len(x), 4)),
        lambda x: torch.cat([chunk.sin() for chunk in x.split(4)]),
        lambda x: torch.stack([row.sin() for row in x]),
    ],
)
def test_a_loop_with_any_number_of_trips(fn):
    settles(fn, lambda: (rows(random.randint(2, 60)),), op="sin")


def test_a_list_of_any_length():
    (layer,) = layers(1)
    make_args = lambda: ([rows(random.randint(1, 4)) for _ in range(random.randint(1, 30))],)  # noqa: E731
    settles(lambda xs: layer(torch.cat([x.sin() for x in xs])), make_args, warning="len(xs) was")


def test_counts_of_0_and_1_in_a_list_do_not_multiply():
    compiled = jit(lambda xs: torch.cat(xs).sum(0), fullgraph=True)
    for _ in range(60):
        xs = [torch.randn(count, 4) for count in torch.randint(4, (6,)).tolist()] + [torch.randn(3, 4)]
        assert_same(compiled(xs), torch.cat(xs).sum(0))
    assert fulmen.cache_misses(compiled) <= 6, str(fulmen.explain(compiled))


def test_hooks_that_pile_up():
    model = nn.Sequential(*layers(3))
    compiled = jit(model)
    with pytest.warns(fulmen.FallbackWarning, match=r"_forward_hooks\) was") as warned:
        for _ in range(20):
            model[0].register_forward_hook(lambda module, args, output: output + 0.01)
            x = rows()
            assert_same(compiled(x), model(x))
    assert (len(warned), fulmen.cache_hits(compiled) > 10) == (1, True)
    assert names(fulmen.last_traces(compiled)[0]).count("linear") == 2


def test_a_function_that_only_keeps_books_runs_whole():
    (layer,) = layers(1)

    def positions(kinds):
        runs = [len(list(group)) for _, group in itertools.groupby(kinds.tolist())]
        return torch.cat([torch.arange(length) for length in runs])

    def make_args():
        count = random.randint(2, 50)
        return rows(count), torch.randint(2, (count,))

    settles(lambda x, kinds: layer(x.sin() + positions(kinds)[:, None]), make_args, warning="Tensor.tolist")


def test_a_text_that_keeps_changing():
    first, second = layers(2)

    def make_args():
        first.label = str(random.random())
        return (rows(),)

    compiled = settles(lambda x: second(first(x) * len(first.label)), make_args, warning=".label was")
    assert names(fulmen.last_traces(compiled)[0]).count("linear") == 2


@pytest.mark.parametrize(
    ("make_rest", "guard"),
    [
        (lambda: (str(random.random()),), r"was \"0\.\d+\" and is now"),
        (lambda: random.choices((False, True), k=12), "was (True|False) and is now"),
    ],
)
def test_a_piece_that_keeps_recompiling_turns_eager(make_rest, guard):
    def fn(x, *rest):
        return x.sin() * len(repr(rest))

    random.seed(0)
    compiled = jit(fn)
    with pytest.warns(fulmen.FallbackWarning, match=f"keeps recompiling.*{guard}") as warned:
        for _ in range(1000):
            args = (torch.ones(2), *make_rest())
            assert_same(compiled(*args), fn(*args))
    assert (len(warned), fulmen.cache_misses(compiled) <= 20) == (1, True)


def test_variants_that_come_back_are_compiled_after_all():
    compiled, x = jit(lambda x, name: x + len(name)), torch.ones(2)
    with pytest.warns(fulmen.FallbackWarning):
        for _ in range(20):
            hits = fulmen.cache_hits(compiled)
            for length in range(30):
                assert_same(compiled(x, "a" * length), x + length)
    assert fulmen.cache_hits(compiled) == hits + 30


def test_fullgraph_goes_on_compiling():
    compiled, x = jit(lambda x, name: x + len(name), fullgraph=True), torch.ones(2)
    for length in range(30):
        assert_same(compiled(x, "a" * length), x + length)
    assert fulmen.cache_misses(compiled) == 30


def test_a_guard_that_fails_seldom_is_left_alone():
    compiled, x = jit(lambda x, name: x + len(name)), torch.ones(2)
    for length, _ in itertools.product(range(12), range(1100)):
        compiled(x, "a" * length)
    assert (fulmen.cache_misses(compiled), fulmen.explain(compiled).fallbacks) == (12, ())


def test_pieces_too_small_to_pay_turn_eager():
    def fn(x):
        return sum(x[i].item() for i in range(20))

    compiled, x = jit(fn), torch.arange(20.0)
    with pytest.warns(fulmen.FallbackWarning, match="small pieces") as warned:
        assert [compiled(x) for _ in range(1000)] == [190.0] * 1000
    assert (len(warned), fulmen.cache_hits(compiled) < 900) == (1, True)


def test_pieces_with_enough_work_stay_compiled():
    def fn(x):
        for _ in range(20):
            x = x.sin() + 1
        return x.cos() if x.sum() > 0 else x

    compiled = jit(fn)
    for _ in range(1000):
        compiled(torch.ones(4))
    assert fulmen.cache_hits(compiled) == 999


def test_an_operator_that_is_looked_up_for_the_first_time():
    """PyTorch keeps it in its namespace, where a retracing then finds it."""
    torch.library.custom_op("settling::twice", lambda x: 2 * x, mutates_args=(), schema="(Tensor x) -> Tensor")
    torch.library.register_fake("settling::twice", torch.empty_like)
    vars(torch.ops.settling).pop("twice", None)

    def fn(x, count):
        count += 1
        y = torch.ops.settling.twice(x)
        return y if y.sum() > 0 else -y

    compiled, count = jit(fn, fullgraph=True), torch.zeros(())
    for sign in (1.0, -1.0):
        assert_same(compiled(torch.full((2,), sign), count), torch.full((2,), 2.0))
    assert count == 2
