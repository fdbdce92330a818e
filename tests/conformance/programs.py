"""Programs on which a compiled function must behave exactly like the original.

Each case takes `jit`, runs once with the identity and once with the compiler, and returns
observations that must agree. The first word of a name is its kind. Every case calls the
compiled code more than once, so that the cached path is exercised too.
"""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from observations import INF, NAN, raised, rand, snap
from torch import nn
from torch.utils.checkpoint import checkpoint

GAIN, ACTIVATION = 2.0, torch.tanh


# Guards on Python state


def guard_global_rebound(jit):
    """Rebinding a global number or a global function takes effect on the next call."""
    global GAIN, ACTIVATION
    f, x, seen = jit(lambda x: ACTIVATION(x) * GAIN), rand(4), []
    for setting in ((2.0, torch.tanh), (5.0, torch.tanh), (5.0, torch.cos), (2.0, torch.tanh)):
        GAIN, ACTIVATION = setting
        seen.append(f(x))
    return seen


def guard_sibling_closures(jit):
    """Closures that share code but capture different methods do not share a result."""

    def bind(method):
        return lambda t: method(t, 3.0) + 1

    x = rand(4)
    compiled = [jit(bind(m)) for m in (torch.Tensor.__sub__, torch.Tensor.__mul__, torch.Tensor.div)]
    return [f(x) for f in compiled * 2]


def guard_class_attribute(jit):
    """A value read through a class follows edits to the class and to its base."""

    class Base:
        shift = 1

    class Settings(Base):
        pass

    f, x = jit(lambda x: x - Settings.shift), rand(3)
    seen = [f(x)]
    for owner, value in ((Base, 4), (Settings, 9), (Base, 0)):
        owner.shift = value
        seen.append(f(x))
    return seen


def guard_equal_looking_scalars(jit):
    """Arguments that compare equal (1, 1.0, True; 0.0, -0.0) are still told apart."""
    scale, invert = jit(lambda t, s: t * s), jit(lambda t, s: 1 / (t * s))
    flags = torch.tensor([True, False])
    return [scale(flags, s) for s in (1, 1.0, True)], [invert(torch.ones(2), s) for s in (0.0, -0.0)]


def guard_float_schedule(jit):
    """A float used both in arithmetic and as an operator option is current on every call."""
    f, x = jit(lambda x, t: F.layer_norm(x + t, (5,), eps=t / 2) * t), rand(2, 5)
    return [f(x, t) for t in (0.25, 0.5, 1.5, 4.0, 0.25)]


def guard_container_contents(jit):
    """Growing a captured list or reordering a captured dict changes the result."""
    offsets, stages = [1.0], {"a": 2.0, "b": -3.0}

    def run(x):
        for offset in offsets:
            x = x + offset
        for factor in stages.values():
            x = x * factor + 1
        return x

    f, x = jit(run), rand(3)
    seen = [f(x)]
    offsets.append(7.0)
    seen.append(f(x))
    stages["a"] = stages.pop("a")
    return [*seen, f(x)]


# Module state


def module_plain_attributes(jit):
    """A flag and a plain tensor attribute are read afresh on each call."""

    class Gate(nn.Module):
        def forward(self, x):
            return x * self.mask if self.active else x - 1

    gate, x, seen = Gate(), rand(4), []
    f = jit(gate)
    for gate.active, seed in ((True, 1), (False, 1), (True, 2)):
        gate.mask = rand(4, seed=seed)
        seen.append(f(x))
    return seen


def module_train_eval(jit):
    """train() and eval() on the wrapper switch batch norm; statistics move only in training."""
    net, seen = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), []
    f, norm = jit(net), net[1]
    for step, training in enumerate((True, False, True, False)):
        f.train(training)
        out = f(rand(6, 3, seed=step))
        seen.append((out, f.training, snap(norm.running_var), snap(norm.num_batches_tracked)))
    return seen


def module_hook_added_later(jit):
    """A forward hook applies from the moment it is added until it is removed."""
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), rand(2, 3)
    f = jit(net)
    before = f(x)
    handle = net[0].register_forward_hook(lambda module, args, out: -out)
    during = f(x)
    handle.remove()
    return before, during, f(x)


def module_weights_change_between_evals(jit):
    """Inference sees weights changed in place, through .data, or by replacing the parameter."""
    net, x = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)).eval(), rand(1, 2, 4)
    f = jit(net)
    with torch.no_grad():
        seen = [f(x)]
        net[1].running_mean.add_(1)
        seen.append(f(x))
        net[0].weight.data = rand(2, 2, 1, seed=1)
        seen.append(f(x))
        net[0].weight = nn.Parameter(rand(2, 2, 1, seed=2))
        return [*seen, f(x)]


def module_tied_then_untied(jit):
    """Tied weights sum their gradients and get separate ones after being untied."""
    net, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)), rand(2, 3)
    net[2].weight = net[0].weight
    f = jit(net)

    def step():
        net.zero_grad()
        out = f(x)
        out.sum().backward()
        return out, snap(net[0].weight.grad), snap(net[2].weight.grad)

    tied = step()
    net[2].weight = nn.Parameter(rand(3, 3, seed=1))
    return tied, step()


# Ambient modes


def mode_grad_switch(jit):
    """The caller's grad mode decides, call by call, whether the result is differentiable."""
    f, x, seen = jit(lambda x: x.sin() * 2), rand(3, grad=True), []
    for mode in (torch.no_grad, torch.enable_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            out = f(x)
        seen.append((snap(out), out.requires_grad, out.is_inference()))
    return seen, torch.autograd.grad(out.sum(), x)


def mode_inner_no_grad(jit):
    """A no_grad block inside the function blocks gradients and is visible to the code in it."""

    def run(x):
        with torch.no_grad():
            scale = x * (3 if torch.is_grad_enabled() else 5)
        return x * scale

    f, x = jit(run), rand(3, grad=True)
    return [(out, torch.autograd.grad(out.sum(), x), torch.is_grad_enabled()) for out in (f(x), f(x))]


def mode_autocast_switch(jit):
    """Turning autocast on, off or to another dtype changes the dtype of the result."""
    f, x, seen = jit(lambda a: a @ a), torch.arange(4.0).view(2, 2), []
    for on, dtype in ((False, None), (True, torch.bfloat16), (True, torch.float16), (False, None)):
        with torch.autocast("cpu", dtype, enabled=on):
            seen.append(f(x))
    return seen


def mode_requires_grad_flip(jit):
    """Only outputs that depend on a differentiable input require grad, whichever input that is."""
    f, seen = jit(lambda a, b: (a.exp(), b.cos(), a * b)), []
    for wants in ((False, False), (True, False), (False, True)):
        a, b = rand(3, grad=wants[0]), rand(3, seed=1, grad=wants[1])
        outs = f(a, b)
        if any(wants):
            outs[2].sum().backward()
        seen.append(([o.requires_grad for o in outs], a.grad, b.grad))
    return seen


# In-place operations and aliased inputs


def alias_overlap_on_later_call(jit):
    """Code first run on separate tensors stays right when they later overlap."""

    def run(target, other):
        target.sub_(10)
        return other * target

    f, pool = jit(run), torch.arange(6.0)
    return f(rand(4), rand(4, seed=1)), f(pool[2:], pool[:4]), pool


def alias_chained_updates(jit):
    """Several in-place updates all reach the input, and a value read between them is kept."""

    def run(x):
        x.abs_()
        middle = x * 2
        x.mul_(-3).add_(middle)
        return middle

    f, x = jit(run), rand(2, 3)
    return f(x), snap(x), f(x), x


def alias_row_of_other_input(jit):
    """Writes to a matrix and to one of its rows see each other in program order."""

    def run(grid, row):
        row.add_(5)
        total = grid.sum(0)
        grid.neg_()
        return total + row

    f, grid = jit(run), rand(3, 4)
    return f(grid, grid[1]), snap(grid), f(grid, grid[2]), grid


def alias_copy_before_update(jit):
    """A copy taken before its source is updated holds the old values."""

    def run(previous, current):
        previous[:] = current[:]
        current.mul_(3)
        return current - previous

    f, previous, current = jit(run), torch.zeros(2, 3), rand(2, 3)
    return [(f(previous, current), snap(previous), snap(current)) for _ in range(2)]


def alias_leaf_update_rejected(jit):
    """Updating a leaf that requires grad raises and leaves it intact; a non-leaf is fine."""

    def run(x):
        x.add_(1)
        return x * x

    f, leaf = jit(run), rand(3, grad=True)
    return f(rand(3)), f(leaf * 2), raised(f, leaf), snap(leaf)


# Identity and layout of outputs


def output_neutral_op_is_fresh(jit):
    """Multiplying by one or adding zero gives a new tensor that is safe to overwrite."""
    seen = []
    for f in (jit(lambda x: x * 1.0), jit(lambda x: x + 0), jit(lambda x: x.clone())):
        for x in (rand(3), rand(3, seed=1)):
            out = f(x)
            seen.append((snap(out), out is x))
            out.zero_()
            seen.append(x)
    return seen


def output_view_stays_a_view(jit):
    """A returned view writes through to the input, and a returned input is the same object."""
    f, seen = jit(lambda x: (x.t()[1:], x.view(-1), x)), []
    for x in (rand(2, 3), rand(2, 3, seed=1)):
        corner, flat, same = f(x)
        corner.fill_(7)
        seen.append((x, flat, same is x, corner.stride(), corner.storage_offset()))
    return seen


def output_layout_follows_input(jit):
    """Elementwise results keep the memory layout that eager gives them."""
    f = jit(lambda a, b: (a.exp() + b, torch.div(a, b, rounding_mode="floor"), a.contiguous()))
    b = torch.full((3, 4), 0.5)
    return [[(o, o.stride()) for o in f(a, b)] for a in (rand(3, 4), rand(4, 3).t())]


def output_survives_next_call(jit):
    """Results, constant ones included, are not shared between calls."""
    f = jit(lambda x: (x.cos(), torch.zeros(3), torch.tensor([1.0, 2.0])))
    first, second = f(rand(3)), f(rand(3, seed=1))
    for tensor in second:
        tensor.add_(100)
    return first, second, f(rand(3, seed=2))


# Python side effects


def effect_list_and_dict(jit):
    """Changes to argument containers happen once per call, on the caller's objects."""

    def run(x, history, stats):
        history.append(x + 1)
        stats["calls"] += 1
        stats.pop("stale", None)
        return x * len(history)

    f, history, stats = jit(run), [], {"calls": 0, "stale": 1}
    return [f(rand(2, seed=i), history, stats) for i in range(3)], history, stats


def effect_shared_cell(jit):
    """A closure variable written by one function is seen by another and by the caller."""
    ticks = 0

    def advance():
        nonlocal ticks
        ticks += 2

    def run(x):
        advance()
        return x * ticks

    f = jit(run)
    return [(f(rand(2)), ticks) for _ in range(3)]


def effect_through_temporary_object(jit):
    """A short-lived object's method can append to a list in an enclosing scope."""
    widths = []

    class Recorder:
        def note(self, tensor):
            widths.append(tensor.shape[-1])

    def run(x):
        Recorder().note(x)
        return x.tanh()

    f = jit(run)
    return [f(rand(n)) for n in (2, 2, 2, 5)], widths


def effect_module_remembers(jit):
    """Attributes and buffers assigned in forward persist to the next call."""

    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(3))
            self.last = None

        def forward(self, x):
            self.average = 0.5 * (self.average + x)
            change = x if self.last is None else x - self.last
            self.last = x * 1.5
            return change + self.average

    smoother = Smoother()
    f = jit(smoother)
    return [(f(rand(3, seed=i)), snap(smoother.average), snap(smoother.last)) for i in range(3)]


# Randomness


def rng_dropout_mask(jit):
    """Dropout keeps about half, uses one mask forward and backward, and redraws on each call."""
    f, x = jit(lambda x: F.dropout(x, 0.5)), torch.ones(256, requires_grad=True)
    outs = [f(x) for _ in range(3)]
    agree = [torch.equal(torch.autograd.grad(o.sum(), x)[0], o) for o in outs]
    half = [80 < o.count_nonzero().item() < 176 for o in outs]
    return agree, half, outs[2].detach().unique(), torch.equal(outs[1], outs[2])


def rng_identical_calls_not_merged(jit):
    """Two identical draws differ, a draw used twice does not, and the seed reproduces both."""

    def run(x):
        a, b = torch.rand_like(x), torch.rand_like(x)
        return a + x, b + x, x - a

    f, x, runs = jit(run), torch.zeros(32), []
    for seed in (5, 5, 6):
        torch.manual_seed(seed)
        runs.append(f(x))
    within = [(torch.equal(a, b), torch.equal(a, -c)) for a, b, c in runs]
    return within, torch.equal(runs[0][0], runs[1][0]), torch.equal(runs[1][0], runs[2][0])


def rng_checkpoint_replays_mask(jit):
    """A checkpointed block recomputes the dropout mask that its forward pass used."""

    def block(t):
        return F.dropout(t, 0.5) * t

    f = jit(lambda x: checkpoint(block, x, use_reentrant=False))
    x = torch.ones(128, requires_grad=True)
    outs = f(x), f(x)
    return [torch.equal(torch.autograd.grad(o.sum(), x)[0], 2 * o) for o in outs], torch.equal(*outs)


def rng_seed_set_inside(jit):
    """Seeding inside the function makes its draws depend on that seed alone."""

    def run(x, seed):
        torch.manual_seed(seed)
        return x + torch.randn(16)

    f = jit(run)
    a, b, c, d = (f(torch.zeros(16), seed) for seed in (3, 3, 4, 3))
    return torch.equal(a, b), torch.equal(a, c), torch.equal(a, d)


# Autograd


def autograd_custom_backward(jit):
    """A hand-written backward is used even where it is not the true derivative."""

    class Quantize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, limit):
            ctx.save_for_backward(x)
            ctx.limit = limit
            return x.floor()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * (x.abs() < ctx.limit), None

    f, x = jit(lambda x, limit: Quantize.apply(x, limit) * 3), rand(8, grad=True)
    return [(out, torch.autograd.grad(out.sum(), x)) for out in (f(x, 0.5), f(x, 1.5))]


def autograd_custom_in_place(jit):
    """An in-place custom function rewires the gradient even if its result is discarded."""

    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            ctx.mark_dirty(t)
            return t.mul_(0.5)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def run(x):
        hidden = x + 2
        Halve.apply(hidden)
        return hidden.sin()

    f, x = jit(run), rand(4, grad=True)
    return [(out, torch.autograd.grad(out.sum(), x)) for out in (f(x), f(x))]


def autograd_retain_graph(jit):
    """A retained graph gives the same gradient again; a released one raises."""
    f, seen = jit(lambda x, w: ((x @ w).tanh() * 1.5).sum()), []
    for seed in (1, 2):
        w = rand(3, 3, seed=seed, grad=True)
        loss = f(rand(2, 3), w)
        for keep in (True, True, False):
            loss.backward(retain_graph=keep)
            seen.append(snap(w.grad))
        seen.append(raised(loss.backward))
    return seen


def autograd_second_order(jit):
    """Differentiating a gradient includes the part that comes from the compiled function."""
    f, seen = jit(lambda x: x.sin() * x), []
    for x in (rand(3, grad=True), rand(3, seed=1, grad=True)):
        (slope,) = torch.autograd.grad((f(x) + x**3).sum(), x, create_graph=True)
        seen.append((slope, torch.autograd.grad(slope.sum(), x)))
    return seen


def autograd_unused_output(jit):
    """An output left out of the loss contributes nothing: no NaN and no zero-filled gradient."""
    f, seen = jit(lambda a, b: (a * 2, a.sqrt() + b)), []
    for _ in range(2):
        a, b = torch.tensor([0.0, 4.0], requires_grad=True), rand(2, grad=True)
        f(a, b)[0].sum().backward()
        seen.append((a.grad, b.grad))
    return seen


def autograd_saved_input_overwritten(jit):
    """Overwriting a tensor that backward needs raises instead of giving a wrong gradient."""
    f, w, x = jit(lambda w, x: (w * x).sum()), rand(3, grad=True), rand(3, seed=1)
    f(w, x).backward()
    loss = f(w, x)
    x.add_(1)
    return raised(loss.backward), w.grad


# Types and special values


def numeric_promotion(jit):
    """Zero-dimensional tensors and Python numbers promote more weakly than other tensors."""
    f = jit(lambda x, wide, n: (x / wide, n * wide, n + 2, n * 0.5, n / n, (n > 1) + (n > 2)))
    wide, n = torch.tensor(4.0, dtype=torch.float64), torch.tensor([1, 2, 3], dtype=torch.int16)
    return [f(rand(3, grad=grad), wide, n) for grad in (False, True)]


def numeric_identities_keep_nan(jit):
    """Algebraic identities that fail for NaN and infinity are not applied."""
    f = jit(lambda x: (x * 0, x - x, x / x, x == x, ~(x < 1), x.relu(), x.clamp(-1, 1)))
    return f(rand(5)), f(torch.tensor([NAN, INF, -INF, 0.0, 2.0]))


def numeric_signed_zero(jit):
    """The sign of zero follows IEEE rules, as seen through its reciprocal."""
    f = jit(lambda x: [t.reciprocal() for t in (x + 0, 0 - x, -x, x.abs(), x * -1)])
    return f(rand(2)), f(torch.tensor([0.0, -0.0]))


def numeric_narrow_ints_wrap(jit):
    """Eight-bit intermediates wrap around before they are widened or compared."""
    f = jit(lambda x: ((x * 3).to(torch.int32), x + 100 > x, (x + x) // 2))
    return [f(torch.tensor([1, 90, 127], dtype=t)) for t in (torch.uint8, torch.int8, torch.uint8)]


def numeric_integer_division(jit):
    """Integer division rounds as eager does, stays exact when large, and raises on zero."""
    f = jit(lambda a, b: (a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b)))
    a, b = torch.tensor([7, -7, 7, -7, 2**60 + 3]), torch.tensor([2, 2, -2, -2, 3])
    return f(a, b), raised(f, a, b * 0), f(-a, b)


def numeric_gradient_at_ties(jit):
    """Gradients at kinks and ties follow eager's conventions."""
    ops = (torch.abs, torch.relu, lambda t: t.clamp(0, 1), lambda t: t.amax(0), lambda t: t.maximum(1 - t))
    f, x = jit(lambda xs: sum(op(t).sum() for op, t in zip(ops, xs, strict=False))), torch.tensor([0.0, 0.5, 1.0, 1.0])
    batches = [[x.clone().requires_grad_() for _ in ops] for _ in range(2)]
    return [torch.autograd.grad(f(xs), xs) for xs in batches]


# Shapes, strides and reductions


def shape_empty_reductions(jit):
    """Reducing no elements gives the identity, or NaN for means and variances."""
    f = jit(lambda x: (x.sum(0), x.prod(0), x.mean(0), torch.var_mean(x, 0), (x > 0).all()))
    return [f(rand(rows, 2)) for rows in (3, 0, 0)]


def shape_zero_dim(jit):
    """A zero-dimensional tensor accepts dimension 0 or -1 and differs from shape (1,)."""
    f = jit(lambda x: (x.mean(-1), x.cumsum(0), x.softmax(0), x.unsqueeze(0), x * 2))
    return f(rand(1)), f(rand()), f(rand(seed=1))


def shape_arg_reduction_transposed(jit):
    """Flat argmin and argmax count positions in logical order, not in memory order."""
    f = jit(lambda x: ((x.t() * 2).argmin(), (x.t() - 1).argmax()))
    return [f(rand(3, 5, seed=seed)) for seed in range(3)]


def shape_same_size_other_strides(jit):
    """Transposed, stepped, offset and broadcast inputs of one shape are all read correctly."""
    f, pool = jit(lambda x: (x * 2).reshape(-1).cumsum(0)), rand(6, 6)
    return [f(x) for x in (rand(3, 3), rand(3, 3).t(), pool[::2, 1::2], pool[3:, 3:], rand(3).expand(3, 3))]


# Indices and data-dependent behaviour


def data_embedding_bounds(jit):
    """An embedding lookup raises for negative indices as well as for large ones."""
    f, table = jit(lambda ids, table: F.embedding(ids, table) * 2), rand(4, 2)
    return f(torch.tensor([3, 0]), table), [raised(f, torch.tensor([1, bad]), table) for bad in (-1, 4)]


def data_subscript_bounds(jit):
    """Tensor subscripts wrap negative indices once and raise IndexError beyond that."""
    f, x = jit(lambda x, where: x[where] + 1), rand(5)
    good = [f(x, torch.tensor(where)) for where in ([0, 4], [-1, -5])]
    return good, [raised(f, x, torch.tensor([0, bad])) for bad in (5, -6)]


def data_branch_on_value(jit):
    """A branch on a tensor's value is decided on every call."""

    def run(x):
        if x.mean() > 0:
            return x.sqrt()
        return x * x.min().item()

    f, x = jit(run), rand(4).abs()
    return [f(t) for t in (x, -x, -2 * x, x + 1)]


def data_mask_sets_shape(jit):
    """The length of a masked selection, even zero, follows the data."""

    def run(x):
        kept = x[x > 0]
        return kept * kept.shape[0]

    f = jit(run)
    return [f(torch.tensor(v)) for v in ([1.0, -1.0, 2.0], [1.0, 3.0, 2.0], [-1.0, -1.0, -2.0])]


# Exceptions, generators and context managers


def control_operator_error_caught(jit):
    """The function's own handler catches an error raised by a tensor operation."""

    def run(a, b):
        try:
            return a @ b
        except RuntimeError:
            return a @ b.t()

    f = jit(run)
    return [f(rand(2, 3), b) for b in (rand(3, 4), rand(4, 3), rand(4, 3, seed=1))]


def control_effects_before_raise(jit):
    """Work done before an exception is kept, and work after it never happens."""

    def run(counter, fail):
        counter.add_(1)
        if fail:
            raise KeyError("stop")
        counter.mul_(10)

    f, counter = jit(run), torch.zeros(2)
    return [(raised(f, counter, fail), snap(counter)) for fail in (False, True, True, False)]


def control_returned_generator(jit):
    """A returned generator is lazy: it reads its tensor when advanced, not when created."""

    def run(x):
        return (x * k for k in (1, 2))

    f, seen = jit(run), []
    for x in (rand(2), rand(2, seed=1)):
        stream = f(x)
        seen.append(next(stream))
        x.add_(10)
        seen.append(list(stream))
    return seen


def control_context_manager_order(jit):
    """A generator-based context manager applies its setting only around the body."""
    config = {"scale": 1}

    @contextlib.contextmanager
    def scaled(value):
        old, config["scale"] = config["scale"], value
        try:
            yield
        finally:
            config["scale"] = old

    def run(x):
        with scaled(4):
            inside = x * config["scale"]
        return inside, x * config["scale"]

    f, seen = jit(run), []
    for config["scale"] in (1, 1, 9):
        seen.append((f(rand(2)), dict(config)))
    return seen


# Threads and memory


def runtime_concurrent_callers(jit):
    """Threads that start together on a cold function each get their own answers."""
    f, start = jit(lambda x: (x.sin() + x).cumsum(0)), threading.Barrier(3)

    def work(worker):
        inputs = [rand(4 + worker % 2, seed=100 * worker + i) for i in range(20)]
        start.wait()
        return torch.stack([f(x) for x in inputs])

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(work, range(3)))


def runtime_tensors_released(jit):
    """Inputs and results die with their last reference; only the first call may need a collection."""
    f, seen = jit(lambda x: x.exp() * x), []
    gc.disable()
    for call in range(3):
        x = rand(4, seed=call, grad=True)
        out = f(x)
        value, refs = snap(out), (weakref.ref(x), weakref.ref(out))
        del x, out
        if call == 0:
            gc.collect()
        seen.append((value, [ref() is None for ref in refs]))
    gc.enable()
    return seen


def runtime_module_released(jit):
    """Dropping a module and its compiled wrapper frees the parameters."""

    def use():
        net = nn.Sequential(nn.Linear(3, 2), nn.ReLU())
        f = jit(net)
        return [snap(f(rand(4, 3, seed=i))) for i in range(2)], weakref.ref(net[0].weight)

    outs, weight = use()
    gc.collect()
    return outs, weight() is None
