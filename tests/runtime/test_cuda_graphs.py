import copy
import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from checks import NO_GPU, assert_same, gradients, strict


def graphed(fn):
    return fulmen.compile(fn, plugins="reduce-overhead", fullgraph=True)


def counts(compiled):
    explanation = fulmen.explain(compiled)
    return explanation.cuda_graph_captures, explanation.cuda_graph_replays


def randn(*sizes, **options):
    return torch.randn(*sizes, device="cuda", **options)


class Block(nn.Module):
    def __init__(self, width=64, dropout=0.0):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.norm, self.dropout = nn.LayerNorm(width), dropout

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (4, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout).transpose(1, 2).flatten(2)
        return self.norm(x + F.dropout(self.out(mixed), self.dropout))


def blocks(count=2, **options):
    return nn.Sequential(*(Block(**options) for _ in range(count))).cuda()


def test_the_plugin_does_no_harm_on_the_cpu():
    model = Block()
    compiled = graphed(model)
    for _ in range(4):
        x = torch.randn(2, 20, 64)
        assert_same(compiled(x), model(x))
    assert counts(compiled) == (0, 0)


def test_a_bad_choice_is_refused():
    with pytest.raises(TypeError, match="cuda_graphs must be"):
        fulmen.jit(torch.sin, cuda_graphs="yes")


@NO_GPU
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_results_outlast_later_calls(mode):
    model = blocks()
    compiled = graphed(model)
    inputs = [randn(2, 20, 64) for _ in range(7)]
    with mode():
        assert_same([compiled(x) for x in inputs], [model(x) for x in inputs])
    assert counts(compiled) == (1, 5)


@NO_GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_forward_passes_before_their_backward_passes(dtype):
    model = blocks().to(dtype)
    compiled, plain = graphed(model), strict(model, cuda_graphs=False)
    inputs = [randn(2, 20, 64, dtype=dtype, requires_grad=True) for _ in range(6)]
    outputs = [compiled(x) for x in inputs]
    for x, out in zip(inputs, outputs, strict=True):
        leaves = [x, *model.parameters()]
        assert_same(gradients(out, leaves), gradients(plain(x), leaves))
    assert counts(compiled) == (2, 8)
    assert counts(plain) == (0, 0)


def train_twice(program):
    """Runs `program(forward, model, x)` with graphs and without, long enough for all of them to be captured."""
    model = blocks()
    compiled, plain = graphed(model), strict(model, cuda_graphs=False)
    for _ in range(9):
        x = randn(2, 20, 64, requires_grad=True)
        assert_same(program(compiled, model, x), program(plain, model, x), strides=False)
    return compiled


def slopes(out, model, x, **options):
    return torch.autograd.grad(out.sin().sum(), [x, *model.parameters()], **options)


def retained(forward, model, x):
    out = forward(x)
    first = slopes(out, model, x, retain_graph=True)
    other = slopes(forward(x * 2), model, x)
    return first, other, slopes(out, model, x)


def evaluated_in_between(forward, model, x):
    out = forward(x)
    with torch.inference_mode():
        other = forward(x.detach() + 1).clone()
    return other, slopes(out, model, x)


def on_another_stream_in_between(forward, model, x):
    out, stream = forward(x), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        other = forward(x + 1)
    found = slopes(out, model, x)
    torch.cuda.current_stream().wait_stream(stream)
    return other.detach(), found


def called_from_a_hook(forward, model, x):
    out = forward(x)
    out.register_hook(lambda cotangent: cotangent * forward(x * 3).detach())
    return slopes(out, model, x)


def offloaded(forward, model, x):
    with torch.autograd.graph.save_on_cpu():
        out = forward(x)
    return slopes(out, model, x)


def two_kinds_of_backward(forward, model, x):
    return torch.autograd.grad(forward(x).sin().sum(), x), slopes(forward(x + 1), model, x)


def never_differentiated(forward, model, x):
    forward(x + 1)
    return slopes(forward(x), model, x)


@NO_GPU
@pytest.mark.parametrize(
    "program",
    [
        retained,
        evaluated_in_between,
        on_another_stream_in_between,
        called_from_a_hook,
        offloaded,
        two_kinds_of_backward,
        never_differentiated,
    ],
)
def test_saved_values_outlast_whatever_comes_before_backward(program):
    assert counts(train_twice(program))[1] >= 10


@NO_GPU
def test_second_derivatives_after_a_graph():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16)).cuda()
    compiled = graphed(model)

    def curvature(forward, x):
        (slope,) = torch.autograd.grad(forward(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    for _ in range(5):
        x = randn(8, 16, requires_grad=True)
        torch.testing.assert_close(curvature(compiled, x), curvature(model, x), rtol=1e-3, atol=1e-3)
    assert counts(compiled)[1] >= 3


@NO_GPU
@pytest.mark.parametrize("moves_weights", [False, True])
def test_saved_values_stay_in_the_graphs_memory(moves_weights):
    model = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(64, 64), nn.ReLU()))).cuda()
    compiled, x = graphed(model), randn(1 << 14, 64)

    def step():
        model.zero_grad()
        compiled(x).sum().backward()

    for count in range(16):
        if moves_weights and count == 6:
            model[0].bias.data = model[0].bias.data.clone()  # Only forward reads it.
        step()
    want = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    torch.testing.assert_close([p.grad for p in model.parameters()], list(want), rtol=1e-3, atol=1e-2)
    before, captures = torch.cuda.memory_allocated(), counts(compiled)[0]
    torch.cuda.reset_peak_memory_stats()
    step()
    assert torch.cuda.max_memory_allocated() - before < 4 * x.nbytes  # Backward reads twelve of that size.
    assert counts(compiled)[0] == captures


@NO_GPU
def test_large_gradients_of_one_step_outlast_the_next():
    model = nn.Sequential(*(each for _ in range(3) for each in (nn.Linear(2048, 2048), nn.Tanh()))).cuda()

    def loss(x):
        with torch.autocast("cuda", torch.bfloat16):
            return model(x).float().square().sum()

    compiled, batches, weights = graphed(loss), randn(8, 16, 2048).unbind(), list(model.parameters())
    steps = [torch.autograd.grad(compiled(x), weights) for x in batches]
    for got, x in zip(steps, batches, strict=True):
        assert_same(got, torch.autograd.grad(loss(x), weights), dtype=torch.bfloat16)
    assert counts(compiled)[1] > 0


@NO_GPU
def test_a_backward_pass_that_reads_only_some_saved_tensors():
    model = blocks()
    compiled = graphed(model)
    for _ in range(5):
        x = randn(2, 20, 64, requires_grad=True)
        assert_same(gradients(compiled(x), x), gradients(model(x), x))
    assert counts(compiled)[0] == 2


@NO_GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_with_dropout_follows_the_same_random_numbers(dtype):
    def train(wrap, model):
        torch.manual_seed(1)
        forward, optimizer, losses = wrap(model), torch.optim.SGD(model.parameters(), 0.1), []
        for _ in range(12):
            loss = (forward(randn(2, 20, 64, dtype=dtype)) * randn(64, dtype=dtype)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
        return forward, losses, list(model.parameters()), randn(3)

    model = blocks(dropout=0.2).to(dtype)
    _, *want = train(lambda model: strict(model, cuda_graphs=False), copy.deepcopy(model))
    compiled, *got = train(graphed, model)
    assert_same(got, want)
    assert dtype == torch.float32 or counts(compiled)[1] >= 10  # The kernel for float32 keeps its seed on the host.


@NO_GPU
@torch.no_grad()
def test_weights_may_change_in_place_or_be_replaced():
    model = blocks()
    compiled, x = graphed(model), randn(2, 20, 64)
    for change in (lambda p: None, lambda p: p.mul_(0.5), lambda p: setattr(p, "data", torch.randn_like(p) / 8)):
        change(model[0].out.weight)
        for _ in range(4):
            assert_same(compiled(x), model(x))
    assert counts(compiled) == (2, 8)


@NO_GPU
def test_an_input_that_starts_to_move_or_is_misaligned():
    def fn(x, y):
        return x.sin() + y, x[1:], y.sum(), x.expand(2, -1) * 2, (y * 2).expand(3, -1), x[:0] + 1

    compiled, y = graphed(fn), randn(33)
    memory = randn(100)
    for start in (0, 0, 0, 0, 1, 2, 3, 5, 8, 0):
        x = memory[start : start + 33]
        got = compiled(x, y)
        assert_same(got, fn(x, y))
        assert got[1].data_ptr() == x[1:].data_ptr()
    assert counts(compiled) == (2, 6)


@NO_GPU
def test_written_inputs_change_and_autograd_notices():
    def step(cache, position, row):
        cache.index_copy_(0, position, row * 2)
        position += 1
        return cache.sum(0)

    def run(fn):
        torch.manual_seed(0)
        states = [(torch.zeros(9, 4, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")) for _ in range(2)]
        return [fn(*states[i % 2], randn(1, 4)) for i in range(16)], states

    compiled = graphed(step)
    got = run(compiled)
    assert_same(got, run(step))
    assert counts(compiled)[1] >= 8
    (cache, position), version = got[1][0], got[1][0][0]._version
    compiled(cache, position, randn(1, 4))
    assert cache._version > version


@NO_GPU
@torch.no_grad()
def test_each_recurring_size_and_number_gets_a_graph():
    model = blocks(1)

    def fn(x, scale):
        return model(x) * scale

    compiled = strict(fn, cache="symbolic values", cuda_graphs=True)
    for length, scale in [(20, 1.0), (31, 1.0), (20, 2.0)] * 4 + [(n, 1.0) for n in range(40, 45)]:
        x = randn(2, length, 64)
        assert_same(compiled(x, scale), fn(x, scale))
    assert (fulmen.cache_misses(compiled), *counts(compiled)) == (1, 3, 6)


@NO_GPU
@torch.no_grad()
def test_other_streams_and_threads():
    model = blocks()
    compiled = graphed(model)
    inputs = [randn(2, 20, 64) for _ in range(40)]
    want = [model(x) for x in inputs]
    for x in inputs[:3]:
        compiled(x)
    torch.cuda.synchronize()
    got = [None] * len(inputs)

    @torch.no_grad()
    def work(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**6 * first)
            for i in range(first, len(inputs), 4):
                got[i] = compiled(inputs[i])

    threads = [threading.Thread(target=work, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert_same(got, want)
    assert counts(compiled)[1] > 1


@NO_GPU
@torch.no_grad()
def test_inside_the_callers_own_graph():
    model = blocks()
    compiled, x = graphed(model), randn(2, 20, 64)
    for _ in range(4):
        compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = compiled(x)
    x.normal_()
    graph.replay()
    assert_same(out, model(x))


@NO_GPU
def test_a_change_of_precision_is_followed(monkeypatch):
    compiled, x = graphed(lambda x: (x @ x).relu()), randn(256, 256)
    for allowed in (False, True, False):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        for _ in range(4):
            assert torch.equal(compiled(x), (x @ x).relu())


@NO_GPU
def test_what_waits_for_the_gpu_is_not_captured():
    def fn(x):
        return torch.linalg.inv(x).sin() + x.cpu().cos().cuda()

    compiled = graphed(fn)
    for _ in range(5):
        x = randn(4, 4) + 5 * torch.eye(4, device="cuda")
        assert_same(compiled(x), fn(x))
    assert counts(compiled) == (0, 0)


@NO_GPU
@torch.no_grad()
def test_by_default_only_where_launches_dominate():
    small, large = fulmen.compile(blocks(4)), fulmen.compile(nn.Linear(4096, 4096, device="cuda"))
    inputs = randn(2, 20, 64), randn(4096, 4096)
    for _ in range(4):
        small(inputs[0])
        large(inputs[1])
    assert (counts(small), counts(large)) == ((1, 2), (0, 0))


@NO_GPU
@torch.no_grad()
def test_two_library_calls_outlast_their_products():
    compiled, x = strict(nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 32)).cuda()), randn(96, 1024)
    for _ in range(4):
        compiled(x)
    assert counts(compiled) == (1, 2)


@NO_GPU
def test_large_inputs_that_keep_moving_are_copied_in():
    compiled, inputs = graphed(lambda x: x.amax(1)), [randn(1 << 14, 5000) for _ in range(5)]
    assert all(torch.equal(compiled(x), x.amax(1)) for x in inputs)
    assert counts(compiled) == (1, 3)


@NO_GPU
@torch.no_grad()
def test_memory_is_shared_among_graphs_and_freed_with_the_callable():
    def pooled_bytes():
        gc.collect()
        torch.cuda.empty_cache()
        return sum(part["total_size"] for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"]))

    def run(lengths):
        for length in lengths:
            for _ in range(3):
                compiled(randn(8, length, 64))
        return pooled_bytes()

    before = pooled_bytes()
    compiled = strict(blocks(), cache="symbolic values", cuda_graphs=True)
    one = run([400])
    assert before < one
    assert run(range(300, 400)) <= 1.5 * one
    assert counts(compiled)[0] == 64
    compiled = None
    assert pooled_bytes() == before
