"""A backward pass with large gradients hands them over a stretch at a time."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fulmen
from allocations import MIB, peak_bytes
from checks import assert_same, strict

WIDTH, DEPTH = 1024, 4
ROWS = 8  # With up to four, a weight's gradient is a generated kernel.
WEIGHT_BYTES = 4 * MIB


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x


class Products(TorchDispatchMode):
    """Notes the matrix products of a backward pass."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "mm" in op.__name__:
            self.seen.append(op.__name__.split(".")[0])
        return op(*args, **(kwargs or {}))


@pytest.fixture
def model(device):
    return Stack().to(device)


@pytest.fixture
def x(device):
    return torch.randn(ROWS, WIDTH, device=device)


def unreplayed(fn, **options):
    return strict(fn, cuda_graphs=False, **options)


def grads(model):
    return [p.grad for p in model.parameters()]


def compare(program, model, **options):
    """Runs `program(callable, model)` eagerly and compiled, on copies of the model."""
    mine, theirs = copy.deepcopy(model), copy.deepcopy(model)
    got, want = program(unreplayed(mine, **options), mine), program(theirs, theirs)
    assert_same([got, grads(mine), list(mine.parameters())], [want, grads(theirs), list(theirs.parameters())], False)


@pytest.mark.parametrize("cache", [None, "symbolic values"])
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
@pytest.mark.usefixtures("library_products")
def test_hooks_run_between_the_layers(model, x, register, cache):
    done = []
    for layer in model.layers:
        getattr(layer.weight, register)(lambda _: done.append(len(products.seen)))
    loss = unreplayed(model, cache=cache)(x).sum()
    with Products() as products:
        loss.backward()
    assert done == [2, 4, 6, 7]


def test_small_gradients_take_one_node(device):
    out = strict(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)).to(device))(torch.ones(64, device=device))
    assert {node.name() for node, _ in out.grad_fn.next_functions} == {"torch::autograd::AccumulateGrad"}


@pytest.mark.usefixtures("library_products")
def test_distributed_data_parallel_reduces_during_backward():
    model, x, done = Stack(), torch.randn(ROWS, WIDTH), []
    want = torch.autograd.grad(model(x).sum(), list(model.parameters()))

    def reduce(state, bucket):
        done.append(len(products.seen))
        result = torch.futures.Future()
        result.set_result(bucket.buffer())
        return result

    # A group of one, which opens no connection.
    dist.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        parallel = nn.parallel.DistributedDataParallel(strict(model), bucket_cap_mb=1, find_unused_parameters=True)
        parallel.register_comm_hook(None, reduce)
        for _ in range(2):
            loss = parallel(x).sum()
            done.clear()
            with Products() as products:
                loss.backward()
    finally:
        dist.destroy_process_group()
    assert done[0] <= 2 and done[-1] == 7 and set(products.seen) == {"mm"}
    assert_same(grads(model), [2 * grad for grad in want])


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.usefixtures("library_products")
def test_accumulation_holds_no_second_set_of_gradients(model, x, device, hooked, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # Other tests leave idle threads behind.
    compiled = unreplayed(model)
    for weight in model.parameters() if hooked else []:
        weight.register_hook(lambda grad: None)
    compiled(x).sum().backward()
    assert peak_bytes(lambda: compiled(x).sum().backward(), device) < (WEIGHT_BYTES if hooked else 0) + MIB


@pytest.mark.usefixtures("library_products")
def test_threads_accumulate_through_autograd():
    model, x = Stack(), torch.randn(ROWS, WIDTH)
    compiled = strict(model)
    compiled(x).sum().backward()

    def accumulate():
        loss = compiled(x).sum()
        with Products() as products:
            loss.backward()
        return set(products.seen)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(accumulate).result() == {"mm"}


def test_saved_tensors_are_freed_as_backward_proceeds(model, x):
    saved, alive = [], []

    def note(tensor):
        if not isinstance(tensor, nn.Parameter) and tensor is not x:
            saved.append(weakref.ref(tensor.untyped_storage()))
        return tensor.detach()

    for layer in model.layers:
        layer.weight.register_hook(lambda _: alive.append(sum(storage() is not None for storage in saved)))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = unreplayed(lambda x: model(x).sum())(x)
    loss.backward()
    assert alive == [3, 2, 1, 0]


@pytest.mark.usefixtures("library_products")
def test_gradients_of_some_inputs_stop_the_pass_and_free_it(model, x):
    hidden, last = x * torch.ones_like(x, requires_grad=True), model.layers[-1].weight
    want = torch.autograd.grad(model(hidden).sum(), last)
    loss, reference = unreplayed(model)(hidden).sum(), weakref.ref(hidden)
    del hidden
    gc.disable()
    try:
        with Products() as products:
            got = torch.autograd.grad(loss, last)
        assert reference() is None
    finally:
        gc.enable()
    assert_same(got, want)
    assert len(products.seen) == 1


def accumulates(f, model, x):
    for scale in (1, 2, 3):
        f(x * scale).sum().backward()


def retains_the_graph(f, model, x):
    loss = f(x).sum()
    first = torch.autograd.grad(loss, model.layers[2].weight, retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()
    return first


def differentiates_twice(f, model, x):
    slopes = torch.autograd.grad(f(x).sum(), list(model.parameters()), create_graph=True)
    sum(slope.square().mean() for slope in slopes).backward()


def calls_twice(f, model, x):
    for _ in range(2):
        (f(f(x)).sum() + model.layers[1].weight.sum()).backward()


def leaves_totals_alone(f, model, x):
    f(x).sum().backward()
    found = torch.autograd.grad(f(x).sum(), list(model.parameters()))
    f(x).sum().backward(inputs=[model.layers[0].weight])
    return found


def observes_each_gradient(f, model, x):
    f(x).sum().backward()
    seen, (first, second, third, fourth) = [], (layer.weight for layer in model.layers)
    nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in (third, fourth)]
    first.register_hook(lambda grad: grad * 3)
    second.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone()))
    nodes[0].register_prehook(lambda grads: seen.append(grads[0].clone()))
    nodes[1].register_hook(lambda _, grads: seen.append(grads[0].clone()))
    f(x).sum().backward()
    return seen


def has_unusual_totals(f, model, x):
    first, second, third, _ = (layer.weight for layer in model.layers)
    first.grad = torch.ones_like(first).t()
    second.grad = third.grad = torch.ones_like(second)
    f(x).sum().backward()


def is_checkpointed(f, model, x):
    for reentrant in (False, True):
        checkpoint(f, x.clone().requires_grad_(), use_reentrant=reentrant).sum().backward()


def steps_in_hooks(f, model, x):
    def step(weight):
        weight.detach().sub_(weight.grad)
        weight.grad = None

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    f(x).sum().backward()


def overwrites_a_needed_weight(f, model, x):
    def overwrite(_):
        model.layers[1].weight.detach().zero_()

    model.layers[3].weight.register_hook(overwrite)
    with pytest.raises(RuntimeError, match="inplace"):
        f(x).sum().backward()
    model.zero_grad()


@pytest.mark.parametrize(
    "program",
    [
        accumulates,
        retains_the_graph,
        differentiates_twice,
        calls_twice,
        leaves_totals_alone,
        observes_each_gradient,
        has_unusual_totals,
        is_checkpointed,
        steps_in_hooks,
        overwrites_a_needed_weight,
    ],
)
@pytest.mark.filterwarnings("ignore:grad and param do not obey")
def test_agrees_with_eager(program, model, x):
    compare(lambda f, model: program(f, model, x), model)


class Branches(Stack):
    """Has a tied weight, one that is used transposed, one that is read before its gradient's turn, and two outputs."""

    def forward(self, x):
        first, second, third, fourth = self.layers
        hidden = (first(x) @ second.weight.t().t()).sin() @ third.weight.detach()
        return first(third(hidden).sin()), fourth(x).cos()


def test_unused_outputs_and_shared_weights(device, x):
    def program(f, model):
        for used in (0, 1, 0):
            f(x)[used].sum().backward()
        for output in f(x):
            output.sum().backward()

    compare(program, Branches().to(device))


def test_a_weight_is_handed_over_only_after_its_last_use(device, x):
    class Recomputed(Stack):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    compare(lambda f, model: steps_in_hooks(f, model, x), Recomputed().to(device))


def test_a_pass_that_is_a_cuda_graph_stays_whole(model, x, device):
    compiled = strict(model, cuda_graphs=True)
    want = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for _ in range(8):
        out = compiled(x)
        assert_same(torch.autograd.grad(out.sum(), list(model.parameters())), want)
    assert ("AccumulateGrad" in out.grad_fn.next_functions[0][0].name()) == (device == "cuda")
    assert fulmen.cache_misses(compiled) == 1
