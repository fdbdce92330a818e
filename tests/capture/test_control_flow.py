"""`torch.cond`, `torch.while_loop`, `scan`, `map` and `associative_scan` inside compiled functions.

PyTorch runs these through Dynamo, which takes seconds. So most tests compare with the same loops in plain Python.
"""

import types

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map

import fulmen
from checks import assert_same, gradients, segment_count, strict

operators = torch._higher_order_ops
if not hasattr(operators.utils, "_maybe_compile_and_run_fn"):
    pytest.skip("this torch has no scan that Fulmen follows", allow_module_level=True)


def plain_while_loop(goes_on, step, carry):
    while goes_on(*carry):
        carry = step(*carry)
    return carry


def plain_scan(step, carry, xs):
    rows = []
    for at in range(len(tree_leaves(xs)[0])):
        carry, row = step(carry, tree_map(lambda x: x[at], xs))  # noqa: B023
        rows.append(row)
    return carry, tree_map(lambda *column: torch.stack(column), *rows)


PYTORCH = types.SimpleNamespace(cond=torch.cond, while_loop=operators.while_loop, scan=operators.scan)
PLAIN = types.SimpleNamespace(
    cond=lambda holds, first, second, operands: (first if holds else second)(*operands),
    while_loop=plain_while_loop,
    scan=plain_scan,
)


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def observe(result, args):
    """Unlike a Python `if`, PyTorch's operators give zeros for what a result does not depend on."""
    tracked = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
    found = gradients(result, args)
    return result, [torch.zeros_like(x) if each is None else each for x, each in zip(tracked, found, strict=False)]


def compare(fn, *calls, compilations=1, **options):
    """Makes each call twice, since a subgraph is not compiled during the call that traces it."""
    compiled = strict(fn, **options)
    for args in calls * 2:
        assert_same(observe(compiled(PYTORCH, *args), args), observe(fn(PLAIN, *args), args), strides=False)
    assert compilations is None or fulmen.cache_misses(compiled) == compilations
    return compiled


def traced_ops(compiled):
    return len(fulmen.last_traces(compiled)[0].bound_symbols)


def test_results_and_gradients_are_those_of_pytorchs_operators():
    def fn(x, used, skipped):
        y = torch.cond(x.sum() > -100, lambda x: (x @ used).sin(), lambda x: x @ skipped, (x,))
        _, y = operators.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y.cos() * 2), (torch.tensor(0), y))
        last, ys = operators.scan(lambda h, row: (h * row, {"sum": h + row}), x.sum(1), y, dim=1, reverse=True)
        return last, ys, operators.map(lambda row, w: (row * w).sum(), y, used[0])

    args, compiled = (leaf(4, 3), leaf(3, 3), leaf(3, 3)), strict(fn)
    want = fn(*args)
    want = want, gradients(want, args)
    for _ in range(2):
        got = compiled(*args)
        assert_same((got, gradients(got, args)), want)


def test_many_conditions_compile_once(device):
    def fn(flow, x, w, signs):
        for sign in signs:
            x = flow.cond(sign > 0, lambda x: {"y": (x @ w).tanh()}, lambda x: {"y": x.cos() * 2}, (x,))["y"]
        return x

    x, w = leaf(2, 3, device=device), leaf(3, 3, device=device)
    compare(fn, *[(x, w, signs) for signs in torch.randn(8, 4, device=device)])


def test_a_branch_that_is_not_taken_does_not_run():
    def fn(flow, x, at):
        return flow.cond(at < 3, lambda x: x[at] * 2, lambda x: x.sum(0) * torch.tensor([1.0, 2.0]), (x,))

    compare(fn, (leaf(3, 2), torch.tensor(7)), (leaf(3, 2), torch.tensor(1)))


def test_a_condition_on_sizes_and_branches_of_different_shapes():
    def fn(flow, x):
        x = flow.cond(x.shape[0] > 3, torch.sin, torch.cos, (x,))
        return flow.cond(x.sum() > 0, lambda x: x[1:] * 2, lambda x: x[2:] * 3, (x,)).exp()

    compare(fn, *[(leaf(size),) for size in (3, 4, 5, 6)], compilations=None)


def test_a_loop_compiles_once_for_any_number_of_steps(device):
    def fn(flow, x, w, count):
        start = torch.zeros((), dtype=torch.int64, device=x.device)
        return flow.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, (x @ w).tanh()), (start, x))

    x, w = leaf(2, 3, device=device), leaf(3, 3, device=device)
    compare(fn, *[(x, w, torch.tensor(count, device=device)) for count in (2, 1, 20, 0)])


def test_a_counter_indexes_and_is_returned_as_a_number(device):
    def fn(flow, xs):
        def step(i, totals):
            totals = totals.clone()
            totals[..., i] = totals[:, i - 1] * 0.5 + xs[i] * i
            return i + 1, totals

        return flow.while_loop(lambda i, totals: i < xs.shape[0], step, (1, xs.new_zeros(2, xs.shape[0])))

    short, long = (compare(fn, (leaf(length, 2, device=device),)) for length in (3, 30))
    assert traced_ops(short) == traced_ops(long)


def test_a_write_through_an_indexed_view_is_not_lost():
    def fn(flow, x):
        def step(i, x):
            x = x.clone()
            x[i][1] = 5
            return i + 1, x

        return flow.while_loop(lambda i, x: i < 2, step, (torch.tensor(0), x))

    compare(fn, (leaf(3, 2),))


def test_a_scan_compiles_for_two_lengths_and_then_for_all(device):
    def fn(flow, xs, w):
        def step(state, x):
            hidden = (state["h"] @ w + x).tanh()
            return {"h": hidden, "count": state["count"] + 1}, (hidden.clone(), hidden.sum())

        start = {"h": w[:1].expand(2, 3), "count": xs.new_zeros((), dtype=torch.int64)}
        last, (hidden, totals) = flow.scan(step, start, xs)
        return last, hidden.square().mean(0), totals

    w = leaf(3, 3, device=device)
    compare(fn, *[(leaf(length, 2, 3, device=device), w) for length in (5, 19, 8, 50)], compilations=2)


def test_a_first_carry_that_requires_no_gradient_gives_eagers_gradients():
    """They depend on the version of torch."""

    def fn(xs, w, tracked):
        def step(carry, x):
            first, second = carry[0] * w + x, carry[1] * carry[0] + x * w
            return (first, second), (first + second).tanh()

        return operators.scan(step, (torch.ones(2), tracked), xs)

    compiled, args = strict(fn), (leaf(4, 2), leaf(2), leaf(2))
    for _ in range(2):
        assert_same(observe(compiled(*args), args), observe(fn(*args), args), strides=False)


def test_control_flow_nests(device):
    def fn(flow, xs, w):
        def step(h, x):
            h = flow.cond(x.sum() > 0, lambda h: h * w, lambda h: flow.scan(lambda a, b: (a + b, b * 2), h, x)[0], (h,))
            (h,) = flow.while_loop(lambda h: h.abs().sum() > 1, lambda h: (h / 2,), (h,))
            return h, h.sin()

        return flow.scan(step, w.cos(), xs)

    compare(fn, *[(leaf(4, 2, 3, device=device), leaf(3, device=device)) for _ in range(2)])


def test_a_body_that_reads_values_is_interpreted_step_by_step():
    def fn(flow, xs):
        return flow.scan(lambda h, x: (h + x[x > 0].sum(), h * x), xs.mean(), xs)

    compare(fn, (leaf(3, 4),))


def test_no_grad_inside_a_body_and_second_derivatives():
    def fn(flow, xs):
        def step(h, x):
            with torch.no_grad():
                scale = x.abs().max()
            return (h * x / scale).sin(), h + x

        return flow.scan(step, xs[0].cos(), xs)[1].square().sum()

    xs, compiled = leaf(3, 2), strict(fn)
    for _ in range(2):
        slopes = [torch.autograd.grad(f, xs, create_graph=True) for f in (compiled(PYTORCH, xs), fn(PLAIN, xs))]
        assert_same(*[(slope, gradients(slope, xs)) for slope in slopes])


def test_each_step_draws_its_own_numbers():
    def fn(flow, xs):
        return flow.scan(lambda h, x: (h + F.dropout(x, 0.5), h * 2), xs[0] * 1, xs)

    xs, compiled = leaf(10, 4), strict(fn)
    for _ in range(2):
        seen = []
        for function, flow in ((compiled, PYTORCH), (fn, PLAIN)):
            torch.manual_seed(0)
            seen.append(observe(function(flow, xs), xs))
        assert_same(*seen)


def test_under_function_transforms():
    def one(flow, xs):
        total = flow.scan(lambda h, x: (h * x, h + x), xs[0].sin(), xs)[0]
        return flow.cond(total > 0, torch.sin, torch.cos, (total,))

    xs = torch.randn(5, 3)
    assert_same(strict(torch.vmap(one, (None, 0)))(PYTORCH, xs), torch.stack([one(PLAIN, row) for row in xs]))
    assert_same(strict(torch.func.grad(one, 1))(PYTORCH, xs[0]), torch.func.grad(one, 1)(PLAIN, xs[0]))


@pytest.mark.parametrize("mode", ["generic", "pointwise"])
def test_an_associative_scan_stays_in_the_trace(mode, device):
    if mode == "pointwise" and torch.device(device).type == "cpu":
        pytest.skip("PyTorch takes this mode only on a GPU")

    def fn(a, b):
        return operators.associative_scan(lambda x, y: (x[0] * y[0], x[1] * y[0] + y[1]), (a, b), 0, combine_mode=mode)

    args, compiled = (leaf(7, 2, device=device), leaf(7, 2, device=device)), strict(fn)
    want = args[0].cumprod(0), plain_scan(lambda h, x: (h * x[0] + x[1],) * 2, 0, args)[1]
    assert_same(observe(compiled(*args), args), observe(want, args), strides=False)
    assert segment_count(compiled) == 1


def test_a_body_is_compiled_with_the_callers_executors():
    executor, calls = fulmen.extend.OperatorExecutor("counting"), []
    tanh = executor.register_operator("counted_tanh", like=torch.tanh, fn=lambda x: calls.append(1) or x.tanh())
    executor.register_implementation(fulmen.torch.tanh, tanh)
    compare(lambda flow, x: flow.cond(x.sum() > -100, torch.tanh, torch.cos, (x,)), (leaf(3),), executors=[executor])
    assert calls


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.cond(x > 0, torch.sin, torch.cos, (x,)),
        lambda x: operators.while_loop(lambda x: x.sum() > 0, None, (x,)),
        lambda x: operators.scan(lambda h, x: (h, x), x, x[:0]),
    ],
)
def test_wrong_arguments_raise_as_in_eager(fn):
    with pytest.raises(RuntimeError) as theirs:
        fn(torch.ones(3))
    with pytest.raises(RuntimeError) as mine:
        strict(fn)(torch.ones(3))
    assert str(mine.value) == str(theirs.value)


def test_branches_of_different_types_are_refused():
    with pytest.raises(fulmen.CaptureError, match="different types"):
        strict(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.Tensor.double, (x,)))(torch.ones(3))
