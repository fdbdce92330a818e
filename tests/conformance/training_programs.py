"""Cases like those of `programs`, about optimizers, checkpointing and shared weights."""

import functools
import math

import torch
import torch.nn.functional as F
from observations import rand, snap, tokens, weights_of, with_grads
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

# Optimizers and schedulers


def optim_scheduler_inside_step(jit):
    """A float rate and momentum that a scheduler moves inside the step are current each time."""
    net = nn.Linear(3, 2)
    opt = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, total_steps=9)

    def step(x):
        net(x).square().mean().backward()
        opt.step()
        schedule.step()
        opt.zero_grad()

    f = jit(step)
    return [(f(rand(4, 3, seed=i)), weights_of(net), schedule.get_last_lr()) for i in range(8)]


def optim_tensor_rate(jit):
    """A learning rate held in a tensor and refilled by a scheduler is read at each step."""
    net, seen = nn.Linear(3, 2), []
    opt = torch.optim.Adam(net.parameters(), lr=torch.tensor(0.1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.5)
    f = jit(lambda: (opt.step(), schedule.step()))
    for i in range(5):
        opt.zero_grad()
        net(rand(4, 3, seed=i)).sin().sum().backward()
        f()
        seen.append((weights_of(net), snap(opt.param_groups[0]["lr"])))
    return seen


def optim_scheduler_made_after_compiling(jit):
    """A scheduler can be attached to an optimizer whose step was already replaced by a compiled one."""
    net, seen = nn.Linear(3, 2), []
    opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    opt.step = jit(opt.step)
    schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
    for i in range(3):
        net(rand(4, 3, seed=i)).sum().backward()
        opt.step()
        schedule.step()
        seen.append(weights_of(net))
    return seen


def optim_step_without_gradients(jit):
    """Steps in which all or some gradients are None skip those weights, and later steps do not."""
    net, seen = nn.Linear(3, 2), []
    opt = torch.optim.NAdam(net.parameters(), lr=0.1, foreach=True)
    f = jit(opt.step)
    for i, missing in enumerate(((), (), ("weight", "bias"), (), ("bias",), (), ("weight",), ())):
        for name, p in net.named_parameters():
            p.grad = None if name in missing else rand(*p.shape, seed=i)
        f()
        seen.append((weights_of(net), [snap(s["step"]) for s in opt.state.values()]))
    return seen


def optim_own_with_python_counter(jit):
    """A hand-written optimizer that keeps an int count and makes its state lazily advances properly."""

    class Averaged(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                state = self.state[p]
                if not state:
                    state.update(count=0, mean=torch.zeros_like(p))
                state["count"] += 1
                state["mean"].lerp_(p.grad, 1 / state["count"])
                p.data.add_(state["mean"].sign(), alpha=-0.1 / math.sqrt(state["count"]))

    p = nn.Parameter(rand(5))
    opt, seen = Averaged([p], {}), []
    f = jit(opt.step)
    for i in range(6):
        p.grad = rand(5, seed=i)
        f()
        seen.append((snap(p), opt.state[p]["count"]))
    return seen


def optim_scaler_skips_overflow(jit):
    """Loss scaling, unscaling and clipping in one step skip the update on overflow and only then."""
    net, scaler = nn.Linear(3, 2), torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)
    opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.5)

    def step(x):
        scaler.scale(net(x).square().mean()).backward()
        scaler.unscale_(opt)
        norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5, foreach=True)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
        return norm.isfinite()

    f = jit(step)
    return [
        (f(rand(4, 3, seed=i) * gain), weights_of(net), scaler.get_scale())
        for i, gain in enumerate((1, 1, 1e30, 1, 1, 1e30, 1))
    ]


# Activation checkpointing


def checkpoint_around_compiled_dropout(jit):
    """Eager checkpointing of either kind around a compiled block replays its mask and its autocast state."""
    layer = nn.Linear(8, 8)
    f, seen = jit(lambda x: F.dropout(layer(x), 0.5) * 2), []
    for reentrant in (False, True, False):
        x, layer.weight.grad = rand(4, 8, grad=True), None
        with torch.autocast("cpu", torch.bfloat16):
            out = checkpoint(f, x, use_reentrant=reentrant)
        out.sum().backward()
        seen.append((out, x.grad.bfloat16(), layer.weight.grad.bfloat16()))
    return seen


def save_products(ctx, op, *args, **kwargs):
    keep = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def checkpoint_selective_around_compiled(jit):
    """Selective checkpointing around a compiled block that is already warm gives eager's gradients."""
    contexts = functools.partial(create_selective_checkpoint_contexts, save_products)
    f, x, w = jit(lambda x, w: ((x * 2) @ w).tanh() @ w), rand(3, 4, grad=True), rand(4, 4, seed=1, grad=True)
    return [with_grads(f(x, w), x, w)] + [
        with_grads(checkpoint(f, x, w, use_reentrant=False, context_fn=contexts), x, w) for _ in range(2)
    ]


def checkpoint_selective_inside_with_dropout(jit):
    """Selective checkpointing inside compiled code keeps the dropout mask of forward."""
    contexts = functools.partial(create_selective_checkpoint_contexts, save_products)

    def block(x, w):
        return F.dropout((x @ w).sigmoid(), 0.4) @ w

    f = jit(lambda x, w: checkpoint(block, x, w, use_reentrant=False, context_fn=contexts).sin())
    x, w = rand(3, 4, grad=True), rand(4, 4, seed=1, grad=True)
    return [with_grads(f(x, w), x, w) for _ in range(3)], torch.rand(2)


def checkpoint_reentrant_inside(jit):
    """Reentrant checkpointing reaches captured weights only if an argument needs a gradient, as in eager."""
    inner, head = nn.Linear(4, 4), nn.Linear(4, 1)
    f, seen = jit(lambda x: head(checkpoint(lambda t: F.dropout(inner(t), 0.3), x, use_reentrant=True))), []
    for needs in (True, False, True):
        inner.weight.grad = None
        out = f(rand(3, 4, grad=needs))
        out.sum().backward()
        seen.append((out, snap(inner.weight.grad)))
    return seen


def checkpoint_with_autocast_inside(jit):
    """A weight used before and inside a checkpointed region under autocast gets eager's gradient."""
    layer = nn.Linear(8, 8)

    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(lambda t: layer(t).relu(), layer(x), use_reentrant=False).float()

    f, x = jit(run), rand(4, 8, grad=True)
    return [[t.bfloat16() for t in with_grads(f(x), x, layer.weight)[1]] for _ in range(2)]


def checkpoint_returns_edited_container(jit):
    """A mapping whose entry is rebound inside a checkpointed region comes out with the last value."""

    class Bag(dict):
        pass

    def fill(x):
        bag = Bag(first=x.cos(), second=x.exp(), count=2)
        bag["second"] = bag["first"] * x
        return bag

    def run(x):
        bag = checkpoint(fill, x, use_reentrant=False)
        return (bag["first"] + bag["second"]) / bag["count"]

    f, x = jit(run), rand(5, grad=True)
    return [with_grads(f(x), x) for _ in range(2)]


def autocast_no_grad_pass_first(jit):
    """A pass under no_grad, then one with gradients, in one autocast region: the weights fare as in eager."""
    layer = nn.Linear(4, 4)

    def run(x):
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                target = layer(x * 2)
            return (layer(x) - target).float().sum()

    f, seen = jit(run), []
    for _ in range(2):
        layer.weight.grad = None
        f(rand(3, 4, grad=True)).backward()
        seen.append(snap(layer.weight.grad))
    return seen


# Parametrized and shared weights


def weight_norm_both_styles(jit):
    """Weight norm, by parametrization or by hook, trains and can be removed between calls."""
    net = nn.Sequential(
        parametrizations.weight_norm(nn.Conv1d(2, 3, 2)), nn.utils.weight_norm(nn.Conv1d(3, 2, 1), dim=None)
    )
    f, x, seen = jit(net), rand(2, 2, 5), []
    for _ in range(2):
        seen.append((with_grads(f(x), *net.parameters()), snap(net[1].weight)))
        with torch.no_grad():
            net[1].weight_g.mul_(1.5)
    parametrize.remove_parametrizations(net[0], "weight")
    nn.utils.remove_weight_norm(net[1])
    return seen, with_grads(f(x), *net.parameters())


def weight_spectral_norm_two_passes(jit):
    """Two passes through spectral norm before one backward each advance the power iteration."""
    net = nn.Sequential(
        parametrizations.spectral_norm(nn.Linear(4, 5)), nn.Tanh(), nn.utils.spectral_norm(nn.Linear(5, 2))
    )
    f, seen = jit(net), []
    for training in (True, True, False):
        net.train(training)
        seen.append((with_grads(f(rand(3, 4)) - f(rand(3, 4, seed=1)), *net.parameters()), weights_of(net)))
    return seen


def weight_embedding_renormed_and_tied(jit):
    """An embedding with max_norm and a padding row, tied to the head, is renormed in place."""
    table = nn.Embedding(40, 4, padding_idx=3, max_norm=1.0, scale_grad_by_freq=True)
    f = jit(lambda ids: F.linear(table(ids), table.weight))
    return [(with_grads(f(tokens(2, 6, seed=s) % 9), table.weight), snap(table.weight)) for s in range(3)]


def weight_shared_modulation(jit):
    """One table that shifts and scales two norms in a row collects the gradient of both."""

    def run(x, table):
        for shift, scale in zip(*[iter(table.chunk(4))] * 2, strict=True):
            x = F.layer_norm(x, (24,)).mul(1 + scale).add(shift).tanh()
        return x

    f, table = jit(run), (rand(4, 24, seed=1) / 4).requires_grad_()
    return [with_grads(f(x, table), x, table) for x in (rand(2, n, 24, grad=True) for n in (4, 7, 3))]
