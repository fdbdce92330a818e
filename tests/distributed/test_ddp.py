import copy
import unittest.mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import (
    Net,
    adam,
    assert_same_state,
    backward,
    backward_names,
    batch,
    compare,
    llama,
    overlapped_products,
    share,
    strict,
    train,
)

import fulmen
from checks import assert_same, kernel_count
from fulmen.distributed import ddp, skip_data_parallel_grad_sync
from fulmen.plugins import DDP


def grads(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("ranks", [2, 4])
@on_ranks(None)
def test_training_matches_one_process_and_overlaps_backward(ranks):
    model = compare(Net(), lambda m: strict(m, DDP(bucket_size_in_mb=1e-3)), dist.group.WORLD)
    overlaps = overlapped_products(fulmen.last_backward_traces(model)[-1], "all_reduce")
    assert 3 < len(overlaps) < len(list(model.parameters())) and overlaps[0] > 8 and all(overlaps[:-2])
    assert (fulmen.cache_misses(model), model.unused.weight.grad) == (1, None) and kernel_count(model) > 0


@on_ranks(2)
def test_both_orders_and_one_collective_for_a_small_model():
    for distribute in (lambda m: ddp(fulmen.jit(m, fullgraph=True)), lambda m: fulmen.jit(ddp(m), fullgraph=True)):
        model = compare(Net(), distribute, dist.group.WORLD)
        assert backward_names(model).count("all_reduce") == 1
        with unittest.mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            backward(model, batch(0))
        assert spy.call_count == 1


@on_ranks(2)
def test_llama_with_padding_on_one_rank_only():
    def batches(step):
        mask = torch.ones(8, 6, dtype=torch.int64)
        mask[:4, 5] = step % 2
        return batch(step) | {"attention_mask": mask}

    model = compare(llama(tie_word_embeddings=True), lambda m: strict(m, "ddp"), dist.group.WORLD, batches=batches)
    assert fulmen.cache_misses(model) == 2 - dist.get_rank() and "all_reduce" in backward_names(model)


@on_ranks(2)
def test_weights_and_buffers_are_broadcast():
    def make(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
        model(torch.randn(2, 2, 3, 3))
        return model

    assert_same_state(ddp(make(dist.get_rank()), broadcast_from=1), make(1))
    assert_same_state(ddp(make(dist.get_rank()), broadcast_from=None), make(dist.get_rank()))


class Centered(nn.Linear):
    """Its result depends on a buffer that follows the batches. Another buffer has a size of the rank's own."""

    def __init__(self):
        super().__init__(3, 3)
        self.norm = nn.BatchNorm1d(3)
        self.register_buffer("center", torch.zeros(3))
        self.register_buffer("positions", None, persistent=False)

    def forward(self, x):
        self.center.data.lerp_(x.mean(0), 0.5)
        return self.norm(super().forward(x - self.center).tanh()).sin().sum()


@pytest.mark.parametrize("broadcasts", [True, False])
@on_ranks(2)
def test_buffers_follow_the_first_rank_as_under_pytorchs_ddp(broadcasts):
    reference = nn.parallel.DistributedDataParallel(model := Centered(), broadcast_buffers=broadcasts)
    model = strict(copy.deepcopy(model), DDP(broadcast_buffers=broadcasts))
    model.positions = torch.arange(2 + dist.get_rank())
    torch.manual_seed(dist.get_rank())
    for x in torch.randn(3, 4, 3):
        losses = [each(x) for each in (model, reference)]
        for loss in losses:
            loss.backward()
        assert_same([losses[0], grads(model)], [losses[1], grads(reference)], strides=False)
    with torch.no_grad():
        assert_same(model.eval()(x), reference.eval()(x))
        assert_same(model.state_dict(), reference.module.state_dict())
        if dist.get_rank() == 0:
            model(x)


@pytest.mark.parametrize("context", ["no_sync", "skip"])
@on_ranks(2)
def test_accumulation(context):
    reference, model = (model := Net()), strict(copy.deepcopy(model), "ddp")
    with unittest.mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        with model.no_sync() if context == "no_sync" else skip_data_parallel_grad_sync():
            for step in range(3):
                backward(model, share(batch(step), dist.group.WORLD))
                backward(reference, batch(step))
            assert spy.call_count == 0
        if context == "no_sync":
            assert_same(grads(model), grads(reference))
    backward(model, share(batch(3), dist.group.WORLD))
    backward(reference, batch(3))
    assert_same(grads(model), grads(reference))
    assert fulmen.cache_misses(model) == 1


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x, route):
        for index in route:
            x = self.experts[index](x).tanh()
        return (x * Double.apply(self.experts[0].bias)).square().mean()


@on_ranks(2)
def test_ranks_that_use_different_parameters_and_uses_outside_the_trace():
    reference, model = (model := Router()), strict(copy.deepcopy(model), "ddp")
    inputs = torch.randn(2, 3, 4)

    def loss(module, rank, route, is_eager=False):
        outside = (module.experts[0].weight * inputs[rank, 0]).sum()
        return (module._model if is_eager else module)(inputs[rank], route) + outside

    for routes, eager_rank in [([[0], [0]], None), ([[0], [1]], None), ([[1, 0], [0, 1]], None), ([[1], [1]], 1)]:
        for module in (model, reference):
            module.zero_grad()
        loss(model, dist.get_rank(), routes[dist.get_rank()], eager_rank == dist.get_rank()).backward()
        ((loss(reference, 0, routes[0]) + loss(reference, 1, routes[1])) / 2).backward()
        assert_same(grads(model), grads(reference))


@on_ranks(2)
def test_a_layer_that_is_unfrozen_later():
    reference, model = (model := Net()), copy.deepcopy(model)
    model.blocks.requires_grad_(False)
    model = strict(model, "ddp")
    backward(model, batch(0))
    model.zero_grad()
    model.blocks.requires_grad_(True)
    backward(model, share(batch(1), dist.group.WORLD))
    backward(reference, batch(1))
    assert_same(grads(model), grads(reference))


@pytest.mark.parametrize("plugin", ["ddp", "fsdp"])
@on_ranks(2)
def test_a_compiled_backward_around_a_distributed_model(plugin):
    reference, model = (model := Net(depth=1)), strict(copy.deepcopy(model), plugin)
    train(model, adam(model), range(2), dist.group.WORLD, fulmen.jit(backward, fullgraph=True))
    train(reference, adam(reference), range(2))
    assert_same_state(model, reference)


@on_ranks(2)
def test_inside_pytorchs_own_wrappers():
    from torch.distributed.fsdp import fully_shard

    def wrapped(model):
        wrapper = nn.parallel.DistributedDataParallel(fulmen.jit(model, fullgraph=True), find_unused_parameters=True)
        wrapper.state_dict = model.state_dict
        return wrapper

    assert fulmen.cache_misses(compare(Net(), wrapped, dist.group.WORLD).module) == 1

    def sharded(model):
        mesh = dist.init_device_mesh("cpu", (2,))
        for i, layer in enumerate(model.model.layers):
            model.model.layers[i] = fully_shard(fulmen.jit(layer, fullgraph=True), mesh=mesh)
        return fully_shard(model, mesh=mesh)

    model = compare(llama(use_cache=False), sharded, dist.group.WORLD)
    assert [fulmen.cache_hits(layer) for layer in model.model.layers] == [4, 4]

    def sharded_inside(model):
        mesh = dist.init_device_mesh("cpu", (2,))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(fulmen.jit(model, fullgraph=True), mesh=mesh)

    model = compare(llama(use_cache=False), sharded_inside, dist.group.WORLD)
    assert fulmen.cache_hits(model) == 8 and kernel_count(model) > 0
