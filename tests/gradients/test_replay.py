"""Backward under `create_graph=True`, which runs the trace again for PyTorch to differentiate."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from checks import assert_same, strict


def compare(program, fn, device="cpu", dtype=torch.float32, **options):
    """Runs `program(callable, x, w)` twice eagerly and twice compiled."""

    def run(f):
        seen = []
        for _ in range(2):
            torch.manual_seed(1)
            x, w = (torch.randn(size, 4, device=device, dtype=dtype, requires_grad=True) for size in (3, 4))
            seen.append((program(f, x, w), x.grad, w.grad, torch.rand(2, device=device)))
        return seen

    assert_same(run(strict(fn, **options)), run(fn), strides=False)


def penalty_of(loss, *leaves):
    return sum(slope.square().sum() for slope in torch.autograd.grad(loss, leaves, create_graph=True))


READ_THEIR_RESULTS = {
    "tanh": torch.tanh,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(0),
    "norm": lambda x: x.norm(dim=1),
    "logsumexp": lambda x: x.logsumexp(1),
    "rsqrt": lambda x: (x.square() + 1).rsqrt(),
    "reciprocal": lambda x: (x.square() + 1).reciprocal(),
    "std_mean": lambda x: torch.std_mean(x, 1)[0],
    "in place": lambda x: x.tanh_(),
    "singular values": lambda x: torch.linalg.svd(x)[1],
    "inverse": lambda x: torch.linalg.inv(x[:, :3] + 9 * torch.eye(3, device=x.device)),
}


@pytest.mark.parametrize("name", READ_THEIR_RESULTS)
def test_a_second_derivative_by_a_hidden_state(name, device):
    def program(f, x, w):
        hidden, loss = f(x, w)
        penalty = penalty_of(loss, x)
        found = torch.autograd.grad(penalty, hidden, retain_graph=True)
        hidden.register_hook(lambda grad: grad * 2)
        penalty.backward()
        return found

    activation = READ_THEIR_RESULTS[name]
    compare(program, lambda x, w: (hidden := activation(x @ w / 4), hidden.sin().sum()), device, torch.float64)


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("name", ["tanh", "softmax", "inverse"])
def test_a_hook_on_the_only_result_outlives_it(name, offloads, device):
    def program(f, x, w):
        with torch.autograd.graph.save_on_cpu() if offloads else torch.enable_grad():
            out = f(x, w)
        seen = []
        out.register_hook(lambda grad: seen.append(grad.detach()) or grad * 3)
        loss = out[0, 1] * 2
        del out
        penalty_of(loss, x).backward()
        return seen

    activation = READ_THEIR_RESULTS[name]
    compare(program, lambda x, w: activation(x @ w), device, torch.float64)


def test_a_third_derivative_by_a_result():
    def program(f, x, w):
        out = f(x, w)
        return torch.autograd.grad(penalty_of(penalty_of(out.sum(), x), x), [out, w])

    compare(program, lambda x, w: (x @ w).sigmoid(), dtype=torch.float64)


@pytest.mark.parametrize("last", [torch.sin, lambda x: x.abs() ** x.new_full((), 3)], ids=["sin", "pow"])
def test_a_formula_that_reads_only_operands_does_not_reach_the_result(last):
    def program(f, x, w):
        out, calls = f(x, w), []
        penalty = penalty_of(out.sum(), x)
        out.register_hook(calls.append)
        penalty.backward()
        return calls

    compare(program, lambda x, w: last(x @ w), dtype=torch.float64)


SAVE_NO_ARGUMENT = {
    "difference": lambda x, w: (3 - x) * 2 + w.sin().sum(),
    "exp": lambda x, w: x.exp() @ w,
    "mean": lambda x, w: (x.mean(0) @ w).tanh(),
    "maximum": lambda x, w: x.max(0).values.sin() * w,
    "relu": lambda x, w: x.relu() @ w,
    "softmax": lambda x, w: x.softmax(-1) @ w,
    "cat": lambda x, w: F.gelu(torch.cat([x, w]).sum(1)),
    "twice": lambda x, w: (x.sum(0) + w).sin() * (x.sum(0) + w).cos(),
    "detached": lambda x, w: (x.detach().cumsum(0) @ w).sigmoid() + x,
    "layer norm": lambda x, w: F.layer_norm(x + w[0], [4]) @ w,
    "batch norm": lambda x, w: F.batch_norm(w @ w, None, None, w[0], x[0], training=True).sin(),
    "group norm": lambda x, w: F.group_norm((w @ w)[None], 2, w[0], x[0]).sin(),
    "convolution": lambda x, w: F.conv1d(w[None], w.view(2, 4, 2), x[0, :2]).sin(),
    "dropout": lambda x, w: F.dropout(x) @ w,
}


@pytest.mark.parametrize("cache", [None, "symbolic values"])
@pytest.mark.parametrize("name", SAVE_NO_ARGUMENT)
def test_an_argument_that_eager_does_not_save_may_be_overwritten(name, cache, device):
    def program(f, x, w):
        argument = x * 2
        out = f(argument, w)
        argument.fill_(7)
        penalty = penalty_of(out.square().sum(), x, w)
        penalty.backward()
        return penalty

    compare(program, SAVE_NO_ARGUMENT[name], device, torch.float64, cache=cache)


def test_an_image_may_be_overwritten_after_convolutions_in_another_layout():
    def program(f, x, w):
        image = x.repeat(2, 4, 2, 1)
        out = f(image, w)
        image.zero_()
        penalty_of(out.mean(), x).backward()

    def convolve(image, w):
        return F.conv2d(image, w.view(4, 1, 2, 2), groups=4)

    compare(program, lambda image, w: convolve(F.dropout(convolve(image - 1, w).sin()), w).tanh())


def test_a_bias_may_be_stepped_before_a_second_derivative():
    def program(f, x, w):
        out = f(x, w)
        with torch.no_grad():
            w.sub_(1)
        penalty_of(out.sum(), x, w).backward()

    compare(program, lambda x, w: (x + w[0]).tanh().cumsum(1).exp())


def test_an_argument_may_be_overwritten_under_saved_tensor_hooks():
    def program(f, x, w):
        offsets = w.detach() * 2
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor):
            out = f(x, offsets)
        offsets.zero_()
        penalty_of(out.sum(), x).backward()

    compare(program, lambda x, offsets: (x + offsets.sum(0)).tanh())


def test_an_argument_may_be_overwritten_where_autograd_does_not_notice():
    def program(f, x, w):
        offsets = w.detach() * 2
        out = f(x, offsets)
        offsets.data.zero_()
        x.data.add_(1)
        penalty_of(out.sum(), x).backward()

    compare(program, lambda x, offsets: (x.cumsum(0) + offsets.sum(0)).tanh())


@pytest.mark.parametrize("rows", [4, 5000])
@pytest.mark.parametrize(
    "between", [nn.Tanh(), nn.GELU(), nn.LayerNorm(16), nn.RMSNorm(16), nn.GroupNorm(1, 16)], ids=repr
)
def test_a_bias_may_be_overwritten_where_autograd_does_not_notice(between, rows):
    first, second, x = nn.Linear(16, 16), nn.Linear(16, 16), torch.randn(rows, 16, requires_grad=True)

    def model(x):
        return between(first(x) + second(x) + x).sin()

    def slopes(f):
        out, bias = f(x), first.bias.data.clone()
        first.bias.data.add_(torch.arange(16))
        (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.square().sum(), x)
        first.bias.data.copy_(bias)
        return slope, curvature

    compiled = strict(model)
    for _ in range(2):
        torch.testing.assert_close(slopes(compiled), slopes(model), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("norm", [nn.LayerNorm(256), nn.BatchNorm1d(256), nn.GroupNorm(4, 256)], ids=repr)
def test_an_input_that_is_smaller_than_its_norm_may_be_overwritten_where_autograd_does_not_notice(norm):
    frozen, weight = torch.randn(8, 256), (torch.randn(256, 3) / 16).requires_grad_()

    def model(x):
        return (norm(x @ frozen) @ weight).sin().sum()

    def slopes(f):
        x = torch.linspace(0, 900, 4096).sin().view(512, 8).requires_grad_()
        out = f(x)
        x.data.mul_(-2).add_(1)
        return torch.autograd.grad(out, (x, weight), create_graph=True)

    norm.requires_grad_(False)
    torch.testing.assert_close(slopes(strict(model)), slopes(model), rtol=1e-3, atol=1e-3)


def test_an_argument_that_eager_saves_may_not():
    x = torch.ones(3, requires_grad=True)
    out = strict(torch.sin)(argument := x * 2)
    argument.zero_()
    with pytest.raises(RuntimeError, match="inplace operation"):
        torch.autograd.grad(out.sum(), x, create_graph=True)


class NoDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert torch.Tag.nondeterministic_seeded not in func.tags, func
        return func(*args, **kwargs or {})


DRAW = {
    "dropout": lambda x, w: F.dropout(x @ w).tanh(),
    "native dropout": lambda x, w: torch.native_dropout(x @ w, 0.5, True)[0].tanh().sum(0),
    "added noise": lambda x, w: F.layer_norm(x + torch.randn_like(x), [4]) @ w,
    "gumbel": lambda x, w: F.gumbel_softmax(x @ w),
    "rrelu": lambda x, w: F.rrelu(x @ w, training=True).sum(0).sin(),
    "vmap": lambda x, w: torch.func.vmap(lambda row: F.dropout(row @ w).sin(), randomness="different")(x),
    "normal": lambda x, w: torch.normal(x @ w, x.exp()).sin() * x,
    "indices": lambda x, w: (x @ w)[torch.randperm(3, device=x.device)].exp(),
    "attention": lambda x, w: F.scaled_dot_product_attention(x @ w, w, w, dropout_p=0.5),
    "checkpoint": lambda x, w: checkpoint(lambda x: F.dropout(x @ w).sin() @ w, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", DRAW)
def test_the_generators_are_left_alone(name, device):
    """A thread that samples meanwhile would repeat numbers, or change the ones that backward gets."""

    def program(f, x, w):
        out = f(x, w)
        with NoDraws() if f is not DRAW[name] else torch.enable_grad():
            penalty = penalty_of(out.square().sum(), x, w)
        penalty.backward()

    compare(program, DRAW[name], device, torch.float64)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_noise_that_fused_kernels_drew():
    def fn(x):
        dropped = F.dropout(x.sin(), 0.25)
        heads = dropped.view(-1, 4, 64, 64).bfloat16()
        return dropped.square().sum() + F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5).float().sum()

    compiled, x = strict(fn), torch.randn(2**22, device="cuda", requires_grad=True)
    loss, state = compiled(x), torch.cuda.get_rng_state()
    (replayed,) = torch.autograd.grad(loss, x, create_graph=True)
    assert_same(replayed.detach(), torch.autograd.grad(loss, x)[0], dtype=torch.bfloat16)
    assert torch.equal(state, torch.cuda.get_rng_state())


def test_an_input_may_be_overwritten_behind_a_gradient_that_is_dropped():
    def slopes(f):
        x = torch.linspace(-2, 3, 17, dtype=torch.float64).requires_grad_()
        signs, mean = f(x)
        x.detach().zero_()
        return [torch.autograd.grad(y.sum(), x, create_graph=True) for y in (signs, mean)]

    def model(x):
        return x.sign().cumprod(0), x.mean()

    assert_same(slopes(strict(model)), slopes(model), strides=False)


@pytest.mark.parametrize("op", [lambda x: x % 3, lambda x: x.fmod(3), torch.deg2rad, torch.diff, torch.rot90])
def test_a_node_that_saves_nothing_outlives_a_pass(op):
    def slopes(f):
        x = torch.linspace(-4, 4, 9, dtype=torch.float64).view(3, 3).requires_grad_()
        shared, squares = f(x)
        return torch.autograd.grad(shared.sum(), x), torch.autograd.grad(squares, x)

    def model(x):
        shared = op(x)
        return shared, shared.square().sum()

    assert_same(slopes(strict(model)), slopes(model), strides=False)
