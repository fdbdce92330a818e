"""`torch.autograd.grad(create_graph=True)` and new leaves inside compiled functions."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from checks import assert_same, duplicate, gradients, library_calls, segment_count, strict


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, dtype=torch.float64, requires_grad=True)


def slope(y, x, **options):
    return torch.autograd.grad(y.sum(), x, create_graph=True, **options)[0]


def compare(fn, *args, segments=1, **options):
    """Results, and the gradients that those give to the arguments and to the parameters of modules among them."""
    compiled = strict(fn, **options)
    for _ in range(2):
        seen = []
        for function in (compiled, fn):
            own = [copy.deepcopy(arg) if isinstance(arg, nn.Module) else duplicate(arg) for arg in args]
            state = [[*arg.parameters(), *arg.buffers()] if isinstance(arg, nn.Module) else arg for arg in own]
            torch.manual_seed(1)
            result = function(*own)
            seen.append((result, state, gradients(result, state)))
        assert_same(*seen, strides=False)
    assert fulmen.cache_hits(compiled) == 1
    assert segments is None or segment_count(compiled) == segments
    return compiled


def mlp(activation=nn.Tanh, device="cpu"):
    return nn.Sequential(nn.Linear(2, 8), activation(), nn.Linear(8, 8), activation(), nn.Linear(8, 1)).to(
        device, torch.float64
    )


def test_a_physics_informed_loss_is_one_trace_with_a_compiled_backward(device):
    def residual(net, points):
        x, t = points[:, :1].detach().requires_grad_(), points[:, 1:].clone()
        t.requires_grad = True
        u = net(torch.cat([x, t], 1))
        u_x, u_t = torch.autograd.grad(u, (x, t), torch.ones_like(u), create_graph=True)
        return (u_t + u * u_x - 0.01 * slope(u_x, x)).square().mean()

    compiled = compare(residual, mlp(device=device), leaf(16, 2, device=device).detach())
    for traces in (fulmen.last_traces(compiled), fulmen.last_backward_traces(compiled)):
        assert set(library_calls(traces[-1])) <= {"linear", "mm"}


def test_derivatives_of_the_fourth_order():
    def fn(x, w):
        y = (x * w).sin() * x.exp()
        for _ in range(4):
            y = slope(y, x)
        return y

    compare(fn, leaf(5), leaf(5))


@pytest.mark.parametrize(
    "function",
    [
        torch.relu,
        torch.abs,
        F.silu,
        F.softplus,
        F.gelu,
        F.hardtanh,
        lambda x: F.silu(x * 1000),
        lambda x: F.relu(x.clone(), inplace=True),
        lambda x: x.softmax(-1)[:, 1:],
        lambda x: x.amax(0),
        lambda x: x.norm(dim=1),
        lambda x: x[torch.tensor([0, 2, 2])].cumsum(1).square(),
        lambda x: F.layer_norm(x, (4,)).square()[:, 0],
        lambda x: F.dropout(x, 0.5).sin(),
        lambda x: F.max_pool1d(x, 2),
    ],
)
def test_later_derivatives_are_zero_or_none_as_in_eager(function):
    def fn(x, w, bias):
        first = slope(function(x * w + bias), x)
        return first, torch.autograd.grad(first.sum(), [x, bias], create_graph=True, allow_unused=True)

    compare(fn, leaf(3, 4), leaf(4), leaf(4))


def test_a_gradient_penalty_through_writes_and_running_statistics(device):
    def penalty(critic, generator, real, noise):
        share = torch.rand(4, 1, 1, 1, device=real.device, dtype=real.dtype)
        between = (share * real + (1 - share) * generator(noise).view_as(real)).requires_grad_()
        return (slope(critic(between), between).flatten(1).norm(dim=1) - 1).square().mean()

    layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.LeakyReLU(inplace=True), nn.Flatten(), nn.Linear(27, 1)
    modules = [module.to(device, torch.float64) for module in (nn.Sequential(*layers), nn.Linear(2, 25))]
    compare(penalty, *modules, leaf(4, 1, 5, 5, device=device).detach(), leaf(4, 2, device=device).detach())


def test_inner_steps_of_meta_learning():
    def meta_loss(net, x, y):
        def loss_at(weights):
            return F.mse_loss(torch.func.functional_call(net, weights, (x,)), y)

        weights = dict(net.named_parameters())
        for _ in range(2):
            steps = torch.autograd.grad(loss_at(weights), list(weights.values()), create_graph=True)
            weights = {name: w - 0.1 * step for (name, w), step in zip(weights.items(), steps, strict=True)}
        return loss_at(weights)

    compare(meta_loss, mlp(nn.ReLU), leaf(6, 2).detach(), leaf(6, 1).detach())


def test_forces_on_any_number_of_atoms():
    def forces(w, positions, pairs):
        positions = positions.detach().requires_grad_()
        distances = (positions[pairs[0]] - positions[pairs[1]]).norm(dim=-1, keepdim=True)
        energies = positions.new_zeros(positions.shape).index_add(0, pairs[0], (-distances * w).exp())
        return energies.sum(), -slope(F.silu(energies), positions)

    compiled, w = strict(forces), leaf(3)
    for atoms in range(4, 9):
        first = torch.randint(atoms, (atoms * 3,))
        args = w, leaf(atoms, 3).detach(), torch.stack([first, (first + 1) % atoms])
        assert_same(*[(result, gradients(result, w)) for result in (compiled(*args), forces(*args))])
    assert fulmen.cache_misses(compiled) == 2 and segment_count(compiled) == 1


def test_a_whole_step_with_a_leaf_from_a_factory():
    def step(net, optimizer):
        x = torch.rand(8, 2, dtype=torch.float64, requires_grad=True)
        loss = slope(slope(net(x), x)[:, 0], x).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach(), x.is_leaf, x.grad.sum()

    compiled, first, seen = strict(step), mlp(), []
    for function, net in ((compiled, copy.deepcopy(first)), (step, first)):
        torch.manual_seed(0)
        optimizer = torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1)
        seen.append(([function(net, optimizer) for _ in range(3)], [(p, p.grad) for p in net.parameters()]))
    assert_same(*seen)
    assert segment_count(compiled) == 1


def test_results_that_depend_on_a_new_leaf_alone_have_a_history():
    def fn(x):
        x = x.clone().requires_grad_()
        return slope(x.sin(), x), slope(x * 2, x)

    x = torch.randn(3)
    compare(fn, x)(x)[0].sum().backward()


@pytest.mark.parametrize(
    "show", [lambda x: x, lambda x: x[1:], lambda x: x.sum().item() and x], ids=["itself", "view", "cut"]
)
def test_a_leaf_that_leaves_the_trace_is_a_real_one(show):
    def fn(w, x):
        x = (x * 2).requires_grad_()
        return slope((x * w).sin(), x), show(x)

    compiled, w, x, seen = strict(fn), leaf(3), leaf(3).detach(), []
    for function in (compiled, compiled, fn):
        result, shown = function(w, x)
        result.sum().backward()
        made = shown if shown._base is None else shown._base
        seen.append((result, made.is_leaf, made.grad))
    assert_same(seen[:2], [seen[2]] * 2)


def test_writes_to_a_new_leaf():
    def fn(w, x, is_hidden):
        x = x.clone().requires_grad_()
        with torch.set_grad_enabled(not is_hidden):
            x += 1
        return slope((x * w).sin(), x)

    compare(fn, leaf(3), leaf(3).detach(), True, segments=None)
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        strict(fn)(leaf(3), leaf(3).detach(), False)


def test_gradients_pass_through_the_results_that_formulas_read():
    def fn(x):
        hidden = x.tanh()
        first = slope(hidden * x, x)
        return hidden, first, slope(first, hidden)

    x, seen = leaf(4), []
    for function in (compare(fn, x), fn):
        hidden, first, _ = function(x)
        hidden.register_hook(lambda grad: grad * 3)
        seen.append(torch.autograd.grad(first.sum(), [x, hidden]))
    assert_same(*seen)


def test_cotangents_unused_inputs_and_identity():
    def fn(a, b, unused, cotangent):
        same = torch.autograd.grad(a + b, [a, b, unused, a], cotangent, create_graph=True, allow_unused=True)
        scaled = torch.autograd.grad([a * b, a.exp()], a, [cotangent, cotangent], create_graph=True)
        return [each is cotangent for each in same], same[2], scaled, slope(scaled[0], cotangent)

    compare(fn, *(leaf(3) for _ in range(4)))


def test_the_hooks_of_a_leaf_change_its_gradient():
    def fn(x):
        return slope(x.sin(), x)

    x = leaf(3)
    x.register_hook(lambda grad: grad * grad)
    compiled = strict(fn)
    assert_same(*[(result, gradients(result, x)) for result in (compiled(x), fn(x))])
    assert segment_count(compiled) == 1


def test_a_hook_on_an_intermediate_is_left_to_autograd():
    def fn(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad * 2)
        return slope(hidden.exp(), x)

    compare(fn, leaf(3), segments=None)


def test_history_from_outside_is_followed():
    def fn(w, hidden):
        return slope(hidden * w, w)

    w = leaf(3)
    assert_same(strict(fn)(w, w.sin()), fn(w, w.sin()))


def test_autograd_differentiates_the_result_twice_more():
    def fn(w, x):
        x = x.clone().requires_grad_()
        return slope((x * w).tanh(), x)

    w, x = leaf(3), leaf(3).detach()
    assert_same(*[gradients(slope(function(w, x).square(), w), w) for function in (strict(fn), fn)])


def test_a_weight_that_is_overwritten_between_the_passes():
    def fn(x, w):
        y = (x * w.clone()).sin() * (x + w.detach())
        with torch.no_grad():
            w.add_(1)
        return slope(y, x)

    compare(fn, leaf(3), leaf(3))


def frees_the_graph_first(x, w):
    y = (x * w).sum()
    torch.autograd.grad(y, x, create_graph=True, retain_graph=False)
    return slope(y, x)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, w: slope(x.sin(), w), "not have been used"),
        (lambda x, w: slope(slope(x * 2, x), x), "does not require grad"),
        (lambda x, w: torch.autograd.grad(x * w, x, create_graph=True), "scalar outputs"),
        (lambda x, w: x.long().requires_grad_(), "floating point"),
        (frees_the_graph_first, "second time"),
    ],
)
def test_errors_are_eagers(fn, message):
    for function in (fn, strict(fn)):
        with pytest.raises(RuntimeError, match=message):
            function(leaf(3), leaf(3))


def test_pytorch_alone_can_run_it():
    def fn(w, x):
        return slope((x @ w).tanh(), x).square().sum()

    compare(fn, leaf(3, 3), leaf(2, 3), executors=["torch"])
