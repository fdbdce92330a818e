import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import Net, batch, llama, strict

import fulmen
from fulmen import distributed


@pytest.mark.parametrize("plugin", ["ddp", "fsdp", "tp", "pp"])
def test_without_a_process_group(plugin):
    with pytest.raises(RuntimeError, match="no process group"):
        strict(Net(), plugin)


@on_ranks(2)
def test_bad_arguments_leave_the_model_unchanged():
    refusals = [
        (lambda m: distributed.ddp(m, broadcast_from=2), "rank of the group"),
        (lambda m: distributed.ddp(m, bucket_size_in_mb=-1), "number from 0"),
        (lambda m: distributed.ddp(m.forward), "torch.nn.Module"),
        (lambda m: distributed.ddp(m, process_group="world"), "ProcessGroup"),
        (lambda m: distributed.ddp(m, bucket_size_in_mb=dist.get_rank()), "differ in their models or their settings"),
        (lambda m: distributed.fsdp(m, sharding_strategy="zero3"), "FSDPType.ZERO3"),
        (lambda m: distributed.column_parallel(m, "embed"), "list of names"),
        (lambda m: distributed.column_parallel(m, ["embed", "missing"]), "no submodule named 'missing'"),
        (lambda m: distributed.column_parallel(m, ["blocks.0.norm"]), "only a Linear or an Embedding"),
        (lambda m: distributed.row_parallel(m, ["blocks.0.up"]), "7 along dimension 1, which 2 ranks do not divide"),
        (lambda m: distributed.tensor_parallel(m, example_inputs=("text",)), "trace of the model, which failed"),
        (lambda m: distributed.pipeline(m, split_at=[]), "2 stages need 1 names"),
        (lambda m: distributed.pipeline(m, split_at=["embed"]), "stage 0 would have no parameters"),
        (lambda m: distributed.pipeline(m, schedule="zigzag"), "gpipe"),
        (lambda m: distributed.pipeline_step(fulmen.jit(m), **batch(0)), "result of pipeline"),
        (lambda m: strict(m, "fsdp", "tp"), "different dimensions of a DeviceMesh"),
        (lambda m: strict(m, "ddp", "ddp"), "listed twice"),
    ]
    model = Net(depth=1)
    for refused, message in refusals:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            refused(model)
        assert all(type(p) is nn.Parameter and not p._backward_hooks for p in model.parameters())
        copy.deepcopy(model)(**batch(0))
    with pytest.raises(ValueError, match="already uses fsdp"):
        distributed.fsdp(distributed.fsdp(model))
    with pytest.raises(ValueError, match=r"[kv]_proj has 3 heads, which 2 ranks do not divide"):
        strict(llama(hidden_size=24, num_attention_heads=6, num_key_value_heads=3), "tp")
    with pytest.raises(RuntimeError, match="differ in their models"):
        distributed.ddp(Net(depth=1 + dist.get_rank()))
    with torch.device("meta"), pytest.raises(ValueError, match="reset_parameters"):
        distributed.fsdp(nn.ParameterList([torch.ones(2)]), device="cpu")


class Either(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, goes_left):
        return self.left(x) if goes_left else self.right(x)


@on_ranks(2)
def test_ranks_whose_collectives_would_differ():
    x, rank = torch.randn(3, 4), dist.get_rank()
    model = strict(Either(), "fsdp")
    with pytest.raises(RuntimeError, match=r"(?s)ranks differ in the collectives.*right\.weight.*left\.weight"):
        model(x, rank == 1)
    assert model(x, True).shape == (3, 4)
    model = distributed.row_parallel(Either(), ["left"])
    with pytest.raises(RuntimeError, match="different shapes"):
        model(x[rank:], True)


@on_ranks(2)
def test_a_pipeline_refuses_a_late_read_of_a_value():
    class Reads(Either):
        def forward(self, x):
            y = self.right(self.left(x))
            return y if y.sum() > 0 else -y

    with pytest.raises(fulmen.TransformError, match="reads a tensor's value after the first stage"):
        distributed.pipeline(Reads(), split_at=["right"])(torch.ones(2, 4))
