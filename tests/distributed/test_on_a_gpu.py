import pytest
import torch
import torch.distributed as dist
from ranks import launch
from training import Net, backward, compare, llama, pipelined, strict

from checks import NO_GPU
from fulmen.distributed import FSDPType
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
