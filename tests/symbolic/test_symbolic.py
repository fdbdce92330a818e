"""Sizes and numbers that change from call to call."""

import logging
import math
import random

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import NO_GPU, assert_same, duplicate, gradients, kernel_count, library_calls, strict

SHAPES = [(4, 6), (3, 9), (5, 5), (2, 12), (8, 8), (7, 2)]


def check_calls(fn, calls, **options):
    compiled = strict(fn, **options)
    for args in calls:
        mine, theirs = duplicate(args), duplicate(args)
        got, want = compiled(*mine), fn(*theirs)
        assert_same(got, want)
        assert_same(mine, theirs)
        assert_same(gradients(got, mine), gradients(want, theirs), strides=False)
    return compiled


def check_symbolic(fn, calls, compilations=1):
    compiled = check_calls(fn, calls, cache="symbolic values")
    assert fulmen.cache_misses(compiled) == compilations, str(fulmen.explain(compiled))
    return compiled


def sequences(device="cpu", shapes=SHAPES):
    return [(torch.randn(*shape, 8, device=device, requires_grad=True),) for shape in shapes]


def reasons(compiled):
    return [event.reason for event in fulmen.explain(compiled).recompilations]


def test_a_size_becomes_symbolic_once_it_has_changed(device):
    calls = [(torch.randn(rows, 8, device=device, requires_grad=True),) for rows in (4, 4, 6, 9, 8, 2)]
    compiled = check_calls(lambda x: (x * 2).softmax(-1), calls)
    assert (fulmen.cache_misses(compiled), kernel_count(compiled)) == (2, 1)
    assert "f32[s0, 8]" in str(fulmen.last_traces(compiled)[0])


def test_sizes_zero_and_one_compile_apart():
    calls = [(torch.randn(rows, 3), torch.randn(4, 3)) for rows in (4, 1)]
    check_symbolic(torch.add, [*calls, (torch.randn(5, 3), torch.randn(5, 3))], compilations=2)
    check_symbolic(lambda x: x.squeeze(0).sum(-1), [(torch.randn(n, 3),) for n in (3, 1, 0, 5, 1)], compilations=3)


def test_sizes_that_were_equal_by_chance_stay_apart():
    calls = [(torch.randn(a), torch.randn(b)) for a, b in [(4, 4), (3, 7), (9, 2)]]
    check_symbolic(lambda x, y: x[:, None] * y, calls)


def test_sizes_that_changed_together_may_part():
    calls = [(torch.randn(a), torch.randn(b)) for a, b in [(4, 4), (5, 5), (6, 7), (9, 3), (8, 8)]]
    assert fulmen.cache_misses(check_calls(lambda x, y: x[:, None] * y, calls)) == 3


def test_sizes_that_must_match_still_raise():
    compiled = check_symbolic(torch.mul, [(torch.randn(n), torch.randn(n)) for n in (3, 5)])
    with pytest.raises(RuntimeError, match="must match the size"):
        compiled(torch.randn(4), torch.randn(6))


def test_changing_strides():
    check_symbolic(lambda x: x.exp(), [(torch.randn(4, n + 3)[:, :n],) for n in (3, 5, 9)])
    calls = [(torch.randn(4, n)[:, -1:],) for n in (3, 5, 9, 11)]
    assert fulmen.cache_misses(check_calls(lambda x: x + 1, calls)) == 2


def test_marks():
    def calls(mark):
        return [(mark(torch.randn(*shape)),) for shape in [(4, 6), (3, 6), (1, 6), (9, 6)]]

    assert fulmen.cache_misses(check_calls(torch.sin, calls(lambda x: x))) == 3
    for mark, compilations in [
        (lambda x: fulmen.mark_dynamic(x, 0), 2),
        (lambda x: fulmen.mark_dynamic(x, -2, min=1), 1),
        (lambda x: fulmen.mark_dynamic(x, 0, min=1, max=8), 2),
        (fulmen.mark_static, 4),
    ]:
        compiled = strict(lambda x: x.sin() + 1)
        for (x,) in calls(mark):
            assert_same(compiled(x), x.sin() + 1)
        assert fulmen.cache_misses(compiled) == compilations


def test_a_mark_pins_a_size_among_symbolic_values():
    compiled = strict(lambda x: x + 1, cache="symbolic values")
    compiled(fulmen.mark_static(torch.ones(3, 5), 1))
    assert "f32[s0, 5]" in str(fulmen.last_traces(compiled)[0])


@pytest.mark.parametrize(
    ("mark", "error", "message"),
    [
        (lambda x: fulmen.mark_dynamic(x, 2), IndexError, "no dimension 2"),
        (lambda x: fulmen.mark_static(x, "0"), TypeError, "must be an integer"),
        (lambda x: fulmen.mark_dynamic(x, 0, min=4, max=3), ValueError, "less than min"),
        (lambda x: fulmen.mark_dynamic(x, 0, min=-1), ValueError, "must be a size"),
        (lambda x: fulmen.mark_dynamic([x], 0), TypeError, "not those of list"),
    ],
)
def test_bad_marks(mark, error, message):
    with pytest.raises(error, match=message):
        mark(torch.ones(2, 3))


def set_last(x):
    y = x * 1
    y[:, x.shape[1] - 1] = x.shape[0]
    return y


USES_OF_SIZES = {
    "last position": lambda x: x[:, x.shape[1] - 1] + x[..., x.size(1) - 2, None, :].sum(),
    "assignment": set_last,
    "len": lambda x: x / len(x),
    "numel": lambda x: x.reshape(x.shape.numel()) / x.numel(),
    "product": lambda x: x.view(math.prod(x.shape[:2]), -1) * sum(x.shape),
    "sqrt": lambda x: x / math.sqrt(x.shape[1]) * x.shape[0] ** -0.5,
    "rounding": lambda x: x[:, : math.ceil(x.shape[1] * 0.6)] * int(x.shape[0] / 2) * round(x.shape[1] / 3),
    "literal": lambda x: (x * torch.tensor(x.shape[1]), torch.tensor(x.shape), x.new_tensor([x.shape[0] / 2, 1])),
    "type": lambda x: x + (isinstance(x.shape[0], int) and type(x.shape[1]) is int and isinstance(x.shape, torch.Size)),
    "returned": lambda x: (x + 1, x.shape, x.shape[1:], {"rows": x.shape[0] * 2, "half": x.shape[1] / 2}),
    "divmod": lambda x: x * divmod(x.shape[1], 4)[1] + max(x.shape[0], 1) - abs(-x.shape[1]),
    "arange": lambda x: x[torch.arange(len(x)), -1] + torch.arange(x.shape[1]).sum(),
    "mean of a slice": lambda x: x[:, 1:].mean(1),
    "matmul": lambda x: (x @ x.mT) @ x @ x[0, 0],
    "attention": lambda x: F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], is_causal=True),
    "opaque ops": lambda x: x.cumsum(1).sort(0).values.cumprod(1),
}


@pytest.mark.parametrize("name", USES_OF_SIZES)
def test_a_use_of_a_size_does_not_pin_it(name):
    check_symbolic(USES_OF_SIZES[name], sequences(shapes=SHAPES[:5]))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: sum(x[i] for i in range(len(x))),
        lambda x: x * {3: 1.0, 4: 2.0}.get(len(x), 0.0),
        lambda x: (x + 1, f"{len(x):03d} {x.shape}", "%d" % len(x), "ab" * len(x), [0] * len(x)),  # noqa: UP031
        lambda x: torch.cat(x.chunk(len(x))[::-1]),
        lambda x: F.scaled_dot_product_attention(x, x, x, scale=1 / len(x)),
        lambda x: F.avg_pool1d(x, len(x)),
        lambda x: x * x.nbytes,
    ],
)
def test_a_use_that_needs_the_value_pins_it(fn):
    check_calls(fn, sequences(shapes=[(3, 4), (4, 4), (5, 4), (3, 4)]), cache="symbolic values")


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.conv2d(x, torch.ones(2, 3, 3, 3), stride=2, padding=1),
        lambda x: F.conv_transpose2d(F.conv2d(x, torch.ones(2, 3, 4, 4), stride=3), torch.ones(2, 3, 2, 2), stride=2),
        lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2),
        lambda x: F.interpolate(x, scale_factor=2) + 1,
        lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    ],
)
def test_images_of_any_size(fn):
    shapes = [(2, 3, 12, 16), (3, 3, 13, 21), (5, 3, 14, 17), (2, 3, 27, 10)]
    check_symbolic(fn, [(torch.randn(shape, requires_grad=True),) for shape in shapes])


def test_text_that_is_only_shown_or_never_read_does_not_pin(capsys, caplog):
    def fn(x, step):
        message = f"expected two dimensions, got {x.shape} and {len(x)!r}"
        torch._assert(x.ndim == 3, message)
        print(f"{step}", f"{f'step {step:03d}'}: {x.sum().item() / len(x):.2f} {{}}", sep=" | ")
        logging.getLogger(__name__).warning(f"{x.shape[1:]}")
        return x + 1

    calls = [(torch.ones(*shape, 1), step) for step, shape in enumerate(SHAPES[:3])]
    check_symbolic(fn, calls)
    shown = [f"{step} | step {step:03d}: {length:.2f} {{}}" for step, (_, length) in enumerate(SHAPES[:3])]
    assert capsys.readouterr().out.splitlines()[::2] == shown
    assert caplog.messages[::2] == caplog.messages[1::2]


@pytest.mark.parametrize(
    "use",
    [
        lambda text: text,
        lambda text: text == "3",
        lambda text: [text][0] + "!",
        lambda text: (lambda: text)(),
        lambda text: locals()["text"],
        lambda text: f"{text!r:>9}",
        lambda *texts: texts,
        len,
        int,
    ],
)
def test_text_that_is_read_is_right(use):
    check_calls(lambda x: (x + 1, use(f"{len(x)}")), [(torch.ones(n),) for n in (3, 4, 12, 3)], cache="symbolic values")


def test_a_call_that_pins_a_changing_value_comes_to_run_between_segments():
    def fn(x, rate):
        return F.unfold(F.dropout(x, rate, training=False).sin()[None], 2).cos() + F.layer_norm(x, [8], eps=rate).sum()

    compiled = check_calls(fn, [(x, 0.1 * len(x)) for (x,) in sequences(shapes=[(n, n + 1) for n in range(2, 9)])])
    assert (fulmen.cache_misses(compiled), kernel_count(compiled) > 0) == (4, True), str(fulmen.explain(compiled))


def test_a_decision_becomes_a_guard_that_explain_shows():
    def branch(x):
        if x.shape[0] > 5:
            return x.sin()
        return x.cos()

    compiled = check_symbolic(branch, [(torch.randn(n),) for n in (3, 5, 6, 40, 2)], compilations=2)
    (event,) = fulmen.explain(compiled).recompilations
    assert event == ("the trace needs s0 <= 5; s0 = x.size(0) is now 6", __file__, branch.__code__.co_firstlineno + 1)
    assert "check(s0 <= 5)" in str(fulmen.last_prologue_traces(compiled)[0])


def test_explain_names_each_kind_of_failed_guard():
    settings = {"name": "a"}

    def fn(x):
        return x + len(settings["name"]) if x.sum() > 0 else x

    compiled = strict(fn)
    compiled(torch.ones(2))
    compiled(-torch.ones(2))
    compiled(torch.ones(2, dtype=torch.float64))
    settings["name"] = "bc"
    compiled(torch.ones(2, dtype=torch.float64))
    with torch.no_grad():
        compiled(torch.ones(2))
    expected = ["new outcome: [False]", "was cpu f32[2] and is now cpu f64[2]", '"a" and is now "bc"', "mode"]
    assert [part in reason for part, reason in zip(expected, reasons(compiled), strict=True)] == [True] * 4
    assert all(event.filename == __file__ for event in fulmen.explain(compiled).recompilations)


def test_explain_lists_fallbacks():
    compiled = fulmen.jit(lambda x: x * eval("2"))
    with pytest.warns(fulmen.FallbackWarning):
        compiled(torch.ones(2))
    assert "eval" in str(fulmen.explain(compiled))


def test_divisibility_is_guarded():
    calls = [(torch.randn(n),) for n in (8, 12, 20)]
    compiled = check_symbolic(lambda x: x.view(-1, 4).sum(1), calls)
    with pytest.raises(RuntimeError, match="invalid for input"):
        compiled(torch.randn(10))


def test_a_learning_rate_and_a_step_count_are_run_time_scalars(device):
    class Optimizer:
        def __init__(self):
            self.steps, self.group = 0, {"lr": 0.1}

        def step(self, weight, grad):
            self.steps += 1
            weight.add_(grad / (1 - 0.9**self.steps), alpha=-self.group["lr"])

    def train(wrap):
        optimizer, weight = Optimizer(), torch.ones(5, device=device)
        step = wrap(optimizer.step)
        for i in range(8):
            optimizer.group["lr"] = 0.1 * math.cos(i)
            step(weight, torch.full((5,), i + 1.0, device=device))
        return step, weight, optimizer.steps

    compiled, *got = train(strict)
    assert_same(got, train(lambda fn: fn)[1:])
    assert (fulmen.cache_misses(compiled), kernel_count(compiled)) == (2, 1)


def test_numbers_vary_in_keywords_tuples_cells_and_globals(monkeypatch):
    def fn(x, size, *, scale):
        return x.new_ones(size) * scale + offset + SHIFT

    compiled = strict(fn)
    for i in range(2, 7):
        offset = i * 0.5
        monkeypatch.setitem(globals(), "SHIFT", i)
        assert_same(compiled(torch.ones(1), (i, 3), scale=i / 7), fn(torch.ones(1), (i, 3), scale=i / 7))
    assert fulmen.cache_misses(compiled) == 2


SHIFT = 0


def test_a_number_that_c_code_reads_from_its_dict_is_guarded():
    def fn(x, options):
        return x * options["scale"] + sum(options.values())

    check_calls(fn, [(torch.ones(2), {"scale": scale}) for scale in (1.0, 2.0, 3.0, 4.0)])


def test_symbolic_numbers_follow_python():
    def arithmetic(x, a, b):
        big = a * 6364136223846793005 + 1
        return x + 1, a + b, a * b, a * a * a * b, a // b, a % b, a / b, -a, big, big >> 3, a & 6, a < b, b**2, int(b)

    pairs = [(7, 2), (-7, 2), (7, -2), (2**40, 2**31), (3, 2.5), (5, -0.5), (2**70, 3), (0, 1), (True, 2), (9, 4)]
    compiled = strict(arithmetic, cache="symbolic values")
    for pair in pairs:
        got, want = (f(torch.ones(1), *pair)[1:] for f in (compiled, arithmetic))
        assert [(type(number), number) for number in got] == [(type(number), number) for number in want]
    with pytest.raises(ZeroDivisionError):
        compiled(torch.ones(1), 3, 0)


def test_special_floats():
    compiled = strict(lambda x, scale: 1 / (x * scale))
    for scale in (1.0, 2.0, 0.0, -0.0, math.inf, math.nan, -3.0):
        assert_same(compiled(torch.ones(2), scale), 1 / (torch.ones(2) * scale))


def route(x):
    experts = (x[..., 0] * 2).long().clamp(-1, 1).flatten()
    rows = x.flatten(0, 1)
    out = torch.zeros_like(rows)
    for expert in (-1, 0, 1):
        (chosen,) = torch.where(experts == expert)
        out.index_add_(0, chosen, F.silu(rows[chosen] @ torch.full((8, 8), expert + 0.5, device=x.device)))
    return out


DATA_DEPENDENT = {
    "mask": lambda x: (x[x[..., 0] > 0.8] * 2).sum(0),
    "nonzero": lambda x: x[:, :, 0][(x[..., 1] > 0.8).nonzero().unbind(1)] + 1,
    "masked_select": lambda x: x.masked_select(x > 2).exp(),
    "unique": lambda x: (x.sum() * (x[0, 0] > 0).long().unique(), (x * 2).long().unique(return_counts=True)[1] + 1),
    "item": lambda x: x[:, : int((x[0, :, 0] > 0).sum())].sum(1) * x.max().item(),
    "tolist": lambda x: torch.cat([x.flatten()[:n] * 2 for n in (x[0, 0, :2] > 0).long().tolist()]),
    "routing": route,
}


@pytest.mark.parametrize("name", DATA_DEPENDENT)
def test_data_dependent_sizes_compile_once(name, device):
    compiled = check_calls(DATA_DEPENDENT[name], sequences(device, [(2, 3)] * 16))
    assert fulmen.cache_misses(compiled) == 1, str(fulmen.explain(compiled))
    assert kernel_count(compiled) > 0


def test_later_stages_grow_under_other_sizes():
    def fn(x):
        y = x.view(-1, 2).sum(1) if len(x) % 2 == 0 else x
        for _ in range(2):
            y = y[y > 0] - 0.5 if y.sum() > 0 else torch.cat([y, -y * 2])
        return y * len(y)

    sizes = random.Random(0).choices(range(2, 12), k=40)
    assert fulmen.cache_misses(check_calls(fn, [(torch.randn(n, requires_grad=True),) for n in sizes])) < 16


def test_backward_uses_the_sizes_of_its_own_call(device):
    compiled = strict(lambda x: (x.sin() / len(x)).sum(0), cache="symbolic values")
    inputs = [x for (x,) in sequences(device)]
    outputs = [compiled(x) for x in inputs]
    assert_same(gradients(outputs, inputs), gradients([(x.sin() / len(x)).sum(0) for x in inputs], inputs))


def test_double_backward():
    def second_derivative(fn, x):
        (grad,) = torch.autograd.grad(fn(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    def fn(x):
        return x[:, 1:].sin().mean(1) * len(x)

    compiled = strict(fn, cache="symbolic values")
    for (x,) in sequences(shapes=SHAPES[:3]):
        assert_same(second_derivative(compiled, x), second_derivative(fn, x))


def test_a_cache_is_written_at_a_run_time_position(device):
    def write(cache, row, position):
        cache[:, position] = row
        return cache[:, : position + 1].sum(1)

    calls = [(torch.randn(2, 9, device=device), torch.randn(2, device=device), i) for i in (1, 2, 5, 7, 3)]
    assert fulmen.cache_misses(check_calls(write, calls)) == 2


@pytest.mark.parametrize("stage", [0, -1])
def test_a_symbolic_trace_runs_as_printed(stage):
    def fn(x, scale):
        return (x * scale).view(len(x) * x.shape[1], -1).softmax(0)

    compiled = strict(fn, cache="symbolic values")
    compiled(torch.randn(2, 3, 4), 2.0)
    x = torch.randn(5, 7, 3)
    assert_same(fulmen.last_traces(compiled)[stage].python_callable()(x, s3=0.5)[0], fn(x, 0.5))


def test_a_custom_op_whose_sizes_defeat_extrapolation():
    def length(x):
        return len(x) + (len(x) == 17)

    @torch.library.custom_op("fulmen_test::irregular", mutates_args=())
    def irregular(x: torch.Tensor) -> torch.Tensor:
        return x.new_ones(length(x))

    irregular.register_fake(lambda x: x.new_empty(length(x)))
    compiled = strict(lambda x: irregular(x) * 2, cache="symbolic values")
    assert [len(compiled(torch.ones(n))) for n in (4, 6, 17, 9)] == [4, 6, 18, 9]
    assert "mispredicted" in reasons(compiled)[0]


@NO_GPU
@pytest.mark.parametrize("mask", [None, "causal", torch.bool, torch.bfloat16])
def test_short_attention_of_changing_size_avoids_planning_by_cudnn(mask):
    def attend(query, key, value, bias):
        return F.scaled_dot_product_attention(query, key, value, bias, is_causal=mask == "causal")

    def arguments(size, length):
        tensors = torch.randn(3, size, length, 4, 64, device="cuda", dtype=torch.bfloat16).transpose(2, 3)
        allowed = torch.rand(size, 1, length, length, device="cuda") > 0.3
        allowed[..., 0] = True
        biases = {torch.bool: allowed, torch.bfloat16: torch.where(allowed, 0, -1e4).bfloat16()}
        return *(tensor.clone().requires_grad_() for tensor in tensors), biases.get(mask)

    compiled = check_symbolic(attend, [arguments(*shape) for shape in [(2, 19), (3, 64), (4, 8), (5, 131)]])
    if mask is torch.bool:
        *tensors, allowed = arguments(2, 21)
        allowed[:, :, 1] = False
        assert_same(compiled(*tensors, allowed), attend(*tensors, allowed))
    assert "cudnn" not in str(library_calls(fulmen.last_traces(compiled)[-1]))


def test_a_custom_op_of_unknown_size_may_have_no_tensor_operand():
    @torch.library.custom_op("fulmen_test::square", mutates_args=())
    def square(side: int) -> torch.Tensor:
        return torch.ones(side, side)

    check_calls(lambda x: square(3) * x, [(torch.randn(3),)] * 2)
