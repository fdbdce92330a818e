"""Functions that run backward and step an optimizer themselves."""

import contextlib
import copy
import functools
import os

import pytest
import torch
from torch import nn

import fulmen
from allocations import peak_bytes
from checks import assert_same, before_fusion, duplicate, kernel_count, library_calls, names, segment_count, strict
from threads import idle_thread


def mlp(device="cpu", dtype=torch.float32):
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(device, dtype)


def loss_of(model, x):
    return model(x).float().square().mean()


def plain_step(model, optimizer, x):
    loss = loss_of(model, x)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def clipping_step(model, optimizer, x):
    optimizer.zero_grad()
    loss = loss_of(model, x)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    return loss, norm


def state_of(model, optimizer):
    return [(p, p.grad, dict(optimizer.state.get(p, {}))) for p in model.parameters()], list(model.buffers())


def train_both(
    step, model, make_optimizer, extras=lambda optimizer: (), steps=6, between=None, batch=None, dtype=None, **options
):
    """Compares each step with eager's, and requires the last two to reuse a compilation."""
    compiled = strict(step, **options)
    first = next(model.parameters())
    runs = []
    for function in (compiled, step):
        own = copy.deepcopy(model)
        optimizer = make_optimizer(own.parameters())
        runs.append((function, own, optimizer, extras(optimizer)))
    for index in range(steps):
        x = batch(index) if batch else torch.randn(4, 8).to(first)
        seen = []
        for function, own, optimizer, more in runs:
            torch.manual_seed(index)
            seen.append((function(own, optimizer, x, *more), state_of(own, optimizer)))
            if between:
                between(optimizer, index)
        assert_same(*seen, dtype=dtype or first.dtype)
        if index == steps - 3:
            misses = fulmen.cache_misses(compiled)
    assert fulmen.cache_misses(compiled) == misses
    return compiled


def assert_updates_in_place(compiled):
    trace = fulmen.last_traces(compiled)[-1]
    assert segment_count(compiled) == 1
    assert "write" not in names(trace)
    assert set(library_calls(trace)) <= {"linear", "mm"}


OPTIMIZERS = {
    "AdamW": functools.partial(torch.optim.AdamW, lr=0.01),
    "Adam": functools.partial(torch.optim.Adam, lr=0.01, weight_decay=0.1, maximize=True, amsgrad=True),
    "SGD": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
}
KINDS = {"single": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_step_is_one_trace_that_updates_in_place(device, name, kind):
    compiled = train_both(plain_step, mlp(device), functools.partial(OPTIMIZERS[name], **KINDS[kind]), steps=4)
    assert_updates_in_place(compiled)
    # At most a counter and an update for each parameter, besides what forward and backward take.
    assert kernel_count(compiled) <= 8 + 6


@pytest.mark.parametrize("kind", KINDS)
def test_clipping_a_schedule_and_groups_in_bfloat16(device, kind):
    def make(parameters):
        parameters = list(parameters)
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0, "lr": 0.02}]
        return torch.optim.AdamW(groups, lr=0.01, **KINDS[kind])

    def lower_rate(optimizer, index):
        for group in optimizer.param_groups:
            group["lr"] *= 0.9

    assert_updates_in_place(train_both(clipping_step, mlp(device, torch.bfloat16), make, steps=4, between=lower_rate))


SCHEDULES = {
    "cosine": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20),
    "lambda": lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 100)),
    "one cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_scheduler_steps_inside(schedule):
    def step(model, optimizer, x, scheduler):
        loss_of(model, x).backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad(set_to_none=False)
        return scheduler.get_last_lr()

    with idle_thread():
        compiled = train_both(step, mlp(), OPTIMIZERS["AdamW"], lambda optimizer: (SCHEDULES[schedule](optimizer),))
    assert_updates_in_place(compiled)


@pytest.mark.parametrize("name", ["RMSprop", "Adagrad", "NAdam", "RAdam", "Adamax", "Adadelta"])
def test_other_optimizers(name):
    make = functools.partial(getattr(torch.optim, name), lr=0.01, foreach=True)
    assert_updates_in_place(train_both(plain_step, mlp(), make, steps=5))


def test_an_optimizer_compiles_alone_with_one_kernel_for_each_parameter(device):
    """More parameters than fusion looks across, taken through one op after another."""
    mine = [torch.randn(5, 3, device=device, requires_grad=True) for _ in range(110)]
    theirs = duplicate(mine)
    optimizers = [torch.optim.SGD(each, lr=0.1, momentum=0.9, foreach=True) for each in (mine, theirs)]
    compiled = strict(optimizers[0].step)
    for _ in range(2):
        for a, b in zip(mine, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        compiled()
        optimizers[1].step()
    assert_same(mine, theirs)
    assert kernel_count(compiled) == len(mine) == len(names(fulmen.last_traces(compiled)[-1]))


def test_parameters_may_have_taken_different_numbers_of_steps():
    def disturb(optimizer, index):
        next(iter(optimizer.state.values()))["step"] += index

    train_both(plain_step, mlp(), OPTIMIZERS["AdamW"], between=disturb)


def test_sizes_may_be_symbolic(device):
    def batch(index):
        return torch.randn(2 + 3 * index, 8, device=device)

    compiled = train_both(clipping_step, mlp(device), OPTIMIZERS["AdamW"], batch=batch, cache="symbolic values")
    assert_updates_in_place(compiled)


def test_micro_batches_tied_weights_buffers_dropout_and_autocast(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8)).to(device)
    model[3].weight = model[0].weight

    def step(model, optimizer, x):
        total = 0
        for part in x.chunk(2):
            with torch.autocast(device, torch.bfloat16):
                loss = loss_of(model, part) / 2
            loss.backward()
            total = total + loss
        optimizer.step()
        optimizer.zero_grad()
        return total

    make = functools.partial(torch.optim.SGD, lr=0.01)
    compiled = train_both(step, model, make, batch=lambda _: torch.randn(16, 8, device=device), dtype=torch.bfloat16)
    assert segment_count(compiled) == 1 and not fulmen.last_backward_traces(compiled)


@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_gradient_scaler_skips_the_steps_that_overflow(device, kind):
    def step(model, optimizer, x, scaler):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, x)).backward()
        scaler.step(optimizer)
        scaler.update()
        return scaler.get_scale()

    def batch(index):
        return torch.randn(4, 8, device=device) * (1e30 if index == 2 else 1)

    make = functools.partial(OPTIMIZERS["AdamW"], **KINDS[kind])
    train_both(step, mlp(device), make, lambda _: (torch.amp.GradScaler(device, growth_interval=2),), batch=batch)


def test_an_optimizer_may_be_given_a_closure():
    def step(model, optimizer, x):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, x)
            loss.backward()
            return loss

        return optimizer.step(closure)

    assert_updates_in_place(train_both(step, mlp(), OPTIMIZERS["SGD"]))


def test_assigning_to_data_leaves_the_old_memory_alone():
    def step(model, optimizer, x):
        old = [p.detach() for p in model.parameters()]
        loss_of(model, x).backward()
        for p in model.parameters():
            p.data = p.data * 0.99
            p.data = p.data - 0.1 * p.grad
            p.grad = None
        return old

    def then_use(model, optimizer, x):
        return step(model, optimizer, x), model(x)

    assert segment_count(train_both(step, mlp(), OPTIMIZERS["SGD"])) == 1
    assert segment_count(train_both(then_use, mlp(), OPTIMIZERS["SGD"])) == 2


def test_a_fallback_after_the_update_takes_one_step_only():
    def step(model, optimizer, x):
        plain_step(model, optimizer, x).item()
        model[0].weight.data = model[0].weight.data * 2
        model(x).sum().item()
        return open(os.devnull).close()

    seen = []
    for function in (fulmen.jit(step), step):
        torch.manual_seed(0)
        model = mlp()
        optimizer = OPTIMIZERS["AdamW"](model.parameters())
        plain_step(model, optimizer, torch.ones(4, 8))
        with pytest.warns(fulmen.FallbackWarning) if function is not step else contextlib.nullcontext():
            function(model, optimizer, torch.ones(4, 8))
        seen.append(state_of(model, optimizer))
    assert_same(*seen)


@pytest.mark.parametrize("rows", [16, 2048])
@pytest.mark.parametrize("step", [plain_step, clipping_step])
@pytest.mark.parametrize("matmuls", ["fulmen", "torch"])
def test_a_step_takes_no_more_memory_than_its_parts(device, step, rows, matmuls, monkeypatch):
    monkeypatch.setenv("FULMEN_CPU_PRODUCTS", matmuls)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.SiLU()) for _ in range(4))).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    x = torch.randn(rows, 128, device=device)
    peaks = []
    for function, module in ((strict(step, cuda_graphs=False), model), (step, strict(model, cuda_graphs=False))):
        for _ in range(3):
            function(module, optimizer, x)
        optimizer.zero_grad()
        peaks.append(peak_bytes(functools.partial(function, module, optimizer, x), device))
    assert peaks[0] <= peaks[1] + 4096


@pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")
def test_the_update_compiles_for_cuda():
    model = mlp(dtype=torch.bfloat16)
    compiled = train_both(plain_step, model, functools.partial(torch.optim.AdamW, fused=True), steps=4)
    sources = before_fusion(fulmen.last_traces(compiled))._segments[0].compile_for_cuda("sm_90")
    # Spare threads may not repeat the last element's update.
    updates = [source for source in sources if "sqrt" in source]
    assert len(updates) >= 4 and not any("min(" in source for source in updates)
