import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen
from allocations import saved_bytes
from checks import assert_same, check, gradients, library_calls, strict


def test_inside_a_larger_autograd_program(device):
    inner = nn.Sequential(nn.Linear(4, 4), nn.GELU()).to(device)
    x = torch.randn(3, 4, device=device, requires_grad=True)

    def grads(block):
        return gradients(block(block(x.sin()) * x).exp(), [x, *inner.parameters()])

    assert_same(grads(strict(inner)), grads(inner))


def test_opaque_ops_use_pytorchs_formulas(device):
    def fn(x, w):
        return F.max_pool2d(F.conv2d(x, w).relu(), 2).cumprod(-1).sort(1).values

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 8, 8), (4, 3, 3, 3)))
    assert "convolution_backward" in library_calls(fulmen.last_backward_traces(check(fn, x, w))[-1])


def test_custom_op(device):
    @torch.library.custom_op(f"fulmen_tests::cube_{device}", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(torch.empty_like)
    cube.register_autograd(
        lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    compiled = check(lambda x: cube(x + 1) * 2, torch.randn(5, device=device, requires_grad=True), kernels=2)
    assert library_calls(fulmen.last_traces(compiled)[-1]) == [f"cube_{device}"]


def test_a_missing_derivative_raises_only_in_backward():
    out = strict(lambda x: torch.igamma(x, x.detach()) * 2)(torch.ones(2, requires_grad=True))
    with pytest.raises(NotImplementedError):
        out.sum().backward()


def test_frozen_weights_cost_no_backward_work():
    layer = nn.Linear(4, 4).requires_grad_(False)
    compiled = strict(layer)
    compiled(torch.randn(2, 4, requires_grad=True))
    assert library_calls(fulmen.last_backward_traces(compiled)[-1]) == ["mm"]


def test_cheap_values_are_recomputed():
    x = torch.randn(64, 64, requires_grad=True)
    assert saved_bytes(lambda: strict(lambda x: x.sin().cos().tanh().sum())(x)) == x.nbytes


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_keep_only_their_inputs(reentrant):
    blocks = [nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(3)]

    def fn(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    x = torch.randn(128, 16, requires_grad=True)
    assert saved_bytes(lambda: strict(fn)(x)) == 3 * x.nbytes
    want = torch.autograd.grad(nn.Sequential(*blocks)(x).sum(), x)
    assert_same(torch.autograd.grad(strict(fn)(x).sum(), x), want)


def test_a_checkpointed_region_may_overwrite_its_own_values_after_a_value_guard():
    def region(x):
        scores = (x @ x).view(-1)
        scores += x.flatten() * int(x.isfinite().all())
        return scores.sin()

    check(lambda x: checkpoint(region, x, use_reentrant=False), torch.randn(3, 3, requires_grad=True))


def test_saved_tensors_are_freed_by_backward():
    x = torch.randn(8, requires_grad=True)
    hidden = x * 2
    loss, reference = strict(lambda h: h.sin().sum())(hidden), weakref.ref(hidden)
    del hidden
    loss.backward()
    gc.collect()
    assert reference() is None


def test_second_order_with_dropout(device):
    f, x = strict(lambda x: F.dropout(x, 0.5) * x), torch.ones(64, device=device, requires_grad=True)
    out = f(x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    assert_same([slope.detach(), *torch.autograd.grad(slope.sum(), x)], [2 * out.detach()] * 2)


def test_batched_cotangents():
    x = torch.randn(3, requires_grad=True)
    (jacobian,) = torch.autograd.grad(strict(torch.sin)(x), x, torch.eye(3), is_grads_batched=True)
    torch.testing.assert_close(jacobian, x.cos().diag())


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, y, factor=2.0):
        return x * factor + y, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[2]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return -grad * ctx.factor, None, None


def test_custom_function_with_setup_context(device):
    x, y = (torch.randn(4, device=device, requires_grad=True) for _ in range(2))
    check(lambda x, y: Scale.apply(x.sin(), y), x, y)
    check(lambda x, y: Scale.apply(x.sin(), y), x.detach(), y.detach(), kernels=None)


def test_tensor_hooks_and_retained_gradients():
    def fn(x, seen):
        hidden = x * 2
        hidden.register_hook(lambda grad: seen.append(grad.sum().item()) or grad * 10)
        removed = hidden.register_hook(lambda grad: grad * 0)
        removed.remove()
        hidden.retain_grad()
        return hidden, (hidden * 3).sum()

    def run(f):
        x, seen = torch.ones(2, requires_grad=True), []
        hidden, loss = f(x, seen)
        loss.backward()
        return x.grad, hidden.grad, seen

    compiled = strict(fn)
    assert_same([run(compiled), run(compiled)], [run(fn), run(fn)])


def test_a_hook_on_a_tensor_that_was_already_used():
    def fn(x):
        hidden = x * 2
        out = hidden.sum()
        hidden.register_hook(lambda grad: -grad)
        return out

    x = torch.ones(2, requires_grad=True)
    strict(fn)(x).backward()
    assert x.grad.tolist() == [-2, -2]


@pytest.mark.parametrize("backward_inside", [False, True])
def test_a_hook_stays_before_a_later_write(backward_inside):
    def fn(x):
        hidden = x * 2
        hidden.register_hook(lambda grad: grad.clamp(max=2))
        hidden.retain_grad()
        loss = hidden.mul_(3).sum()
        return hidden, loss.backward() if backward_inside else loss

    x = torch.ones(2, requires_grad=True)
    hidden, loss = strict(fn)(x)
    if not backward_inside:
        loss.backward()
    assert (x.grad.tolist(), hidden.grad.tolist()) == ([4, 4], [1, 1])


def test_a_view_that_was_taken_without_gradients():
    def fn(x):
        with torch.no_grad():
            view = x[1:]
        return view * 2, x * view

    check(fn, torch.ones(2, requires_grad=True))


def test_independent_outputs_each_allow_one_backward():
    f = strict(lambda a, b: ((a * 2).sin().sum(), (b * 2).cos().sum()))
    a, b = (torch.randn(3, requires_grad=True) for _ in range(2))
    first, second = f(a, b)
    first.backward()
    with pytest.raises(RuntimeError, match="second time"):
        first.backward()
    second.backward()
    assert_same([a.grad, b.grad], [2 * (a.detach() * 2).cos(), -2 * (b.detach() * 2).sin()])
    with pytest.raises(RuntimeError, match="second time"):
        second.backward()


@pytest.mark.parametrize(
    ("fn", "overwrite", "raises"),
    [
        (lambda w, x: (w * (x + 1)).sum(), "input", False),
        (lambda w, x: (w * x).sum(), "input", True),
        (lambda w, x: (w + x).exp(), "output", True),
        (lambda w, x: (y := w @ x.diag(), (y + 1).sin())[::-1], "last output", False),
    ],
)
def test_overwriting_before_backward_raises_only_as_in_eager(fn, overwrite, raises):
    def run(f):
        w, x = torch.arange(3.0, requires_grad=True), torch.ones(3)
        outputs = f(w, x) if overwrite == "last output" else [f(w, x)]
        (x if overwrite == "input" else outputs[-1].detach()).mul_(5)
        return torch.autograd.grad(outputs[0].sum(), w)

    if not raises:
        return assert_same(run(strict(fn)), run(fn))
    for f in (fn, strict(fn)):
        with pytest.raises(RuntimeError, match="inplace"):
            run(f)


def test_a_local_function_never_reuses_an_earlier_calls_tensors():
    def fn(x, scale):
        class Local(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x + 1

            @staticmethod
            def backward(ctx, grad):
                return grad * scale

        return Local.apply(x)

    f, x = fulmen.jit(fn), torch.ones(1, requires_grad=True)
    with pytest.warns(fulmen.FallbackWarning, match="closure"):
        assert [torch.autograd.grad(f(x, torch.tensor([s])), x)[0].item() for s in (2.0, 3.0)] == [2, 3]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_compiled_code(reentrant):
    def fn(x):
        return Scale.apply((x * 2).sin(), x)[0].cumsum(0).cos()

    def gradient(f):
        x = torch.arange(3.0, requires_grad=True)
        checkpoint(f, x, use_reentrant=reentrant).sum().backward()
        return x.grad

    compiled = strict(fn)
    assert_same([gradient(compiled), gradient(compiled)], [gradient(fn)] * 2)


def test_sparse_gradients_stay_sparse():
    table = nn.Embedding(4, 3, sparse=True)
    strict(lambda ids: table(ids) * 2)(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().sum(1).tolist() == [0, 6, 0, 0]


def test_a_result_that_a_library_made_as_a_view_can_be_written_to(device):
    layer = torch.nn.Linear(4, 4, device=device)
    x = torch.randn(2, 3, 4, device=device, requires_grad=True)
    got, want = (fn(x).mul_(2) for fn in (strict(layer), layer))
    assert_same(gradients(got, x), gradients(want, x))


def test_an_eager_call_of_a_batch_norm_and_then_a_compiled_one(device):
    def run(wrap):
        norm = nn.BatchNorm1d(3, device=device)
        (norm(x).sin().sum() + wrap(norm)(x * 2).cos().sum()).backward()
        return norm.weight.grad, norm.state_dict()

    x = torch.randn(4, 3, device=device)
    assert_same(run(strict), run(lambda norm: norm))
