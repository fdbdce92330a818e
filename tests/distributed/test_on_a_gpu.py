import pytest
import torch
import torch.distributed as dist
from ranks import launch
from training import Net, assert_same_state, backward, compare, llama, pipelined, strict

from checks import NO_GPU
from fulmen.distributed import FSDPType, load_checkpoint, save_checkpoint
from fulmen.plugins import FSDP

pytestmark = NO_GPU


def train_on_the_gpu(strategy):
    torch.cuda.set_device(0)
    plugin = FSDP(sharding_strategy=FSDPType.ZERO3) if strategy == "fsdp" else strategy
    data = dist.group.WORLD if strategy in ("ddp", "fsdp") else None
    for make in (Net, llama):
        compare(make().cuda(), lambda m: strict(m, plugin), data, pipelined if strategy == "pp" else backward)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "tp", "pp"])
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_training(backend, ranks, strategy):
    assert set(launch(train_on_the_gpu, ranks, backend, strategy=strategy)) == {0}


def use_a_group_of(named, folder):
    dist.init_process_group(named, store=dist.HashStore(), rank=0, world_size=1)
    for strategy in ("ddp", "fsdp", "tp", "pp"):
        run = pipelined if strategy == "pp" else backward
        model = compare(Net(depth=1).cuda(), lambda m, strategy=strategy: strict(m, strategy), None, run)
    save_checkpoint(folder, model)
    load_checkpoint(folder, plain := Net(depth=1).cuda())
    assert_same_state(model, plain)
    carries_cpu_tensors = "cpu" in dist.get_backend_config()
    assert {p.is_cuda for p in strict(Net(depth=1), "fsdp").parameters()} == {not carries_cpu_tensors}
    assert not any(p.is_cuda for p in strict(Net(depth=1), "ddp").parameters())


@pytest.mark.parametrize("named", [None, "cuda:nccl", "cpu:gloo,cuda:nccl"])
def test_other_ways_to_name_the_back_end(named, tmp_path):
    assert launch(use_a_group_of, 1, None, named=named, folder=tmp_path) == [0]
