import copy
import unittest.mock

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import Net, assert_same_state, batch, compare, forward_names, llama, pipelined, strict

import fulmen
from checks import assert_same
from fulmen.distributed import FSDPType, pipeline, pipeline_step
from fulmen.plugins import DDP, FSDP, PipelineParallel, TensorParallel


def blocks_held(model):
    return sorted({int(name.split(".")[1]) for name, _ in model.named_parameters() if name.startswith("blocks")})


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@on_ranks(None)
def test_training_matches_one_process(ranks, schedule):
    starts = [f"blocks.{i}" for i in range(4 // ranks, 4, 4 // ranks)]
    plugin = PipelineParallel(split_at=starts, micro_batches=4, schedule=schedule)
    model, rank = compare(Net(), lambda m: strict(m, plugin), run=pipelined), dist.get_rank()
    assert blocks_held(model) == list(range(4))[rank * 4 // ranks :][: 4 // ranks]
    assert forward_names(model).count("linear") == 8 // ranks + (rank == ranks - 1) and fulmen.cache_misses(model) == 1

    order = []
    original = torch.Tensor.backward
    with unittest.mock.patch.object(
        torch.Tensor, "backward", lambda x: (order.append(fulmen.cache_hits(model)), original(x))
    ):
        before = fulmen.cache_hits(model)
        pipelined(model, batch(0))
    ahead = 4 if schedule == "gpipe" else ranks - rank
    assert [hits - before for hits in order] == [min(4, ahead + i) for i in range(4)]


@on_ranks(2)
def test_llama_is_cut_evenly_and_takes_masks_and_changing_lengths():
    def batches(step):
        mask = torch.ones(8, 5 + step, dtype=torch.int64)
        mask[:, -1] = step % 2
        return batch(step, 5 + step) | {"attention_mask": mask}

    model = compare(llama(num_hidden_layers=4), lambda m: strict(m, "pp"), run=pipelined, batches=batches)
    layers = {name.split(".")[2] for name, _ in model.named_parameters() if "layers" in name}
    assert layers == [{"0", "1"}, {"2", "3"}][dist.get_rank()] and fulmen.cache_misses(model) <= 3


@on_ranks(2)
def test_a_plain_call_gives_every_rank_the_results():
    model = compare(Net(), lambda m: fulmen.jit(pipeline(m), fullgraph=True))
    reference = Net()
    model.load_original_state_dict(reference.state_dict())
    with torch.no_grad():
        assert_same(model(batch(0)["input_ids"]), reference(batch(0)["input_ids"]))
    with pytest.raises(RuntimeError, match="only through its compiled module"):
        model._model(**batch(0))


@pytest.mark.parametrize("in_steps", [True, False])
@on_ranks(2)
def test_stages_that_are_frozen_and_thawed_later(in_steps):
    reference = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
    model, x = pipeline(copy.deepcopy(reference), split_at=["2"]), torch.randn(4, 4)
    for frozen in ("", "0", "2", ""):
        for each in (model, reference):
            each.zero_grad()
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(name[0] != frozen)
        pipeline_step(model, x, loss_fn=torch.mean) if in_steps else model(x).mean().backward()
        reference(x).mean().backward()
        for name, parameter in model.named_parameters():
            assert_same(parameter.grad, reference.get_parameter(name).grad)


@on_ranks(2)
def test_generation():
    reference, model = (model := llama().eval()), strict(copy.deepcopy(model), "pp")
    ids = batch(0)["input_ids"][:2]
    assert_same(*(each.generate(ids, max_new_tokens=4, pad_token_id=0) for each in (model, reference)))


@on_ranks(2)
def test_a_loss_function_uneven_micro_batches_and_running_statistics():
    reference = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
    model = pipeline(copy.deepcopy(reference), split_at=["2"], micro_batches=2)
    x, y = torch.randn(7, 4), torch.randn(7, 2)
    got = pipeline_step(model, x, loss_fn=nn.functional.mse_loss, target=y)
    want = nn.functional.mse_loss(torch.cat([reference(x[:3]), reference(x[3:])]), y)
    want.backward()
    assert_same(got, want.detach())
    assert_same(
        [p.grad for p in model.parameters()], [reference.get_parameter(n).grad for n, _ in model.named_parameters()]
    )
    assert_same_state(model, reference)


@pytest.mark.parametrize("other", ["ddp", "fsdp", "tp"])
@on_ranks(4)
def test_with_another_strategy(other):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "other"))
    plugin = {
        "ddp": DDP(process_group=mesh["other"]),
        "fsdp": FSDP(sharding_strategy=FSDPType.ZERO3, process_group=mesh["other"]),
        "tp": TensorParallel(process_group=mesh["other"]),
    }[other]
    data = None if other == "tp" else mesh["other"].get_group()
    compare(Net(), lambda m: strict(m, plugin, PipelineParallel(process_group=mesh["pp"])), data, pipelined)
