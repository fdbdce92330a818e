"""What cannot be traced runs for real between compiled pieces, with eager's results and side effects."""

import collections
import contextlib
import datetime
import io
import itertools
import json
import logging
import random
import sys
import time
import traceback
import warnings
import zlib

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen
from checks import assert_same, duplicate, gradients, names, strict

pytestmark = pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")

CALLS = 6
LARGE = 1 << 19


def compiled_ops(compiled):
    return names(fulmen.last_traces(compiled)[0])


def jit(fn, **options):
    """Kernels are not what these tests are about."""
    return fulmen.jit(fn, executors=["torch"], **options)


def agrees(fn, make_args=lambda: (), ops=("sin", "cos"), warm_calls=2):
    """Each call gets the same state in turn. The last ones come from the cache, with `ops` compiled."""

    def run(function):
        torch.manual_seed(0)
        random.seed(0)
        args, seen = make_args(), []
        for call in range(CALLS):
            x = torch.randn(3, 4, requires_grad=True)
            hits = fulmen.cache_hits(compiled)
            result = function(x, *args)
            seen += [result, gradients(result, x), duplicate([arg for arg in args if type(arg) in (list, dict)])]
            assert function is fn or call < CALLS - warm_calls or fulmen.cache_hits(compiled) == hits + 1
        return seen, torch.rand(1), random.random()

    compiled = jit(fn)
    assert_same(run(compiled), run(fn))
    assert all(op in compiled_ops(compiled) for op in ops)
    return compiled


@torch.compiler.disable
def for_real(function, *args):
    return function(*args)


def tick():
    return time.time() > 0


class Timer:
    def __init__(self, log):
        self.log, self.start = log, time.perf_counter()

    def __enter__(self):
        self.log.append(tick())
        return self

    def __exit__(self, kind, error, trace):
        self.log.append((kind, time.perf_counter() >= self.start))


@contextlib.contextmanager
def noting(log):
    log.append("in")
    try:
        yield True
    finally:
        log.append("out")


@contextlib.contextmanager
def timed(log):
    start = time.time()
    yield
    log.append(time.time() >= start)


class Base:
    def scale(self, x):
        return x.sin() * tick()


class Derived(Base):
    @property
    def factor(self):
        return 2 * tick()

    def scale(self, x):
        return super().scale(x) * tick() * self.factor + super().scale(x).cos()


def clock(x, log):
    start = time.perf_counter()
    y = x.sin()
    log.append(time.perf_counter() - start >= 0)
    return y.cos()


def in_an_expression(x, log):
    return torch.stack([x.sin(), x * tick(), x.cos()]).sum(0) + max(1, tick(), key=abs)


def deep_in_calls(x, log):
    def descend(y, depth):
        log.append(depth)
        return descend(y.sin(), depth - 1).cos() + y if depth else y * tick()

    return descend(x, 3)


def in_loops(x, log):
    table = {"a": 1.0, "b": 2.0, "c": 3.0}
    for index, (key, scale) in enumerate(table.items()):
        for step, other in zip(range(2), reversed([x, x * 2]), strict=True):
            x = x.sin() * scale + other
            if (index, step) == (1, 0):
                tick()
            log.append((key, step))
    return x.cos()


def in_every_turn(x, log):
    for turn in range(40):
        x = x.sin() * tick() + turn
    while x.sum() > 0 and tick():
        x = x - 20
    return x.cos()


def in_a_comprehension(x, log):
    return torch.stack([(x * scale).sin() * tick() for scale in (1, 2, 3)]).cos()


def in_a_generator(x, log):
    def steps(y):
        for scale in range(3):
            log.append(tick())
            y = y * scale + 1
            yield y
        return "done"

    def relay(y):
        log.append((yield from steps(y)))

    return sum(y.sin() for y in relay(x.sin())).cos()


def all_inside_a_generator(x, log):
    def layers(y):
        for scale in (1, 2):
            try:
                y = (y.sin() * tick()).cos()
                scale += (yield y * scale) or 0
                raise KeyError
            except KeyError:
                yield y + scale
        log.append("end")

    outputs = layers(x)
    first = next(outputs)
    return first + outputs.send(3) + torch.stack(list(outputs)).sum(0)


def all_inside_a_generator_expression(x, log):
    return sum(((x * scale).sin() * tick()).cos() for scale in (1, 2, 3))


def beside_generators(x, log):
    for scale in filter(None, (n % 3 for n in range(5))):
        x = x.sin() * scale * tick()
    for scale, _ in zip(reversed([1, 2]), map(abs, range(3)), strict=False):
        x = x.cos() * scale * tick()
    return x


def in_with(x, log):
    with noting(log) as flag, Timer(log), timed(log):
        x = x.sin() * tick() * flag
    return x.cos()


def in_try(x, log):
    try:
        x = x.sin()
        open("/no/such/file")  # noqa: SIM115
    except OSError as error:
        log.append(error.errno)
    finally:
        log.append(tick())
    try:
        raise KeyError("mine")
    except KeyError as error:
        log.append((tick(), error.args, sys.exc_info()[1] is error))
    return x.cos()


def in_methods(x, log):
    return Derived().scale(x)


def with_closures(x, log):
    count = 0

    def bump():
        nonlocal count
        count += 1

    y = x.sin()
    bump()
    for_real(bump)
    bump()
    return y.cos() * count


def changed_by_the_real_call(x, log):
    log.append(1)
    scales, table, y = [1.0, 2.0], {"a": 1.0, "b": 2.0}, x.sin()
    for scale in scales:
        y = y * scale
        if len(scales) == 2:
            for_real(scales.append, 3.0)
    for scale in table.values():
        y = y * scale
        for_real(table.update, {"b": 5.0})
    for_real(y.mul_, 2)
    for_real(log.append, for_real(len, log))
    return y.cos() * log[-1]


def with_changing_values(x, log):
    y = x.sin()
    stamp = datetime.datetime.now()
    text = f"{stamp.isoformat()} {len(log)}"
    data = zlib.decompress(zlib.compress(text.encode()))
    log.append(int(data.split()[1]))
    return y.cos() * (stamp.year > 2000)


def with_files(x, log):
    stream = io.StringIO()
    print("first", x.sin().shape, file=stream)
    json.dump({"sum": round(x.sum().item(), 2)}, stream)
    log.append(stream.getvalue())
    return x.sin().cos()


def with_eval(x, log):
    y = x.sin()  # noqa: F841
    return eval("y * len(log[:0] + [x])").cos()


def with_random_numbers(x, log):
    y = torch.nn.functional.dropout(x.sin()) * random.random()
    log.append(y.sum().item() > 0 or tick())
    return y.cos() + torch.rand(4) * tick() + random.Random(3).random()


def with_arrays_of_objects(x, log, table=np.arange(4).astype(object)):  # noqa: B008
    return (x.sin() + torch.from_numpy((table * 2).astype("float32")) * float(table[3])).cos()


def with_sparse_tensors(x, log, adjacency=torch.eye(3).flip(0).to_sparse()):  # noqa: B008
    y = torch.sparse.mm(adjacency, x.sin())
    return (y + y.detach().relu().to_sparse().sum()).cos()


def with_a_progress_bar(x, log):
    from tqdm import tqdm

    for scale in tqdm([1, 2, 3], file=io.StringIO()):
        x = x.sin() * scale
    return x.cos()


def with_a_finalizer(x, log):
    y = x.sin()
    Finalized(log)
    for_real(log.append, "later")
    return y.cos()


class Finalized:
    def __init__(self, log):
        self.log = log

    def __del__(self):
        self.log.append("finalized")


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.scale = 2 + (x.sum().item() > 0) + tick()
        return x.sin() * ctx.scale

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.scale


def in_a_custom_function(x, log):
    return Scaled.apply(x * 2).cos()


def in_a_checkpoint(x, log):
    return checkpoint(lambda y: y.exp() * tick(), x.sin(), use_reentrant=False).cos()


def in_a_transform(x, log):
    return torch.vmap(lambda row: row.exp() * tick())(x.sin()).cos()


def with_a_generator_of_its_own(x, log):
    return (x.sin() + torch.rand(4, generator=torch.Generator().manual_seed(3))).cos()


def on_a_default_device(x, log):
    def inside(y):
        with torch.device("meta"):
            log.append(for_real(torch.ones, 1).is_meta and tick())
        return y

    return inside(x.sin()).cos() + torch.ones(4)


def with_a_resized_result(x, log):
    out = torch.empty(0)
    torch.add(x.detach(), 1, out=out)
    return out * x


@pytest.mark.parametrize(
    "fn",
    [
        clock,
        in_an_expression,
        deep_in_calls,
        in_loops,
        in_every_turn,
        in_a_comprehension,
        in_a_generator,
        all_inside_a_generator,
        all_inside_a_generator_expression,
        beside_generators,
        in_with,
        in_try,
        in_methods,
        with_closures,
        changed_by_the_real_call,
        with_changing_values,
        with_files,
        with_eval,
        with_random_numbers,
        with_arrays_of_objects,
        with_sparse_tensors,
        with_a_progress_bar,
        with_a_finalizer,
        in_a_custom_function,
        in_a_checkpoint,
        in_a_transform,
        with_a_generator_of_its_own,
        on_a_default_device,
    ],
)
def test_the_rest_is_compiled_and_cached(fn):
    agrees(fn, lambda: ([],), warm_calls=0 if fn is with_random_numbers else 2)
    if fn not in (with_closures, changed_by_the_real_call, with_a_generator_of_its_own):
        with pytest.raises(fulmen.CaptureError):
            strict(fn, executors=["torch"])(torch.ones(3, 4), [])


def test_frames_that_cannot_be_rebuilt_run_eagerly():
    def holds_a_class(y):
        class Local:
            scale = 2

        return y * tick() * Local.scale

    agrees(holds_a_class, ops=(), warm_calls=0)
    agrees(lambda x: holds_a_class(x.sin()).cos())


def test_a_tensor_that_a_real_call_resizes():
    compiled = jit(with_a_resized_result)
    for x in torch.randn(2, 3):
        assert_same(compiled(x, []), with_a_resized_result(x, []))


def test_a_value_that_keeps_changing_stops_recompiling():
    def fn(x, names, log):
        for_real(names.append, str(time.time_ns()) + format(time.time(), ".9f"))
        log.append(collections.namedtuple("Name", "text")(names[-1].upper()).text)
        return x.sin()

    compiled, names, log = jit(fn), [], []
    for _ in range(24):
        compiled(torch.ones(2), names, log)
    assert log == names
    assert fulmen.cache_hits(compiled) >= 6


def test_an_iterator_from_before_the_call():
    def fn(x, numbers, batches):
        y = x.sin() * next(numbers)
        for _, batch in zip(range(2), batches, strict=False):
            y = y + batch
        return y.cos()

    agrees(fn, lambda: (itertools.count(2), (torch.full((4,), n) for n in range(99))))


def test_a_loop_over_itertools_is_compiled_where_python_can_copy_those():
    def fn(x):
        x = x.sin() * tick()
        for scale in itertools.chain([1], itertools.islice(itertools.count(), 2)):
            x = x.cos() * scale * tick()
        return x

    agrees(fn, ops=("sin", "cos") if sys.version_info < (3, 12) else ("sin",))


def test_a_loop_goes_on_in_one_trace_after_the_real_call():
    class Clocked(nn.Linear):
        def forward(self, x):
            return super().forward(x) * tick()

    model = nn.Sequential(*[(Clocked if n == 2 else nn.Linear)(4, 4) for n in range(6)])
    compiled = agrees(model, ops=["linear"])
    segments = fulmen.last_traces(compiled)[0].segments
    assert [names(segment).count("linear") for segment in segments] == [3, 3]


def test_one_warning_names_the_line():
    def fn(x):
        with open(__file__) as file:
            first = file.readline()
        return x * len(first) * tick()

    compiled = jit(fn)
    with warnings.catch_warnings(record=True, action="always") as seen:
        for size in (2, 2, 3):
            compiled(torch.ones(size))
    (warning,) = seen
    assert f"{__file__}:{fn.__code__.co_firstlineno + 1}" in str(warning.message) and "io.open" in str(warning.message)
    assert [event.lineno - fn.__code__.co_firstlineno for event in fulmen.explain(compiled).fallbacks][:2] == [1, 2]


@pytest.mark.parametrize("recursive", [True, False])
def test_a_disabled_function_runs_for_real_with_no_warning(recursive):
    disabled = torch.compiler.disable(lambda y: y.exp() * tick(), recursive=recursive)
    with warnings.catch_warnings(action="error"):
        assert "exp" not in compiled_ops(agrees(lambda x: disabled(x.sin()).cos()))


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_on_a_module(register):
    model = nn.Sequential(collections.OrderedDict(layers=nn.Sequential(nn.Tanh(), nn.Linear(4, 4), nn.Sigmoid())))
    getattr(model.layers[1], register)(lambda module, gradients, *others: (gradients[0] * 2,))
    with pytest.warns(fulmen.FallbackWarning, match="a backward hook on `layers.1`") as seen:
        agrees(model, ops=["tanh", "linear", "sigmoid"])
    assert len(seen) == 1


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_a_hook_on_a_modules_last_node_gets_eagers_gradients():
    model, seen = nn.Sequential(nn.Tanh(), nn.Linear(4, 4)), []
    model[1].register_backward_hook(lambda module, inputs, outputs: seen.append(duplicate(inputs)))
    x = torch.randn(3, 4, requires_grad=True)
    for function in (jit(model), model):
        function(x).sum().backward()
    assert_same(*seen)


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) * eval("2") if function is nn.functional.softmax else result


@pytest.mark.parametrize(
    ("make", "use", "cause"),
    [
        (lambda: torch.eye(4).to_sparse(), lambda table: table.to_dense(), "`table` is a sparse tensor"),
        (lambda: torch.eye(4).as_subclass(Doubling), lambda t: nn.functional.softmax(t, 0), "eval"),
        (
            lambda: torch.nested.nested_tensor([torch.ones(1, 4), torch.ones(3, 4)], layout=torch.jagged),
            lambda table: table.values(),
            "`table` is a jagged tensor",
        ),
    ],
)
def test_tensors_that_cannot_be_traced(make, use, cause):
    with pytest.warns(fulmen.FallbackWarning, match=cause):
        agrees(lambda x, table: (x.sin() @ use(table)).cos(), lambda: (make(),))


def test_a_message_names_the_librarys_function():
    with pytest.raises(fulmen.CaptureError, match=r"random\.Random\.seed|generator of Python's random"):
        strict(lambda: random.Random(1))()
    with pytest.raises(fulmen.CaptureError, match=rf"(?s)genericpath\.exists runs C code.*{__file__}"):
        strict(lambda: __import__("os").path.exists("x"))()


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(),
        (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        torch.backends.cudnn.enabled,
    )


SCOPES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16, cache_enabled=False),
    "cached autocast": lambda: torch.autocast("cpu"),
    "settings": lambda: torch.backends.cudnn.flags(enabled=False),
    "range": lambda: torch.profiler.record_function("block"),
}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize(("outer", "inner"), [*zip(SCOPES, [*[*SCOPES][1:], "inference"], strict=True)])
def test_the_real_call_is_inside_the_programs_scopes(outer, inner, fails):
    def look(y, log):
        log.append(modes())
        return y @ y if not fails else y[99]

    def fn(x, log):
        with contextlib.suppress(IndexError), SCOPES[outer]():
            x = x.sin()
            with SCOPES[inner]():
                x = for_real(look, x @ x, log).cos()
            log.append(for_real(modes))
        return x, x.is_inference(), for_real(modes)

    def run(function):
        log = []
        return [function(torch.ones(2, 2, requires_grad=True), log) for _ in range(3)], log, modes()

    assert_same(run(jit(fn)), run(fn))


def test_an_error_of_the_real_call_has_the_programs_traceback():
    def inner(x):
        return json.loads("{" * x.ndim)

    def fn(x, log):
        with noting(log):
            log.append(x.sin())
            return inner(x)

    def run(function):
        log = []
        with pytest.raises(json.JSONDecodeError) as caught:
            function(torch.ones(2), log)
        return log, [(frame.name, frame.lineno) for frame in traceback.extract_tb(caught.tb)]

    compiled = jit(lambda x, log: (tick(), fn(x, log)))
    for _ in range(2):
        log, frames = run(compiled)
        wanted_log, wanted_frames = run(fn)
        assert_same(log, wanted_log)
        assert [frame for frame in frames if frame[0] != "<lambda>"] == wanted_frames


def test_ctrl_c_in_the_real_call_leaves_the_programs_scopes():
    def press():
        raise KeyboardInterrupt

    def fn(x, log):
        with torch.no_grad(), noting(log):
            for_real(press)

    log = []
    with pytest.raises(KeyboardInterrupt):
        jit(fn)(torch.ones(1), log)
    assert (log, torch.is_grad_enabled()) == (["in", "out"], True)


def test_a_fault_while_compiling_a_later_piece_leaves_the_programs_scopes():
    class Fails(fulmen.Transform):
        changes_results = False

        def transform_trace_post_optimization(self, trace, **kwargs):
            return {}["key"] if "cos" in names(trace) else trace

    def fn(x, log):
        with contextlib.suppress(KeyError), torch.no_grad(), noting(log):
            return (x * tick()).cos()

    log = []
    with pytest.raises(KeyError):
        jit(fn, transforms=[Fails()])(torch.ones(1), log)
    assert (log, torch.is_grad_enabled()) == (["in", "out"], True)


def test_a_hook_that_cannot_be_traced_after_a_real_backward_pass():
    def fn(weight, log):
        weight.register_hook(lambda gradient: log.append(tick()))
        weight.square().sum().backward(create_graph=False, inputs=[weight])
        torch.autograd.grad(weight.sin().sum(), weight, create_graph=True)

    compiled = jit(fn)
    for _ in range(2):
        seen = [(torch.ones(2, requires_grad=True), []) for _ in range(2)]
        compiled(*seen[0]), fn(*seen[1])
        assert_same(*[(weight.grad, log) for weight, log in seen])


def test_the_real_call_sees_the_programs_frame(caplog):
    def complain():
        logging.getLogger("fulmen.test").warning("slow", stacklevel=3)

    def fn(x):
        disabled()
        return x + 1

    disabled = torch.compiler.disable(complain)
    for function in (jit(fn), fn):
        function(torch.ones(1))
    places = [(record.funcName, record.lineno) for record in caplog.records]
    assert places == [("fn", fn.__code__.co_firstlineno + 1)] * 2


def late_call(state, log):
    tick()


def late_call_in_a_generator(state, log):
    log.append(sum(state[n].item() * tick() for n in range(2)))


def late_look_at_the_stack(state, log):
    log.append(sys._getframe().f_code.co_name)


def late_error(state, log):
    log.append(state[torch.tensor([LARGE])])


@pytest.mark.parametrize("late", [late_call, late_call_in_a_generator, late_look_at_the_stack, late_error])
def test_what_has_run_is_not_run_again(late):
    def fn(state, log, limit):
        state += torch.rand(1)
        log.append(len(log))
        if state[0] > limit:
            late(state, log)
        state *= 1.5

    def run(function):
        torch.manual_seed(0)
        state, log = torch.zeros(LARGE), []
        for limit in (99.0, 99.0, 99.0, 0.0, 0.0, 99.0):
            with contextlib.suppress(IndexError):
                function(state, log, torch.tensor(limit))
        return state, log, torch.rand(1)

    assert_same(run(jit(fn)), run(fn))


def test_the_limit_of_compilations_in_a_later_piece():
    def fn(x, log):
        log.append(tick())
        return x.sin()

    compiled, log = jit(lambda xs, log: fn(for_real(xs.pop), log), recompile_limit=2), []
    with pytest.warns(fulmen.FallbackWarning, match="limit of 2"):
        for rank in range(1, 6):
            x = torch.ones((2,) * rank)
            assert_same(compiled([x], log), x.sin())
    assert log == [True] * 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_pieces(reentrant):
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            return (x.sin() * tick()).exp().cos() * tick()

    compiled = jit(fn)
    for rows in (2, 2, 3, 4):
        got, want = (torch.linspace(0, 1, rows * 2).view(rows, 2).requires_grad_() for _ in range(2))
        checkpoint(compiled, got, use_reentrant=reentrant).sum().backward()
        fn(want).sum().backward()
        assert_same(got.grad, want.grad)


def test_a_training_step_with_a_clock_in_each_phase():
    def step(model, optimizer, x):
        tick()
        loss = model(x).square().mean()
        tick()
        loss.backward()
        tick()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def run(function):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return [function(model, optimizer, torch.randn(5, 4)) for _ in range(4)], model.state_dict()

    assert_same(run(jit(step)), run(step))
