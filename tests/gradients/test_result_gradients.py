"""Autograd sees every result of compiled code, and connects results and inputs as it would in eager."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen
from checks import assert_same, names, strict


class Network(nn.Module):
    """A trunk with two heads. It returns a value of the trunk, a view that a head reads, and both heads."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 6)
        self.left, self.right = nn.Linear(3, 2), nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.first(x).tanh()
        trunk = self.second(hidden).sin() + hidden
        folded = (trunk * 2).view(-1, 3)
        return hidden, folded, self.left(folded).square().sum(), self.right(trunk).exp().sum()


def outcome(call):
    try:
        return call()
    except RuntimeError as error:
        return next(words for words in ("second time", "inplace", "not have been used") if words in str(error))


def compare(program, model, *shape, device="cpu", **options):
    """Runs `program(callable, model, x)` twice eagerly and twice compiled, and compares all that it leaves."""
    model, x = model.to(device), torch.randn(shape, device=device)

    def run(wrap):
        own, seen = copy.deepcopy(model), []
        f = wrap(own)
        for _ in range(2):
            torch.manual_seed(1)
            leaf = x.clone().requires_grad_()
            seen.append((program(f, own, leaf), leaf.grad))
        return seen, [p.grad for p in own.parameters()], own.state_dict()

    assert_same(run(lambda m: strict(m, **options)), run(lambda m: m), strides=False)


def retains_gradients(f, model, x):
    hidden, folded, left, right = f(x)
    hidden.retain_grad(), folded.retain_grad()
    (left + right + hidden.sum()).backward()
    return hidden.grad, folded.grad


def hooks_outlive_their_tensors(f, model, x):
    hidden, folded, left, right = f(x)
    hidden.register_hook(lambda grad: grad * 3)
    folded.register_hook(lambda grad: -grad)
    del hidden, folded
    (left + right).backward()


def hooks_a_node(f, model, x):
    hidden, folded, left, _ = f(x)
    seen = []
    hidden.grad_fn.register_prehook(lambda grads: seen.append(grads[0].clone()))
    folded.grad_fn.register_hook(lambda _, grads: seen.append(grads[0].clone()))
    left.backward()
    return seen


def hooks_a_view_after_a_write(f, model, x):
    _, folded, _, _ = f(x)
    folded.mul_(2)
    seen = []
    folded.register_hook(lambda grad: seen.append(grad.clone()))
    folded.register_hook(lambda grad: grad * 0).remove()
    folded.square().sum().backward()
    return seen


def asks_for_gradients_of_results(f, model, x):
    hidden, folded, left, right = f(x)
    found = torch.autograd.grad(right, [hidden, folded], retain_graph=True, allow_unused=True)
    return found, torch.autograd.grad(left, [hidden, folded, x])


def asks_through_an_edge(f, model, x):
    hidden, _, left, _ = f(x)
    edge = torch.autograd.graph.get_gradient_edge(hidden)
    del hidden
    return torch.autograd.grad(left, [edge])


def asks_from_a_hook_of_another_pass(f, model, x):
    (hidden, _, left, _), found = f(x), []
    x.register_hook(lambda _: found.append(torch.autograd.grad(left, hidden)))
    return torch.autograd.grad(f(x)[3], x), found


def accumulates_into_a_result(f, model, x):
    hidden, _, left, _ = f(x)
    left.backward(inputs=[hidden, model.left.bias])
    return hidden.grad


def leaves_a_head_unused(f, model, x):
    calls = []
    for name, weight in model.named_parameters():
        weight.register_hook(lambda grad, name=name: calls.append((name, grad is None)))
    f(x)[2].backward()
    return sorted(calls), outcome(lambda: torch.autograd.grad(f(x)[2], model.right.weight))


def steps_between_two_losses(f, model, x):
    _, _, left, right = f(x)
    left.backward(retain_graph=True)
    with torch.no_grad():
        model.left.weight.sub_(1)
    right.backward(retain_graph=True)
    return outcome(left.backward)


def runs_the_trunk_twice(f, model, x):
    _, _, left, right = f(x)
    left.backward()
    found = torch.autograd.grad(right, model.right.weight, retain_graph=True)
    return found, outcome(lambda: right.backward(inputs=[x]))


def steps_what_is_not_asked_for(f, model, x):
    loss = f(x)[3]
    with torch.no_grad():
        model.second.weight.sub_(1)
    return torch.autograd.grad(loss, model.right.weight, retain_graph=True), outcome(lambda: loss.backward(inputs=[x]))


def differentiates_twice_by_a_result(f, model, x):
    hidden, folded, left, right = f(x)
    slopes = torch.autograd.grad(left + right, [hidden, folded, x], create_graph=True)
    penalty = sum(slope.square().sum() for slope in slopes)
    found = torch.autograd.grad(penalty, folded, retain_graph=True)
    penalty.backward()
    return found


def batches_cotangents(f, model, x):
    hidden, _, left, _ = f(x)
    return torch.autograd.grad(left, [hidden, x], torch.arange(3.0).to(x), is_grads_batched=True)


def offloads(f, model, x):
    with torch.autograd.graph.save_on_cpu():
        _, folded, left, right = f(x * 2)
    folded.retain_grad()
    (slope,) = torch.autograd.grad(left, x, create_graph=True)
    (slope.square().sum() + right).backward()
    return folded.grad


def differentiates_a_checkpoint_twice(f, model, x):
    right = checkpoint(f, x * 2, use_reentrant=False)[3]
    torch.autograd.grad(right, x, create_graph=True)[0].square().sum().backward()


@pytest.mark.parametrize("cache", [None, "symbolic values"])
@pytest.mark.parametrize(
    "program",
    [
        retains_gradients,
        hooks_outlive_their_tensors,
        hooks_a_node,
        hooks_a_view_after_a_write,
        asks_for_gradients_of_results,
        asks_through_an_edge,
        asks_from_a_hook_of_another_pass,
        accumulates_into_a_result,
        leaves_a_head_unused,
        steps_between_two_losses,
        runs_the_trunk_twice,
        steps_what_is_not_asked_for,
        differentiates_twice_by_a_result,
        batches_cotangents,
        offloads,
        differentiates_a_checkpoint_twice,
    ],
)
def test_agrees_with_eager(program, cache, device):
    compare(program, Network(), 5, 4, device=device, cache=cache)


def test_one_fused_pass_runs_when_nobody_looks(device):
    model = Network().to(device)
    compiled = strict(model)
    hidden, folded, left, right = compiled(torch.randn(5, 4, device=device))
    (left + right + hidden.sum() + folded.sum()).backward()
    assert len(fulmen.last_backward_traces(compiled)[-1].output) == len(list(model.parameters()))


def test_one_fused_pass_runs_when_only_weights_are_asked_for(device):
    model = Network().to(device)
    compiled, weights = strict(model), list(model.parameters())
    _, _, left, right = compiled(torch.randn(5, 4, device=device))
    torch.autograd.grad(left + right, weights)
    assert len(fulmen.last_backward_traces(compiled)[-1].output) == len(weights)


def test_a_gradient_that_nobody_asked_for_is_not_computed():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    compiled = strict(layer)
    torch.autograd.grad(compiled(x).sum(), x)
    assert names(fulmen.last_backward_traces(compiled)[-1]).count("mm") == 1


def test_an_activation_that_a_forward_hook_kept(device):
    def explain(f, model, x):
        kept = []
        with model[1].register_forward_hook(lambda module, args, out: kept.append(out)):
            scores = f(x)
        kept[0].retain_grad()
        scores[0, 1].backward()
        return kept[0].grad

    layers = nn.Conv2d(3, 4, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        compare(explain, nn.Sequential(*layers), 1, 3, 8, 8, device=device)


@pytest.mark.parametrize("looks", [False, True])
def test_hidden_states_keys_and_logits_of_a_language_model(looks, device):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=31, num_hidden_layers=2, **sizes))
    tokens = torch.randint(31, (2, 7), device=device)
    model(tokens.cpu(), output_hidden_states=True)  # Installs transformers' hooks, under a lock.

    def program(f, model, x):
        out = f(tokens, labels=tokens, output_hidden_states=True)
        layer = out.past_key_values.layers[0]
        seen = [*out.hidden_states, layer.keys, layer.values, out.logits] if looks else []
        for tensor in seen:
            tensor.retain_grad()
        (out.loss + out.hidden_states[1].square().mean()).backward()
        return [tensor.grad for tensor in seen]

    compare(program, model, 1, device=device)


def test_the_states_of_an_unrolled_recurrence():
    class Unrolled(nn.LSTMCell):
        def forward(self, x):
            states = [None]
            for step in x:
                states.append(super().forward(step, states[-1]))
            return [hidden for hidden, _ in states[1:]]

    def program(f, model, x):
        states = f(x)
        for state in states:
            state.retain_grad()
        states[2].sum().backward()
        return [state.grad for state in states]

    compare(program, Unrolled(2, 3), 4, 1, 2)


def test_pytorchs_checks_of_first_and_second_derivatives():
    compiled = strict(lambda x, y: (hidden := x * y, hidden.tanh().sum(), y.exp()))
    leaves = [torch.randn(2, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    assert torch.autograd.gradcheck(compiled, leaves) and torch.autograd.gradgradcheck(compiled, leaves)


def test_a_view_of_an_input_that_is_returned_and_used():
    def run(f):
        x = torch.arange(6.0, requires_grad=True)
        view, loss = f(x)
        view.register_hook(lambda grad: grad * 2)
        loss.backward()
        return x.grad

    def fn(x):
        view = x.view(2, 3).t()
        return view, view.sin().sum() + x.cos().sum()

    assert_same(run(strict(fn)), run(fn))


def test_a_view_that_is_older_than_a_write_leads_straight_to_its_base():
    def fn(x):
        rows = (x * 2).view(2, 2)
        first = rows[0]
        rows.mul_(3)
        return rows, first, rows[1]

    for f in (fn, strict(fn)):
        rows, older, newer = f(torch.ones(4, requires_grad=True))
        assert torch.autograd.grad(older.sum(), rows, allow_unused=True) == (None,)
        assert torch.autograd.grad(newer.sum(), rows)[0].tolist() == [[0, 0], [1, 1]]


def test_a_result_that_was_clamped_without_a_gradient_after_its_use():
    def fn(x):
        hidden = x * 2
        out = (hidden + 1).sum()
        with torch.no_grad():
            hidden.clamp_(max=1)
        return hidden, out

    hidden, out = strict(fn)(torch.ones(2, requires_grad=True))
    assert torch.autograd.grad(out, hidden)[0].tolist() == [1, 1]


class Sqrt(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])


def test_the_history_of_an_unused_result_does_not_run():
    def fn(w):
        metric = Sqrt.apply(w).sum() * 2
        return (w * 3).sum(), metric

    w = torch.tensor([0.0, 1.0], requires_grad=True)
    strict(fn)(w)[0].backward()
    assert w.grad.tolist() == [3, 3]


def test_a_running_total_keeps_earlier_steps_out_of_backward():
    def step(w, x, total):
        loss = (w * x).sin().sum()
        return loss, total + loss

    compiled, w, total = strict(step), torch.zeros(2, requires_grad=True), torch.zeros(())
    for _ in range(3):
        loss, total = compiled(w, torch.ones(2), total)
        loss.backward()
    assert w.grad.tolist() == [3, 3]


def test_independent_terms_of_one_result_each_allow_one_pass():
    u, v = (torch.zeros(2, requires_grad=True) for _ in range(2))
    out = strict(lambda u, v: u.sin().sum() + v.exp().sum())(u, v)
    assert [torch.autograd.grad(out, x)[0].tolist() for x in (u, v)] == [[1, 1]] * 2
    assert outcome(lambda: torch.autograd.grad(out, u)) == "second time"


def test_ops_that_save_nothing_allow_any_number_of_passes():
    def fn(x):
        cleared = x.roll(1).zero_()
        return cleared, (cleared + x.flip(0)).sin().sum() + cleared.abs().sum()

    x = torch.zeros(2, requires_grad=True)
    cleared, loss = strict(fn)(x)
    assert [torch.autograd.grad(out.sum(), x)[0].tolist() for out in (loss, cleared, cleared)] == [
        [1, 1],
        [0, 0],
        [0, 0],
    ]


def test_overwriting_what_only_an_unused_result_saved():
    def across_a_read(x):
        hidden = x * 2
        unused = hidden.sin()  # noqa: F841
        hidden += x.sum().item()
        return hidden

    x = torch.ones(3, requires_grad=True)
    strict(across_a_read)(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]

    hidden = x * 2
    first, _ = strict(lambda h: ((h + 1).cos().sum(), h.sin().sum()))(hidden)
    hidden.detach().zero_()
    assert_same(torch.autograd.grad(first, hidden)[0], -torch.full((3,), 3.0).sin())


def test_overwriting_one_of_two_equal_results():
    x = torch.zeros(2, requires_grad=True)
    first, second = strict(lambda x: (x.exp(), x.exp()))(x)
    first.detach().zero_()
    assert torch.autograd.grad(second.sum(), x)[0].tolist() == [1, 1]


def test_overwriting_a_large_result_before_backward():
    def fn(x):
        logits = x.expand(2**12 + 1, -1) * 2
        return logits, F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))

    x = torch.zeros(2**12, requires_grad=True)
    logits, loss = strict(fn)(x)
    logits.detach()[:, 0] = 50
    loss.backward()
    assert_same(x.grad, 2 * (2.0**-12 - torch.eye(1, 2**12)[0]))


def test_overwriting_large_logits_that_were_an_argument():
    x = torch.zeros(2**12, requires_grad=True)
    logits = x.expand(2**12 + 1, -1) * 2
    loss = strict(F.cross_entropy)(logits, torch.zeros(len(logits), dtype=torch.long))
    logits[:, 0] = 50
    loss.backward()
    assert_same(x.grad, 2 * (2.0**-12 - torch.eye(1, 2**12)[0]))


def test_the_gradient_of_a_mean_can_be_written_to(device):
    x = torch.ones(2, 4, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(strict(lambda x: x.mean(1))(x).sum(), x)
    assert slope.mul_(4).view(-1).tolist() == [1] * 8


@pytest.mark.parametrize("fn", [torch.atan2, torch.div, lambda x, y: x.std(1), lambda x, y: x.abs().rsqrt()])
def test_a_scaled_float16_gradient_is_right_or_not_finite(fn, device):
    def slope(f, dtype):
        leaf = x.to(dtype).requires_grad_()
        out = f(leaf, y.to(dtype))
        return torch.autograd.grad(out, leaf, torch.full_like(out, 2**14))[0].double()

    x, y = (torch.randn(2, 64, 8) * torch.logspace(-3, 3, 64)[:, None]).to(device, torch.float16)
    got, exact = slope(strict(fn), torch.float16), slope(fn, torch.float64)
    assert (got.isclose(exact, rtol=0.02, atol=32) | (got.isinf() & (exact.abs() > 64000))).all()


def test_a_dropped_result_frees_what_only_it_saved():
    model, saved = Network(), []

    def note(tensor):
        saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    compiled, x = strict(lambda x: model(x)[2:]), torch.randn(5, 4)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        left, right = compiled(x)
    owned = {tensor.untyped_storage().data_ptr() for tensor in (x, *model.parameters())}
    gc.disable()
    try:
        left.backward()
        assert any(storage() is not None and storage().data_ptr() not in owned for storage in saved)
        del right
        assert all(storage() is None or storage().data_ptr() in owned for storage in saved)
    finally:
        gc.enable()


def test_adding_a_result_to_its_input_leaks_nothing():
    hidden = torch.ones(4, requires_grad=True) * 2
    hidden += strict(lambda h: (h * 3).sin())(hidden)
    memory = weakref.ref(hidden.untyped_storage())
    del hidden
    assert memory() is None


def test_replacing_the_data_of_a_saved_weight_names_the_cause():
    w, x = nn.Parameter(torch.ones(4)), torch.ones(4, requires_grad=True)
    out = strict(lambda x: (x * w).sum())(x)
    w.data = torch.zeros(1)
    with pytest.raises(RuntimeError, match="`data` has been replaced") as raised:
        out.backward()
    assert raised.type is RuntimeError


class Centered(nn.Module):
    """Reads a buffer that no derivative needs, and then updates it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.ones(8))

    def forward(self, x):
        out = x - self.center
        self.center.lerp_(x.detach().mean(0), 0.5)
        return out


@pytest.mark.parametrize(
    "middle",
    [
        lambda: nn.BatchNorm1d(8),
        lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda: nn.Dropout(),
        Centered,
    ],
    ids=["batch norm", "spectral norm", "parametrized spectral norm", "dropout", "own buffer"],
)
def test_gradient_penalty_of_a_critic_with_state(middle, device):
    def penalise(f, model, real):
        on_real, on_fake = f(real), f(real.detach().flip(0) * 2)
        (slope,) = torch.autograd.grad(on_real.square().sum(), real, create_graph=True)
        (slope.square().sum() + on_fake.sum()).backward()

    critic = nn.Sequential(nn.Linear(4, 8), middle(), nn.Tanh(), nn.Linear(8, 1))
    for module in critic:
        if hasattr(module, "weight_orig"):
            module.weight = module.weight.detach()  # Or it could not be copied.
    compare(penalise, critic, 6, 4, device=device)


def test_second_derivatives_through_copies_and_a_weight_that_is_clamped_afterwards():
    def fn(x):
        out = torch.zeros(2, 3).copy_(3 - x).sin().sum()
        x.detach().clamp_(max=1)
        return out

    def run(f):
        x = torch.arange(3.0, requires_grad=True)
        (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
        return slope, torch.autograd.grad(slope.square().sum(), x)

    assert_same(run(strict(fn)), run(fn))


def test_noise_from_a_generator_is_drawn_once(device):
    def run(wrap):
        generator, x = torch.Generator(device).manual_seed(1), torch.ones(3, device=device, requires_grad=True)
        out = wrap(lambda x: (x + torch.rand(3, generator=generator, device=device)).square().sum())(x)
        between = torch.rand(2, generator=generator, device=device)
        return torch.autograd.grad(out, x, create_graph=True), between, generator.get_state()

    assert_same(run(strict), run(lambda f: f))
