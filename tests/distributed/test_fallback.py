"""Strategies around a layer that cannot be traced whole."""

import time
import warnings

import pytest
import torch.distributed as dist
from ranks import on_ranks
from training import Net, compare

import fulmen
from fulmen.distributed import FSDPType
from fulmen.plugins import FSDP


@pytest.mark.parametrize(
    ("strategy", "clocked_ranks"), [("ddp", (0, 1)), ("ddp", (1,)), ("ZERO2", (0, 1)), ("ZERO3", (0, 1))]
)
@on_ranks(2)
def test_training_matches_one_process(strategy, clocked_ranks):
    def read_clock(*_):
        time.time()

    model = Net()
    if dist.get_rank() in clocked_ranks:
        model.blocks[1].up.register_forward_hook(read_clock)
    plugin = strategy if strategy == "ddp" else FSDP(sharding_strategy=FSDPType[strategy])
    with warnings.catch_warnings(action="ignore", category=fulmen.FallbackWarning):
        compare(model, lambda model: fulmen.compile(model, plugins=[plugin]), dist.group.WORLD)
