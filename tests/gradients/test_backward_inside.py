"""`backward()` and `torch.autograd.grad` inside compiled functions."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fulmen
from allocations import peak_bytes
from checks import assert_same, duplicate, library_calls, names, segment_count, strict


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def compare(fn, *args, segments=1, prepare=lambda *args: args, **options):
    """Three calls, so that gradients are made, accumulated, and accumulated on a warm call."""
    compiled = strict(fn, **options)
    mine, theirs = prepare(*duplicate(args)), prepare(*duplicate(args))
    for _ in range(3):
        seen = []
        for function, own in ((compiled, mine), (fn, theirs)):
            torch.manual_seed(1)
            result = function(*own)
            seen.append((result, own, [x.grad for x in own if isinstance(x, torch.Tensor) and x.is_leaf]))
        assert_same(*seen)
    assert fulmen.cache_hits(compiled) >= 1
    assert segment_count(compiled) == segments
    return compiled


def test_gradients_are_laid_out_like_their_tensors_and_accumulated_in_place(device):
    def fn(w, v, unused, x):
        ((x @ w).tanh() + v.T + w.sum()).sum().backward()

    args = leaf(4, 4, device=device).detach().T.requires_grad_(), *(leaf(4, 4, device=device) for _ in range(2))
    x = torch.randn(4, 4, device=device)
    compiled = compare(fn, *args, x)
    compiled(*args, x)
    gradient, address = args[0].grad, args[0].grad.data_ptr()
    compiled(*args, x)
    assert args[0].grad is gradient and gradient.data_ptr() == address and gradient._version > 0


@pytest.mark.parametrize(
    "compute", [lambda x, w: x @ w, lambda x, w: (x * w[0]).mT.reshape(-1)], ids=["matmul", "reshape"]
)
def test_a_step_returns_a_view_of_what_a_composite_computed(compute, device):
    def fn(x, w):
        result = compute(x, w)
        result.sin().sum().backward()
        return result

    compare(fn, torch.randn(2, 3, 4, device=device), leaf(4, 4, device=device))


def test_equal_gradients_do_not_share_memory():
    def fn(a, b, cotangent):
        (a + b).backward(cotangent)

    a, b, cotangent = leaf(3), leaf(3), torch.randn(3)
    compare(fn, a, b, cotangent)(a, b, cotangent)
    assert len({a.grad.data_ptr(), b.grad.data_ptr(), cotangent.data_ptr()}) == 3


def test_several_roots_and_chosen_inputs():
    def fn(a, b):
        hidden = (a * b).sin()
        torch.autograd.backward([hidden.sum(), hidden * a], [None, torch.ones(3)], inputs=[a])
        return a.grad.clone(), b.grad

    compare(fn, leaf(3), leaf(3))


def test_grad_of_leaves_intermediates_views_and_unused_tensors(device):
    def fn(a, b, unused):
        hidden = a.sin()
        view = hidden.view_as(hidden)
        loss = (hidden * b + view.exp() + hidden.cos()).sum()
        return torch.autograd.grad(loss, [a, hidden, view, unused, a], allow_unused=True)

    compare(fn, *(leaf(3, device=device) for _ in range(3)))


def test_a_leaf_made_inside():
    def fn(w, x):
        x = x.detach().requires_grad_()
        (w * x).tanh().sum().backward()
        return x.grad.sign(), x

    compiled = compare(fn, leaf(3), torch.randn(3), segments=2)
    assert compiled(leaf(3), torch.randn(3))[1].grad is not None


def test_writes_before_and_between_passes():
    def fn(w, x):
        for _ in range(2):
            hidden = w * x
            hidden[1:].mul_(2).relu_()
            hidden.square().sum().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad
            w.grad.zero_()

    compare(fn, leaf(3), torch.randn(3))


@pytest.mark.parametrize("is_real", [False, True])
def test_a_second_pass_needs_a_retained_graph(is_real):
    def fn(w, keep, again):
        loss = (w @ w).sin().sum()
        if is_real:
            loss.item()
        loss.backward(retain_graph=keep)
        if again:
            (loss * 2).backward()
        return loss

    compare(fn, leaf(3, 3), True, True, segments=4 if is_real else 1)
    compiled, w = strict(fn), leaf(3, 3)
    for _ in range(2):
        for call in (lambda: compiled(w, False, True), compiled(w, False, False).backward):
            with pytest.raises(RuntimeError, match="second time"):
                call()
        w.grad = None
        compiled(w, True, False).backward()
        assert_same(w.grad, 2 * torch.autograd.grad((w @ w).sin().sum(), w)[0])


def test_a_graph_that_saves_nothing_can_be_run_again():
    def fn(w):
        loss = (w + 1).mean()
        loss.backward()
        loss.backward()

    compare(fn, leaf(3))


def test_a_result_with_history_of_its_own_keeps_it():
    def fn(a, b):
        a.sin().sum().backward()
        return (a * b).cos()

    a, b = leaf(3), leaf(3)
    compare(fn, a, b)(a, b).sum().backward()
    assert_same(b.grad, (-(a * b).sin() * a).detach())


@pytest.mark.parametrize(
    "fn",
    [
        lambda w: (w * 2).backward(),
        lambda w: w.detach().sum().backward(),
        lambda w: (w * 2).backward(torch.ones(4)),
        lambda w: torch.autograd.grad(w.sum(), w * 2),
        lambda w: setattr(w, "grad", torch.ones(4)),
    ],
)
def test_errors_are_eagers(fn):
    with pytest.raises(RuntimeError) as theirs:
        fn(leaf(3))
    with pytest.raises(RuntimeError) as mine:
        strict(fn)(leaf(3))
    assert str(mine.value) == str(theirs.value)


@pytest.mark.parametrize("is_real", [False, True])
def test_hooks_of_leaves_are_compiled_too(is_real):
    def prepare(w, v):
        log = []

        def step(p):
            log.append(p.grad.sum())
            p.data.sub_(p.grad)
            p.grad = None

        w.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        w.register_hook(log.append)
        v.register_post_accumulate_grad_hook(step)
        return w, v, log

    def fn(w, v, log):
        log.append("before")
        loss = (w.sin() @ v).tanh().sum()
        if is_real:
            loss.item()
        loss.backward()
        log.append("after")

    compare(fn, leaf(3, 3), leaf(3, 3), prepare=prepare, segments=3 if is_real else 1)


def test_a_hook_added_later_is_noticed():
    compiled, w, calls = strict(lambda w: torch.autograd.backward(w.sin().sum())), leaf(3), []
    compiled(w)
    compiled(w)
    with w.register_hook(calls.append):
        compiled(w)
    node = torch.autograd.graph.get_gradient_edge(w).node
    with node.register_hook(lambda *grads: calls.append(grads)):
        compiled(w)
    compiled(w)
    assert len(calls) == 2
    assert_same(w.grad, 5 * w.detach().cos())


def test_hooks_and_retained_gradients_of_intermediates():
    def fn(w):
        seen = []
        first = w.sin()
        first.retain_grad()
        first.register_hook(lambda grad: grad + 1)
        second = first * w
        second.register_hook(lambda grad: seen.append(grad) or grad * 3)
        (second.exp() + first).sum().backward()
        return seen, first.grad

    compare(fn, leaf(3), segments=8)


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.exp()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].exp() / 2


def test_a_custom_function_has_its_own_backward_run():
    def fn(w):
        (Halved.apply(w * w) * w).sum().backward()
        return w.grad * 2

    compare(fn, leaf(3), segments=3)


def test_history_from_outside_reaches_tensors_that_the_call_sees_only_later():
    def fn(hidden, v, others):
        (hidden * v).sum().backward()
        return v.grad + others[0].grad

    compiled, w, v = strict(fn), leaf(3), leaf(3)
    for count in range(1, 4):
        assert_same(compiled(w.sin(), v, [w]), count * (w.sin() + v * w.cos()).detach())
    hidden = w.sin()
    compiled(hidden, v, [w])
    with pytest.raises(RuntimeError, match="second time"):
        compiled(hidden, v, [w])


def test_a_little_history_from_an_earlier_segment_joins_the_trace(device):
    def fn(table, ids, mask):
        hidden = torch.nn.functional.embedding(ids, table)
        hidden *= 2
        if not mask.all():
            hidden = hidden * mask
        (hidden @ table.T).logsumexp(-1).sum().backward()

    ids = torch.tensor([0, 3, 3], device=device)
    for cache in ("constant values", "symbolic values"):
        compare(fn, leaf(5, 4, device=device), ids, ids[:, None] > 0, segments=2, cache=cache)


def test_an_update_through_data_cuts_nothing_and_is_hidden_from_autograd():
    def fn(a, b):
        (a * b).sin().sum().backward()
        for p in (a, b):
            p.data.add_(p.grad, alpha=-0.1)

    a, b = leaf(3), leaf(3)
    pending = (a * b).sum()
    compare(fn, a, b)(a, b)
    assert_same(torch.autograd.grad(pending, a)[0], b.detach())


def test_a_gradient_penalty():
    def fn(w, x):
        (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
        slope.square().sum().backward()

    compare(fn, leaf(3, 3), leaf(2, 3))


def test_the_gradient_of_a_tensor_that_an_earlier_segment_used():
    def fn(w):
        hidden = w @ w
        loss = hidden.sin().sum()
        loss.item()
        return torch.autograd.grad(loss, hidden, allow_unused=True)

    w = leaf(3, 3)
    assert_same(strict(fn)(w), fn(w))


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_a_real_pass_that_gives_a_sparse_gradient():
    def fn(w, table):
        (torch.nn.functional.embedding(torch.tensor([1]), table, sparse=True) * w).sum().backward()

    mine, theirs = duplicate(args := (leaf(3), leaf(4, 3))), duplicate(args)
    for function, (w, table) in ((fulmen.jit(fn), mine), (fn, theirs)):
        w.grad = torch.ones(3)
        for _ in range(3):
            function(w, table)
    assert_same([x.grad.to_dense() for x in mine], [x.grad.to_dense() for x in theirs])


@pytest.mark.usefixtures("library_products")
def test_checkpointed_regions_are_recomputed(device):
    def fn(w, x, saves):
        def block(h):
            return ((h @ w).tanh() @ w).tanh() @ w

        for _ in range(4):
            x = block(x) if saves else checkpoint(block, x, use_reentrant=False)
        x.square().mean().backward()

    args = (leaf(32, 32, device=device).detach() / 6).requires_grad_(), torch.randn(1024, 32, device=device)
    products, peaks = [], []
    for saves in (True, False):
        compiled = compare(fn, *args, saves)
        products.append(len(library_calls(fulmen.last_traces(compiled)[-1])))
        compiled(*args, saves)
        peaks.append(peak_bytes(lambda: compiled(*args, saves), device))  # noqa: B023
    assert products[1] > products[0] and peaks[1] < 0.7 * peaks[0]


def test_accumulating_holds_one_new_gradient_at_a_time(device):
    def fn(weights, x):
        for w in weights:
            x = (x @ w).tanh()
        x.sum().backward()

    weights, x = [leaf(128, 128, device=device) for _ in range(8)], torch.randn(2, 128, device=device)
    compiled = strict(fn, cuda_graphs=False)
    for _ in range(2):
        compiled(weights, x)
    assert "write" not in names(fulmen.last_traces(compiled)[-1])
    weights += [leaf(128, 128, device=device) for _ in range(12)]  # Too much for a call to copy as a precaution.
    for _ in range(3):
        compiled(weights, x)
    assert peak_bytes(lambda: compiled(weights, x), device) < 3 * weights[0].nbytes


def test_pytorch_alone_can_run_it():
    compare(lambda w, x: (x @ w).softmax(-1).square().sum().backward(), leaf(3, 3), leaf(2, 3), executors=["torch"])


def test_every_printed_trace_can_be_executed():
    def fn(w):
        return torch.autograd.grad(w.sin().square().sum(), w)

    w = leaf(3)
    for trace in fulmen.last_traces(compare(fn, w)):
        torch.testing.assert_close(trace.python_callable()(w), fn(w))
