"""Activation checkpointing, around compiled code and inside it, with eager's gradients and side effects."""

import collections
import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
    set_checkpoint_early_stop,
)

import fulmen
from allocations import peak_bytes
from checks import assert_same, products, segment_count, strict

both_kinds = pytest.mark.parametrize("reentrant", [False, True])
saving = functools.partial(checkpoint, use_reentrant=False)


def compare(program, falls_back=None):
    """`program(wrap)` gives all that there is to compare."""
    torch.manual_seed(0)
    want = program(lambda f: f), torch.get_rng_state()
    torch.manual_seed(0)
    with pytest.warns(fulmen.FallbackWarning, match=falls_back) if falls_back else contextlib.nullcontext():
        got = program(fulmen.jit if falls_back else strict), torch.get_rng_state()
    assert_same(got, want, strides=False)


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


def slopes(out, *leaves):
    return out.detach(), torch.autograd.grad(out.square().sum(), leaves)


class Positions(nn.Module):
    """Makes its table on first use, and again for a longer input."""

    def __init__(self):
        super().__init__()
        self.table = torch.zeros(0)

    def forward(self, x):
        if len(self.table) < len(x):
            self.table = torch.arange(len(x), device=x.device).cos()
        return F.dropout((x * self.table[: len(x)]).sin(), 0.25) * x


def test_the_rerun_finds_a_table_filled(device):
    def program(wrap):
        f = wrap(Positions())
        return [slopes(saving(f, x), x) for x in (leaf(n, device=device) for n in (4, 4, 6))]

    compare(program)


def test_the_rerun_finds_a_table_that_a_later_call_replaced(device):
    def program(wrap):
        f, xs = wrap(Positions()), [leaf(n, device=device) for n in (4, 4, 6, 9)]
        return slopes(torch.cat([saving(lambda x: f(f(x * 2).tanh()).exp(), x) for x in xs]), *xs)

    compare(program)


def test_the_rerun_finds_a_number_symbolic(device):
    def program(wrap):
        layer = nn.Linear(4, 4, device=device)
        f = wrap(lambda x, rate: x + F.dropout(layer(x), rate))
        hidden = x = leaf(4, 4, device=device)
        for rate in (0.1, 0.2, 0.3):
            hidden = saving(f, hidden, rate)
        return slopes(hidden, x, layer.weight)

    compare(program)


def test_the_rerun_has_other_segments():
    def program(wrap):
        layer = nn.Linear(4, 4)
        f = wrap(lambda x: F.max_pool1d(layer(x)[x[:, 0] > -9].t(), len(x) // 2).sin())
        xs = [leaf(n, 4) for n in (4, 6, 8)]
        return slopes(torch.cat([saving(f, x) for x in xs], 1), *xs)

    compare(program)


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_only_one_of_the_two_runs_falls_back():
    def run(wrap):
        torch.manual_seed(0)
        f, xs = wrap(Positions()), [leaf(n) for n in (4, 6, 9)]
        return slopes(torch.cat([saving(f, x) for x in xs]), *xs)

    for limit in (1, 2):
        assert_same(run(functools.partial(fulmen.jit, recompile_limit=limit)), run(lambda f: f))


def test_a_checkpoint_around_compiled_code_frees_its_activations():
    layers = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(64, 64), nn.Tanh())))
    f, x = strict(layers), leaf(4096, 64)

    def forward(block):
        return functools.reduce(lambda hidden, _: block(hidden), range(6), x)

    forward(f), forward(functools.partial(saving, f))
    assert peak_bytes(lambda: forward(functools.partial(saving, f)), "cpu") < peak_bytes(lambda: forward(f), "cpu") / 2


class Block(nn.Module):
    """Has a side effect before its last saved tensor, after it, or both."""

    def __init__(self, early, late):
        super().__init__()
        self.layer, self.early, self.late, self.log = nn.Linear(4, 4), early, late, []

    def forward(self, x):
        if self.early:
            self.log.append("early")
        out = F.dropout(self.layer(x), 0.5).tanh()
        if self.late:
            self.log.append(out.sum().detach())
        return out + 1


@both_kinds
@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(("early", "late"), [(True, False), (False, True), (True, True)])
def test_python_effects_happen_as_often_as_in_eager(early, late, inside, reentrant):
    def program(wrap):
        block, x = Block(early, late), leaf(3, 4)
        region = functools.partial(checkpoint, use_reentrant=reentrant)
        f = wrap(lambda x: region(block, x)) if inside else functools.partial(region, wrap(block))
        for _ in range(2):
            f(x).sum().backward()
        return block.log, x.grad

    compare(program, "before and after" if early and late and not reentrant else None)


def test_without_early_stopping_all_effects_happen_again():
    def program(wrap):
        block = Block(True, True)
        with set_checkpoint_early_stop(False):
            wrap(lambda x: saving(block, x))(leaf(3, 4)).sum().backward()
        return block.log

    compare(program)


def normalized(device):
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4), nn.ReLU(inplace=True)).to(device)


@both_kinds
@pytest.mark.parametrize("backward_inside", [False, True])
def test_running_statistics_move_twice(backward_inside, reentrant, device):
    def program(wrap):
        blocks, x = nn.ModuleList([normalized(device), normalized(device)]), leaf(8, 4, device=device)

        def step(x):
            for block in blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            loss = x.square().sum()
            return loss.backward() if backward_inside else loss

        f = wrap(step)
        for _ in range(3):
            f(x) if backward_inside else f(x).backward()
        assert f is step or segment_count(f) == 1
        return blocks.state_dict(), x.grad

    compare(program)


def test_statistics_move_again_in_each_pass_that_reaches_them():
    def program(wrap):
        used, unused = normalized("cpu"), normalized("cpu")
        out, _ = wrap(lambda x: (saving(used, x).sum(), saving(unused, x).sum()))(leaf(8, 4))
        states = [copy.deepcopy(used.state_dict())]
        for keeps_graph in (True, False):
            out.backward(retain_graph=keeps_graph)
            states.append(copy.deepcopy(used.state_dict()))
        return states, unused.state_dict()

    compare(program)


def test_statistics_in_nested_regions():
    def program(wrap):
        inner, outer = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        wrap(lambda x: saving(lambda x: outer(saving(inner, x.sin()).tanh()).exp(), x))(leaf(5, 3)).sum().backward()
        return inner.state_dict(), outer.state_dict()

    compare(program)


def test_a_cumulative_average_moves_twice():
    def program(wrap):
        norm = nn.BatchNorm1d(4, momentum=None)
        f = wrap(lambda x: saving(norm, x).sin().sum())
        for _ in range(3):
            f(leaf(8, 4)).backward()
        return norm.state_dict()

    compare(program)


def test_python_effects_happen_again_in_a_backward_pass_inside():
    def program(wrap):
        block, x = Block(True, False), leaf(3, 4)
        step = wrap(lambda x: saving(block, x).sum().backward())
        step(x), step(x)
        return block.log, x.grad

    compare(program)


def test_a_region_that_reads_what_it_updates_runs_eagerly():
    def program(wrap):
        layer, x = nn.utils.spectral_norm(nn.Linear(4, 4)), leaf(3, 4)
        return slopes(wrap(lambda x: saving(layer, x))(x), x, layer.weight_orig), layer.state_dict()

    compare(program, "depend on a tensor that it updates")


def test_a_region_that_draws_anew_runs_eagerly():
    def program(wrap):
        x = leaf(16)
        return slopes(wrap(lambda x: saving(lambda x: F.dropout(x) * x, x, preserve_rng_state=False))(x), x)

    compare(program, "other random numbers")


def test_only_the_outputs_of_a_reentrant_region_have_a_history():
    def program(wrap):
        def region(x):
            return x.sin(), {"extra": x.cos()}, [x.exp()]

        f, x = wrap(lambda x: checkpoint(region, x, use_reentrant=True)), leaf(3)
        main, others, (listed,) = f(x)
        (main + others["extra"] + listed).sum().backward()
        return others, listed, x.grad

    compare(program)


def test_a_loss_that_a_reentrant_region_stores_has_no_gradient():
    def program(wrap):
        layer, losses = nn.Linear(4, 4), []

        def region(x):
            hidden = layer(x)
            losses.append(hidden.square().mean())
            return hidden.tanh()

        wrap(lambda x: checkpoint(region, x, use_reentrant=True).sum() + losses[-1])(leaf(2, 4)).backward()
        return layer.weight.grad, losses

    compare(program)


def test_a_reentrant_region_that_tells_its_two_runs_apart_runs_eagerly():
    def program(wrap):
        runs = []

        def region(x):
            runs.append(torch.is_grad_enabled())
            return x.sin()

        wrap(lambda x: checkpoint(region, x, use_reentrant=True))(leaf(2)).sum().backward()
        return runs

    compare(program, "whether gradients are enabled")


def test_a_region_runs_in_its_contexts():
    def program(wrap):
        def contexts():
            return torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", torch.bfloat16)

        x = leaf(3, 3)
        out, (slope,) = slopes(wrap(lambda x: saving(torch.mm, x, x, context_fn=contexts))(x), x)
        return out, slope.bfloat16()

    compare(program)


def test_the_second_context_can_switch_an_effect_off():
    def program(wrap):
        norm = nn.BatchNorm1d(4)

        @contextlib.contextmanager
        def frozen():
            norm.momentum = 0.0
            yield
            norm.momentum = 0.1

        def contexts():
            return contextlib.nullcontext(), frozen()

        with set_checkpoint_early_stop(False):
            wrap(lambda x: saving(norm, x, context_fn=contexts))(leaf(8, 4)).sin().sum().backward()
        return norm.state_dict(), norm.momentum

    compare(program)


def test_selective_checkpointing():
    def program(wrap):
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        x = leaf(4, 4)
        return slopes(wrap(lambda x: saving(lambda x: F.dropout(x @ x).sin(), x, context_fn=contexts))(x), x)

    compare(program)


def selective(policy):
    return functools.partial(saving, context_fn=functools.partial(create_selective_checkpoint_contexts, policy))


def every_other_product():
    counts = collections.defaultdict(int)

    def policy(context, op, *args, **kwargs):
        is_product = op in {torch.ops.aten.mm.default, torch.ops.aten.addmm.default}
        counts[context.is_recompute] += is_product
        saves = is_product and counts[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.usefixtures("library_products")
@pytest.mark.parametrize(
    ("region", "recomputed"),
    [
        (selective([]), 3),
        (selective([torch.ops.aten.mm.default]), 2),
        (selective([torch.ops.aten.mm.default, torch.ops.aten.addmm.default]), 0),
        (selective(lambda _, op, *args, **kwargs: op == torch.ops.aten.addmm.default and args[2].shape[1] == 6), 2),
        (functools.partial(saving, context_fn=every_other_product), 1),
    ],
    ids=["nothing", "mm", "all products", "by size", "by count"],
)
def test_what_a_policy_saves_is_not_recomputed(region, recomputed):
    model = nn.Sequential(
        nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 5, bias=False), nn.GELU(), nn.Linear(5, 4), nn.GELU()
    )
    compiled, x = strict(lambda x: region(model, x)), leaf(2, 3, 4)
    assert_same(slopes(compiled(x), x), slopes(model(x), x), strides=False)
    assert len(products(fulmen.last_backward_traces(compiled)[-1])) == 3 + recomputed


def test_a_policy_with_side_effects():
    def program(wrap):
        seen, x = [], leaf(4)
        region = selective(lambda context, op, *args, **kwargs: bool(seen.append((context.is_recompute, op))))
        return slopes(wrap(lambda x: region(lambda x: x.sin().cos(), x))(x), x), seen

    compare(program, falls_back="policy")


@pytest.mark.parametrize("saves", [False, True])
def test_statistics_under_a_policy(saves):
    def program(wrap):
        model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()), leaf(3, 4)
        region = selective([torch.ops.aten.native_batch_norm.default if saves else torch.ops.aten.addmm.default])
        return slopes(wrap(lambda x: region(model, x))(x), x), model.state_dict()

    compare(program, falls_back="updates a tensor" if saves else None)
