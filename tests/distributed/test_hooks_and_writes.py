"""Hooks on parameters, `autograd.grad` and writes to weights, against one eager process with the whole batch."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from training import Net, assert_same_state, backward, batch, compare, llama, pipelined, share, strict

from checks import assert_same
from fulmen.distributed import FSDPType, skip_data_parallel_grad_sync
from fulmen.plugins import DDP, FSDP, PipelineParallel, TensorParallel


def plugins_for(strategy):
    """With the group among which the batch is divided."""
    kinds = {
        "ddp": DDP,
        "fsdp": FSDP,
        "zero3": functools.partial(FSDP, sharding_strategy=FSDPType.ZERO3),
        "tp": functools.partial(TensorParallel, columns=["blocks.0.up", "blocks.1.up"], rows=["blocks.1.down"]),
        "pp": functools.partial(PipelineParallel, split_at=["blocks.1"]),
    }
    if strategy in kinds:
        return [kinds[strategy]()], None if strategy in ("tp", "pp") else dist.group.WORLD
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "other"))
    if strategy == "fsdp x ddp":
        return [FSDP(process_group=mesh)], dist.group.WORLD
    data, other = (kinds[name] for name in strategy.split(" x "))
    return [data(process_group=mesh["dp"]), other(process_group=mesh["other"])], mesh["dp"].get_group()


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def pair(strategy):
    plugins, data = plugins_for(strategy)
    reference = Net(depth=2)
    return strict(copy.deepcopy(reference), *plugins), reference, data


def assert_same_gradients(model, reference):
    for name, parameter in model.named_parameters():
        assert_same(whole(parameter.grad), reference.get_parameter(name).grad, False, torch.float32)


def freeze_rows(gradient):
    gradient = gradient.clone()
    gradient[:3] = 0
    return gradient


def add_hooks(model, seen):
    mask = torch.arange(7) % 2
    hooks = {
        "embed.weight": freeze_rows,
        "head.scale": lambda gradient: gradient.sign(),
        "blocks.0.up.weight": lambda gradient: gradient * mask / gradient.norm(),
        "blocks.1.down.weight": lambda gradient: seen.append(gradient.clone()),
        "unused.weight": seen.append,
    }
    return [p.register_hook(hooks[name]) for name, p in model.named_parameters() if name in hooks]


EVERY = pytest.mark.parametrize(
    ("strategy", "ranks"), [("ddp", 2), ("fsdp", 2), ("tp", 2), ("pp", 2), ("fsdp x ddp", 4), ("ddp x tp", 4)]
)


@EVERY
@on_ranks(None)
def test_hooks_see_and_change_the_whole_gradient(strategy, ranks):
    (plugins, data), reference, got, want = plugins_for(strategy), Net(depth=2), [], []
    model = copy.deepcopy(reference)
    handles = add_hooks(model, got) + add_hooks(reference, want)
    model = strict(model, *plugins)
    for step in range(3):
        for each, inputs in ((model, share(batch(step), data)), (reference, batch(step))):
            backward(each.double() if step == 1 else each, inputs)
        assert_same_gradients(model, reference)
        for handle in handles if step == 1 else ():
            handle.remove()
    assert_same(got, want if "blocks.1.down.weight" in dict(model.named_parameters()) else [], False, torch.float32)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_ranks(2)
def test_hooks_on_one_rank_in_eager_and_with_uses_outside_the_model(strategy):
    model, reference, data = pair(strategy)
    seen = []
    for each, inputs in ((model._model, share(batch(0), data)), (reference, batch(0))):
        weight = each.blocks[0].up.weight
        weight.register_hook(lambda gradient, weight=weight: gradient.abs() * weight.detach())
        if dist.get_rank() == 0:
            each.embed.weight.register_hook(lambda gradient: seen.append(gradient.norm()))
        (each(**inputs)["loss"] + whole(weight.square().sum())).backward()
    assert_same_gradients(model, reference)
    assert_same(seen[:1], seen[1:])


@EVERY
@on_ranks(None)
def test_an_optimizer_in_post_accumulate_hooks(strategy, ranks):
    def step(parameter):
        parameter.data.sub_(parameter.grad.clamp(-0.01, 0.01))
        parameter.grad = None

    model, reference, data = pair(strategy)
    for each, group in ((model, data), (reference, None)):
        for parameter in each.parameters():
            parameter.register_post_accumulate_grad_hook(step)
        for i in range(2):
            backward(each, share(batch(i), group))
    assert_same_state(model, reference)
    assert all(parameter.grad is None for parameter in model.parameters())


@on_ranks(2)
def test_post_accumulate_hooks_wait_for_gradients_that_were_kept_local():
    model, reference, data = pair("ddp")
    seen = []
    for each, group in ((model, data), (reference, None)):
        with skip_data_parallel_grad_sync():
            backward(each, share(batch(0), group))
        each.embed.weight.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter.grad.clone()))
        backward(each, share(batch(1), group))
    assert_same(*seen)


@EVERY
@on_ranks(None)
def test_autograd_grad(strategy, ranks):
    model, reference, data = pair(strategy)
    own = dict(model.named_parameters())
    want = torch.autograd.grad(
        reference(**batch(0))["loss"], list(map(reference.get_parameter, own)), allow_unused=True
    )
    for each in (model,) if strategy == "pp" else (model, model._model):
        got = torch.autograd.grad(each(**share(batch(0), data))["loss"], list(own.values()), allow_unused=True)
        assert_same(list(map(whole, got)), want, strides=False)
    assert all(parameter.grad is None for parameter in own.values())


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tp"])
@on_ranks(2)
def test_a_penalty_on_the_gradient_of_a_parameter(strategy):
    model, reference, data = pair(strategy)
    for each, inputs in ((model, share(batch(0), data)), (reference, batch(0))):
        (gradient,) = torch.autograd.grad(each(**inputs)["loss"], each.blocks[0].up.weight, create_graph=True)
        whole(gradient.square().sum()).backward()
    got, want = (whole(each.blocks[1].up.weight.grad) for each in (model, reference))
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-6)


class Constrained(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.mul_(1.1).clamp_(-0.3, 0.3)
        self.bias.data.mul_(0.9)
        torch.narrow(self.weight.T, 1, 2, 4).data.mul_(0.8)
        return super().forward(x)


class Renormed(nn.Linear):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.4)
        return super().forward(x)


def writing_net(assigns=True):
    model = Net(depth=2)
    if assigns:  # That ends a segment, which a pipeline does not allow.
        model.blocks[0].up = Renormed(7, 16)
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    model.embed.max_norm = 1.0
    model.blocks[1].up, model.blocks[1].down = Constrained(7, 16), Constrained(16, 7)
    return model


@pytest.mark.parametrize(
    ("strategy", "ranks"),
    [("fsdp", 2), ("zero3", 2), ("tp", 2), ("pp", 2), ("fsdp x ddp", 4), ("fsdp x tp", 4), ("fsdp x pp", 4)],
)
@on_ranks(None)
def test_writes_inside_forward_are_kept(strategy, ranks):
    plugins, data = plugins_for(strategy)
    compare(writing_net("pp" not in strategy), lambda model: strict(model, *plugins), data)
    if ranks == 2 and strategy != "pp":
        compare(writing_net(), lambda model: strict(model, *plugins)._model, data)


@on_ranks(2)
def test_writes_under_micro_batches_and_in_inference():
    def in_halves(model, inputs):
        halves = [{key: value.chunk(2)[i] for key, value in inputs.items()} for i in range(2)]
        losses = [model(**half)["loss"] / 2 for half in halves]
        sum(losses).backward()
        return sum(losses)

    def make():
        model = writing_net(assigns=False)
        model.blocks[1] = copy.deepcopy(model.blocks[0])
        return model

    compare(make(), lambda model: strict(model, *plugins_for("pp")[0]), None, pipelined, in_halves)
    reference, model = (model := writing_net()), strict(copy.deepcopy(model), "fsdp")
    with torch.inference_mode():
        for each in (model, model._model):
            each(**share(batch(0), dist.group.WORLD))
            reference(**batch(0))
    assert_same_state(model, reference)


@on_ranks(2)
def test_parameters_that_get_the_same_gradient_do_not_share_it():
    class Shifted(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.first, self.second = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))

        def forward(self, x):
            return super().forward(x) * (self.first + self.second)

    reference = nn.Sequential(nn.Linear(4, 4), Shifted())
    model, x = strict(copy.deepcopy(reference), TensorParallel(columns=["0"])), torch.randn(4)
    for each in (model._model, model, reference, reference):
        each(x).sum().backward()
    assert_same_gradients(model, reference)


def swap_and_restore(weight):
    old = weight.data
    weight.data = torch.zeros_like(weight)
    weight.data = old + 1


def halve_rows(weight):
    rows = weight[6:10]
    with torch.no_grad():
        rows.mul_(0.5)
        rows += 1
        rows[1] = 0.25
        rows.T[2].neg_()


WRITES_PAST_A_HISTORY = [
    lambda weight: weight[9].data.add_(1),
    lambda weight: weight.T[1:, 7:9].detach().mul_(2),
    lambda weight: weight[4:12][3:5].T.data.neg_(),
    lambda weight: weight.T.data.mul_(0.5),
    halve_rows,
]


@pytest.mark.parametrize("strategy", ["fsdp", "tp"])
@on_ranks(2)
def test_writes_between_calls_are_kept(strategy):
    model, reference, _ = pair(strategy)
    writes = [
        lambda weight: weight.__setitem__(slice(6, 10), 0.5),
        lambda weight: weight.__setitem__(weight > 0.3, -1),
        lambda weight: weight.data[12].zero_(),
        lambda weight: weight.view(-1)[30:70].fill_(0.25),
        lambda weight: weight.narrow(0, 5, 6).mul_(3),
        lambda weight: weight.t()[2].fill_(-0.5),
        lambda weight: weight.data.chunk(4)[2].neg_(),
        lambda weight: weight.diagonal().add_(1),
        lambda weight: torch.narrow(weight, 0, 5, 6).add_(0.5),
        lambda weight: weight.T[1:3, 6:10].neg_(),
        lambda weight: weight.data.mT.narrow(1, 7, 2).zero_(),
        lambda weight: torch.flatten(input=weight)[50:60].add_(1),
        lambda weight: torch.tensor_split(weight, 3)[1].mul_(0.5),
        lambda weight: weight.unfold(0, 4, 6)[1].add_(1),
        lambda weight: weight.as_strided((14,), (8,)).fill_(0.125),
        lambda weight: torch.linalg.diagonal(weight, offset=-4).sub_(1),
        lambda weight: torch.einsum("ij->ji", weight)[:, 9].add_(1),
        lambda weight: torch.ops.aten.select.int(weight, 0, 9).add_(1),
        lambda weight: weight.T.reshape(-1).zero_(),
        lambda weight: weight.to(torch.float64).zero_(),
        *map(torch.enable_grad(), WRITES_PAST_A_HISTORY),
        lambda weight: setattr(weight, "data", weight.data * 2),
        swap_and_restore,
        lambda weight: setattr(weight, "data", torch.eye(16, 7)),
    ]
    for write in writes:
        for each in (model, reference):
            with torch.no_grad():
                write(each.float().blocks[0].up.weight)
            backward(each, batch(0))
        assert_same_state(model, reference)
        assert_same_gradients(model, reference)
    torch.save(copy.deepcopy(model.state_dict()), stream := io.BytesIO())
    assert b"fulmen" not in stream.getvalue() and nn.Parameter(model.embed.weight.data).shape == (24, 7)


@on_ranks(2)
def test_save_pretrained_writes_the_whole_model(tmp_path):
    for plugin in ("fsdp", "tp", "pp"):
        reference = llama(tie_word_embeddings=True)
        model = strict(copy.deepcopy(reference), plugin)
        model.save_pretrained(tmp_path / plugin, is_main_process=dist.get_rank() == 0)
        dist.barrier()
        assert_same_state(type(reference).from_pretrained(tmp_path / plugin), reference)
