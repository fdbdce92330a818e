"""Cases like those of `programs`, about everyday Python and PyTorch's extension points."""

import contextlib
import dataclasses
import enum
import functools
import io
import logging
import time

import pytest
import torch
from observations import raised, rand, with_grads
from torch import nn

# Everyday Python inside forward


def python_enums(jit):
    """Enum members serve as indices, as keys and through their own methods."""

    class Column(enum.IntEnum):
        LOW, HIGH = 0, 2

        def other(self):
            return Column(2 - self)

    class Extra(enum.Flag):
        DOUBLE, NEGATE = enum.auto(), enum.auto()

    def run(batch, column, extra):
        x = batch[column][:, column.other()] + column
        x = x * 2 if Extra.DOUBLE in extra else x
        return -x if extra & Extra.NEGATE else x, column.other().name

    f, batch = jit(run), {Column.LOW: rand(2, 3), Column.HIGH: rand(2, 3, seed=1)}
    return [f(batch, c, e) for c in Column for e in (Extra.DOUBLE, Extra.DOUBLE | Extra.NEGATE, Extra(0))]


def python_frozen_dataclass(jit):
    """A frozen dataclass is built, replaced, converted and refused a write inside the call."""

    @dataclasses.dataclass(frozen=True, slots=True)
    class State:
        value: torch.Tensor
        steps: int = 0
        notes: list = dataclasses.field(default_factory=list)

        def __post_init__(self):
            object.__setattr__(self, "value", self.value.clamp(-1, 1))

    def run(state):
        state = dataclasses.replace(state, value=state.value * 2, steps=state.steps + 1)
        with contextlib.suppress(dataclasses.FrozenInstanceError):
            state.steps = 99
        state.notes.append(state.steps)
        return state, dataclasses.asdict(State(state.value / 2))

    f, state, seen = jit(run), State(rand(4) / 4), []
    for _ in range(4):
        state, as_dict = f(state)
        seen.append((state.value, state.steps, list(state.notes), as_dict))
    return seen


def python_pydantic_built_inside(jit):
    """A pydantic model that holds a tensor is validated inside the call."""
    pydantic = pytest.importorskip("pydantic")

    class Result(pydantic.BaseModel, arbitrary_types_allowed=True):
        value: torch.Tensor
        gain: float = pydantic.Field(gt=0)

    def run(x, gain):
        result = Result(value=x.sin(), gain=gain)
        return result.value * result.gain

    f = jit(run)
    return f(rand(3), 2), f(rand(3), "0.5"), raised(f, rand(3), -1)


def python_timer_in_forward(jit):
    """The clock is read afresh on each call."""
    stamps = []

    def run(x):
        stamps.append(time.perf_counter())
        return x * 2

    f = jit(run)
    return [f(rand(3)) for _ in range(3)], len(set(stamps))


def python_progress_bar_in_loop(jit):
    """A loop under tqdm gives eager's result and finishes its bar on each call."""
    from tqdm import tqdm

    sink = io.StringIO()

    def run(x):
        for i in tqdm(range(3), file=sink, bar_format="[{n}]", mininterval=100):
            x = x * 0.5 + i
        return x

    f = jit(run)
    return [f(rand(3)) for _ in range(2)], sink.getvalue()


def python_logger_level_changes(jit):
    """Messages carry this call's values and obey a level that is changed between calls."""
    sink, log = io.StringIO(), logging.getLogger("fulmen_tests.conformance")
    log.addHandler(logging.StreamHandler(sink))
    log.propagate = False

    def run(x):
        log.info("rows %d, top %.2f", x.shape[0], x.max())
        if log.isEnabledFor(logging.DEBUG):
            log.debug(f"sum {x.sum():.1f}")
        return x.mul_(2)

    f = jit(run)
    for n, level in enumerate((logging.INFO, logging.WARNING, logging.DEBUG, logging.INFO, logging.DEBUG)):
        log.setLevel(level)
        f(rand(n + 2, seed=n))
    return sink.getvalue()


def python_memoised_on_sizes(jit):
    """A shape recipe behind lru_cache, as einops keeps, serves sizes that change."""

    @functools.lru_cache(16)
    def recipe(shape, heads):
        return (*shape[:-1], heads, shape[-1] // heads)

    f = jit(lambda x, heads: x.reshape(recipe(tuple(x.shape), heads)).transpose(1, 2).amax(-1))
    return [f(rand(2, n, 12), heads) for n, heads in ((3, 2), (5, 2), (4, 3), (7, 6), (3, 2))]


def python_identity_ping_pong(jit):
    """A branch on which of two objects an attribute holds flips on every call."""

    class Buffers:
        front, back = object(), object()
        active = front

    def run(x, buffers):
        in_front = buffers.active is buffers.front
        buffers.active = buffers.back if in_front else buffers.front
        return x + 1 if in_front else x - 1

    f, buffers = jit(run), Buffers()
    return [f(rand(2), buffers) for _ in range(7)]


def python_worklist_grows_while_iterated(jit):
    """A list that grows while a generator walks it is walked to its new end."""

    def run(x, limit):
        pending = [x]

        def walk():
            for item in pending:
                if len(pending) < limit:
                    pending.append(item * 0.5)
                yield item

        return sum(walk())

    f = jit(run)
    return [f(rand(3), limit) for limit in (3, 5, 1, 4)]


def idiom_legacy_tensor_types(jit):
    """isinstance against torch.LongTensor and its kin, as diffusers' Euler schedulers ask, follows the dtype."""
    f = jit(lambda t: t + 1 if isinstance(t, (torch.IntTensor, torch.LongTensor)) else t / 2)
    return [f(t) for t in (torch.arange(3), rand(3), torch.arange(3).int())]


def idiom_backend_found_among_subclasses(jit):
    """A handler is looked up among a class's subclasses on first use, as einops does."""

    class Backend:
        pass

    class Torch(Backend):
        def flatten(self, x):
            return x.reshape(-1)

    known = {}

    def run(x):
        if type(x) not in known:
            known[type(x)] = Backend.__subclasses__()[0]()
        return known[type(x)].flatten(x) * 2

    f = jit(run)
    return [f(rand(2, 3)) for _ in range(2)]


# Tensor subclasses


def subclass_overrides_an_op(jit):
    """A subclass's __torch_function__ is obeyed, between calls on plain tensors."""

    class Halving(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            out = super().__torch_function__(func, types, args, kwargs)
            return out / 2 if func is torch.exp else out

    f, x = jit(lambda t: torch.exp(t) + 1), rand(3)
    return [(type(out).__name__, out.as_subclass(torch.Tensor)) for out in map(f, (x, x.as_subclass(Halving), x))]


def subclass_made_inside(jit):
    """A tensor turned into a subclass inside the call passes its class on."""

    class Tagged(torch.Tensor):
        pass

    f = jit(lambda x: (x * 2).as_subclass(Tagged).new_zeros(3) + x)
    return [(type(out).__name__, out.as_subclass(torch.Tensor)) for out in (f(rand(3)), f(rand(3, seed=1)))]


def subclass_quantized_weight(jit):
    """A weight swapped for a wrapper subclass of int8 codes is used from the next call on."""

    class Coded(torch.Tensor):
        def __new__(cls, codes, step):
            self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
            self.codes, self.step = codes, step
            return self

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.detach.default:
                return Coded(args[0].codes, args[0].step)
            return func(*(a.codes * a.step if isinstance(a, Coded) else a for a in args), **kwargs or {})

        __torch_function__ = torch._C._disabled_torch_function_impl

    layer, x = nn.Linear(4, 3), rand(2, 4)
    f = jit(layer)
    before = f(x)
    layer.weight = nn.Parameter(Coded((layer.weight.detach() * 8).round().to(torch.int8), 0.125), requires_grad=False)
    return before, f(x), f(x)


# Control-flow operators


def flow_cond_both_branches(jit):
    """torch.cond takes the branch of the present call, and its gradient."""
    w = rand(3, seed=1, grad=True)
    f = jit(lambda x: torch.cond(x.sum() > 0, lambda t: t * w, lambda t: t.cos() + w, (x,)))
    return [with_grads(f(rand(3).abs() * sign), w) for sign in (1, -1, 1)]


def flow_while_loop_zero_trips(jit):
    """torch.while_loop runs as many times as the data says, none included."""
    f = jit(
        lambda n, x: torch.while_loop(lambda i, t: i < n, lambda i, t: (i + 1, t * 2 + 1), (torch.tensor(0), x.sin()))
    )
    return [f(torch.tensor(n), rand(3)) for n in (2, 0, 4)]


def flow_scan_captured_weight(jit):
    """A weight that the body of scan captures gets eager's gradient."""
    from torch._higher_order_ops import scan

    decay = torch.tensor(0.6, requires_grad=True)

    def body(state, x):
        state = state * decay + x
        return state, state.tanh()

    start = torch.zeros(2)
    f = jit(lambda xs: scan(body, start, xs)[1])
    return [with_grads(f(rand(4, 2, seed=s)), decay) for s in range(2)]


# Custom operators and writes through views


def customop_writes_two_rows(jit):
    """An operator that writes two rows of one tensor is seen by the operator after it, and by the caller."""

    @torch.library.custom_op("fulmen_tests::exchange", mutates_args=("a", "b"))
    def exchange(a: torch.Tensor, b: torch.Tensor) -> None:
        a.add_(b)
        b.mul_(a)

    def run(a, b):
        before = a * 1
        exchange(a, b)
        exchange(a[1:2], b[:1])
        return before, a - b

    f, seen = jit(run), []
    for rows in ((0, 1), (2, 0), (1, 1)):
        base = rand(3, 4)
        seen.append((f(base[rows[0]], base[rows[1]]), base))
    return seen


def customop_fills_a_constant(jit):
    """A tensor of constants that an operator then fills is not folded, merged or kept between calls."""

    @torch.library.custom_op("fulmen_tests::gather_into", mutates_args=("out",))
    def gather_into(out: torch.Tensor, parts: list[torch.Tensor]) -> None:
        out += torch.cat(parts)

    def run(x):
        filled, untouched = torch.ones(6), torch.ones(6)
        gather_into(filled, [x, x * 2])
        return (filled * filled).sum(), untouched + 1

    f = jit(run)
    return [f(rand(3, seed=s)) for s in range(3)]


def view_write_through_gapped_windows(jit):
    """Writing through unfold with gaps, or through a view of another dtype, leaves the rest alone."""

    def run(x):
        x.unfold(1, 2, 5).mul_(3)
        x.view(torch.int32)[0].bitwise_and_(0x7FFFFFFF)
        return x + 1

    f = jit(run)
    return [(f(x), x) for x in (rand(3, 8), rand(3, 13), rand(2, 9))]
