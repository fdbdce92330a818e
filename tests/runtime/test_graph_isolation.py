"""A CUDA graph changes nothing for the rest of the process: its other threads, its generator and its allocator."""

import contextlib
import copy
import os
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from test_cuda_graphs import blocks, counts, graphed, randn
from torch import nn

from checks import NO_GPU, assert_same, strict
from fulmen._pytorch import cuda_graphs, private
from fulmen._pytorch.other_threads import is_only_thread, turn_to_capture
from threads import idle_thread


@contextlib.contextmanager
def beside(work, daemon=True):
    """Another thread calls `work` over and over, and must not fail."""
    done, errors = threading.Event(), []

    def repeat():
        try:
            while not done.is_set():
                work()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat, daemon=daemon)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert not errors


with_and_without_threads = pytest.mark.parametrize("company", [contextlib.nullcontext, idle_thread])


def run_script(text, **environment):
    subprocess.run([sys.executable, "-c", text], env=os.environ | environment, check=True, timeout=240)


def seeded_calls(fn, *args, count=8):
    torch.manual_seed(3)
    return [fn(*args) for _ in range(count)], randn(4)


def test_a_wait_for_the_gpu_is_held_back_until_a_capture_ends(monkeypatch):
    events = []

    def synchronize():
        private.C._test_wait()

    monkeypatch.setattr(private.C, "_test_wait", lambda: events.append("wait"), raising=False)
    monkeypatch.setattr(private, "DEVICE_WIDE_CALLS", {"_test_wait": synchronize.__code__})
    original, thread = private.C._test_wait, threading.Thread(target=synchronize)
    with turn_to_capture():
        thread.start()
        thread.join(0.05)
        events.append("capture")
    thread.join()
    assert events == ["capture", "wait"]
    assert private.C._test_wait is original


def test_a_capture_gives_way_to_a_long_wait_for_the_gpu(monkeypatch):
    started, gpu = threading.Event(), threading.Lock()

    def synchronize():
        started.set()
        private.C._test_wait()

    monkeypatch.setattr(private.C, "_test_wait", gpu.acquire, raising=False)
    monkeypatch.setattr(private, "DEVICE_WIDE_CALLS", {"_test_wait": synchronize.__code__})
    thread = threading.Thread(target=synchronize)
    with gpu:
        thread.start()
        started.wait()
        time.sleep(0.05)
        with pytest.raises(TimeoutError), turn_to_capture():
            pass
    thread.join()
    with turn_to_capture():
        pass


DRAWS = {
    "normal": lambda x: torch.normal(x.sin(), x.cos().exp()).tanh(),
    "distribution": lambda x: torch.distributions.Normal(x.sin(), x.exp(), validate_args=False).sample() * 2,
    "multinomial": lambda x: torch.multinomial((x * 2).softmax(-1), 1) + 1,
    "several": lambda x: F.dropout(x.sin() + torch.rand_like(x), 0.3) * torch.randn(32, device=x.device),
    "adjacent": lambda x: (torch.rand_like(x), torch.randn_like(x), x + 1),
    "of an input": lambda x: torch.poisson(x[1:].abs()) + F.dropout(x[1:]),
    "in place": lambda x: (x * 2).uniform_() + x.clone().exponential_(),
    "large dropout": lambda x: F.dropout(x.repeat(64, 64), 0.1).sum(0),
}


@NO_GPU
@with_and_without_threads
@pytest.mark.parametrize("name", DRAWS)
def test_random_ops_draw_eagers_numbers(name, company):
    compiled, x = graphed(DRAWS[name]), randn(32, 32)
    with company(), warnings.catch_warnings(action="error", category=RuntimeWarning):
        got = seeded_calls(compiled, x)
    assert_same(got, seeded_calls(DRAWS[name], x))
    assert counts(compiled) == (1, 6)


@NO_GPU
def test_a_generator_of_the_programs_own():
    generator, x = torch.Generator("cuda"), randn(32, 32)

    def fn(x):
        return (x.sin() + torch.randn(32, device="cuda", generator=generator)).cos()

    compiled, results = graphed(fn), []
    for each in (compiled, fn):
        generator.manual_seed(1)
        results.append([each(x) for _ in range(6)])
    assert_same(*results)
    assert counts(compiled) == (1, 4)


@NO_GPU
def test_a_draw_that_raises_during_a_replay():
    compiled, x = graphed(lambda x: torch.normal(x.sin(), x * 2) + 1), randn(8).abs()
    for _ in range(4):
        compiled(x)
    with pytest.raises(RuntimeError, match="std"):
        compiled(x.neg_())
    assert compiled(x.neg_()).isfinite().all()


@NO_GPU
def test_training_with_dropout_beside_an_idle_thread():
    def train(wrap, model):
        torch.manual_seed(1)
        forward, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(12):
            optimizer.zero_grad()
            (forward(randn(2, 20, 64).bfloat16()) * randn(64)).mean().backward()
            optimizer.step()
        return forward, list(model.parameters()), randn(3)

    model = blocks(dropout=0.2).bfloat16()
    _, *want = train(lambda model: strict(model, cuda_graphs=False), copy.deepcopy(model))
    with idle_thread():
        compiled, *got = train(graphed, model)
    assert_same(got, want)
    assert counts(compiled)[1] >= 16


@NO_GPU
def test_a_thread_that_starts_later():
    def calls(fn):
        torch.manual_seed(0)
        before = [fn(x) for _ in range(5)]
        with idle_thread():
            return before, [fn(x) for _ in range(5)]

    compiled, x = graphed(DRAWS["several"]), randn(32, 32)
    was_alone = is_only_thread()  # Not in a worker of pytest-xdist.
    assert_same(calls(compiled), calls(DRAWS["several"]))
    assert counts(compiled) == ((2, 6) if was_alone else (1, 8))


OTHER_WORK = {
    "synchronize": torch.cuda.synchronize,
    "empty_cache": lambda: (randn(1 << 20), torch.cuda.empty_cache()),
    "sample": lambda: torch.multinomial(torch.rand(8, device="cuda"), 1).item(),
    "generator state": torch.cuda.get_rng_state,
    "product": lambda: (randn(64, 64) @ randn(64, 64)).cpu(),
    "pinning": lambda: torch.ones(1 << 16).pin_memory().cuda(non_blocking=True),
}


@NO_GPU
@torch.no_grad()
@pytest.mark.parametrize("daemon", [True, False])
@pytest.mark.parametrize("name", OTHER_WORK)
def test_captures_beside_a_busy_thread(name, daemon):
    model, x = blocks(), randn(2, 20, 64)
    want = model(x)
    with beside(OTHER_WORK[name], daemon), warnings.catch_warnings(action="error", category=RuntimeWarning):
        for _ in range(6):
            compiled = graphed(lambda x: (model(x), torch.rand_like(x) + 1))
            for _ in range(5):
                assert_same(compiled(x)[0], want)
            assert counts(compiled)[0] == 1


@NO_GPU
def test_no_two_threads_draw_the_same_numbers():
    theirs, mine, x = [], [], randn(8)
    with beside(lambda: theirs.append(torch.rand(8, device="cuda"))):
        for _ in range(10):
            compiled = graphed(lambda x: (x.sin(), torch.rand_like(x)))
            mine += [compiled(x)[1] for _ in range(50)]
    drawn = torch.stack(mine + theirs)
    assert len(drawn.unique(dim=0)) == len(drawn)


@NO_GPU
def test_a_thread_for_each_request():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Flatten(2), nn.Linear(64, 64)
    model, x = nn.Sequential(*layers, blocks(1)).cuda().requires_grad_(False), randn(4, 3, 8, 8)
    compiled, results = graphed(model), []
    for _ in range(8):
        thread = threading.Thread(target=lambda: results.append(compiled(x)), daemon=True)
        thread.start()
        thread.join()
    assert_same(results, [model(x)] * 8)
    assert counts(compiled)[0] == 1


def spoil_captures(monkeypatch, count):
    """As an op that waits for the GPU would, while the lanes are forked."""
    monkeypatch.setenv("FULMEN_GPU_MATMUL", "torch")  # Lanes are for library calls.
    fork, remaining = cuda_graphs.Capture.fork, iter(range(count))

    def fork_and_wait(capture, lanes):
        fork(capture, lanes)
        if next(remaining, None) is not None:
            torch.cuda.current_stream().synchronize()

    monkeypatch.setattr(cuda_graphs.Capture, "fork", fork_and_wait)


@NO_GPU
@torch.no_grad()
@with_and_without_threads
def test_a_failed_capture_leaves_the_process_as_it_was(company, monkeypatch):
    def pooled():
        torch.cuda.empty_cache()
        return [part["address"] for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"])]

    model, x = blocks(dropout=0.2).bfloat16(), randn(2, 20, 64).bfloat16()
    spoil_captures(monkeypatch, 100)
    want = seeded_calls(strict(model, cuda_graphs=False), x, count=12)
    compiled, before, stream = graphed(model), pooled(), torch.cuda.current_stream()
    with company(), pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        assert_same(seeded_calls(compiled, x, count=12), want)
    assert counts(compiled) == (0, 0)
    assert torch.cuda.current_stream() == stream
    assert set(pooled()) <= set(before)
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == reserved
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        drawn = randn(4)
    graph.replay()
    assert drawn.any()


@NO_GPU
@torch.no_grad()
@with_and_without_threads
def test_a_capture_that_failed_once_is_tried_again(company, monkeypatch):
    model, x = blocks(dropout=0.2).bfloat16(), randn(2, 20, 64).bfloat16()
    spoil_captures(monkeypatch, 1)
    compiled = graphed(model)
    with company():
        assert_same(seeded_calls(compiled, x), seeded_calls(strict(model, cuda_graphs=False), x))
    assert counts(compiled) == (1, 3)


@NO_GPU
def test_filling_with_a_tensor_is_not_captured():
    def fn(x, index, value):
        return x.sin().index_fill(0, index, value).cos()

    compiled, args = graphed(fn), (randn(8, 4), torch.tensor([1, 5], device="cuda"), randn(()))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for _ in range(12):
            args[2].add_(1)
            assert_same(compiled(*args), fn(*args))


ON_ANOTHER_SYSTEM = """
import torch
{}
import fulmen
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8)).cuda()
compiled = fulmen.compile(model, plugins="reduce-overhead")
for _ in range(6):
    x = torch.randn(32, 32, device="cuda")
    torch.testing.assert_close(compiled(x), model(x))
assert fulmen.explain(compiled).cuda_graph_captures == 0
"""


@NO_GPU
@pytest.mark.parametrize(
    "environment", [{"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}]
)
def test_other_allocators_get_no_graphs(environment):
    run_script(ON_ANOTHER_SYSTEM.format(""), **environment)


@NO_GPU
def test_pytorch_runs_what_is_on_an_amd_gpu():
    run_script(ON_ANOTHER_SYSTEM.format("torch.cuda.init(); torch.version.hip = '6.4'"))
