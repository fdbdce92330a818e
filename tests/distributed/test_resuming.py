import json
import os
import shutil
import signal
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import launch, on_ranks
from training import Net, adam, assert_same_state, backward, batch, pipelined, strict, train

from checks import assert_same
from fulmen.distributed import load_checkpoint, save_checkpoint
from fulmen.plugins import FSDP, TensorParallel

STORED = Path(__file__).parent / "version-1"


def distributed(strategy):
    """The model, the group that divides the batch, and how to run a step."""
    if strategy == "fsdp x tp":
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plugins = FSDP(process_group=mesh["dp"]), TensorParallel(process_group=mesh["tp"])
        return strict(Net(depth=2), *plugins), mesh["dp"].get_group(), backward
    model = strict(Net(depth=2), strategy)
    return (model, None, pipelined) if strategy == "pp" else (model, dist.group.WORLD, backward)


def uninterrupted(steps):
    torch.manual_seed(0)
    model = Net(depth=2)
    return model, train(model, adam(model), range(steps))


def continue_training(strategy, folder, start):
    torch.manual_seed(start)
    model, data, run = distributed(strategy)
    optimizer = adam(model)
    if start:
        optimizer.param_groups[0]["lr"] = 1
        assert load_checkpoint(folder, model, optimizer) == {"step": start}
    history = train(model, optimizer, range(start, start + 2), data, run)
    reference, expected = uninterrupted(start + 2)
    assert_same(history, expected[start:])
    assert_same_state(model, reference)
    save_checkpoint(folder, model, optimizer, extra={"step": start + 2})


def test_resuming_on_other_numbers_of_ranks_under_other_strategies(tmp_path):
    for i, (strategy, ranks) in enumerate([("fsdp", 2), ("fsdp x tp", 4), ("pp", 2), ("fsdp", 4), ("ddp", 2)]):
        assert set(launch(continue_training, ranks, strategy=strategy, folder=tmp_path, start=2 * i)) == {0}
    plain = Net(depth=2)
    load_checkpoint(tmp_path, plain)
    assert_same_state(plain, uninterrupted(10)[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fulmen-checkpoint.json", "shards-4"]


def die_while_saving(folder):
    model, data, _ = distributed("fsdp")
    optimizer = adam(model)
    train(model, optimizer, [0], data)
    save_checkpoint(folder, model, optimizer)
    train(model, optimizer, [1], data)
    if dist.get_rank() == 1:
        dcp.FileSystemWriter.write_data = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        save_checkpoint(folder, model, optimizer)


def die_while_training(strategy):
    model, data, run = distributed(strategy)
    train(model, adam(model), [0], data, run)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        run(model, batch(1))


die_while_saving.may_lose_ranks = die_while_training.may_lose_ranks = True


def test_a_rank_that_is_killed_while_saving_leaves_the_last_checkpoint_whole(tmp_path):
    assert launch(die_while_saving, 2, folder=tmp_path) == [0, -signal.SIGKILL]
    plain = Net(depth=2)
    load_checkpoint(tmp_path, plain, adam(plain))
    assert_same_state(plain, uninterrupted(1)[0])


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "pp"])
def test_a_killed_rank_fails_the_other(strategy):
    assert launch(die_while_training, 2, strategy=strategy) == [0, -signal.SIGKILL]


def test_a_checkpoint_of_the_first_version_loads():
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    assert load_checkpoint(STORED, model, optimizer) == {"step": 1}
    assert model.weight.tolist() == [[-0.25, 0.75, 1.75], [2.75, 3.75, 4.75]]
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [1, 1] and optimizer.param_groups[0]["lr"] == 0.25


def test_saving_over_the_first_version(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    model = torch.nn.Linear(3, 2)
    save_checkpoint(tmp_path, model, extra=2)
    assert load_checkpoint(tmp_path, model) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fulmen-checkpoint.json", "shards-1"]


def test_only_what_can_be_loaded_replaces_a_checkpoint(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=numpy.float64(0.25))
    save_checkpoint(tmp_path, model, optimizer)
    optimizer.param_groups[0]["output"] = tmp_path
    with pytest.raises(TypeError, match="the optimizer's state may hold only"):
        save_checkpoint(tmp_path, model, optimizer)
    resumed = torch.optim.SGD(model.parameters(), lr=1)
    load_checkpoint(tmp_path, model, resumed)
    assert resumed.param_groups[0]["lr"] == 0.25


@on_ranks(2)
def test_damage_to_one_ranks_file_stops_all(tmp_path):
    model, data, _ = distributed("fsdp")
    optimizer = adam(model)
    train(model, optimizer, [0], data)
    save_checkpoint(tmp_path, model, optimizer)
    if dist.get_rank() == 0:
        flip_a_bit("*/*.distcp", 0.5)(tmp_path)
    train(model, optimizer, [1], data)
    with pytest.raises(RuntimeError, match=r"__1_0\.distcp is damaged"):
        load_checkpoint(tmp_path, model, optimizer)
    reference, expected = uninterrupted(3)
    assert_same(train(model, optimizer, [2], data), expected[2:])
    assert_same_state(model, reference)


def truncate(folder):
    for path in folder.glob("*/*.distcp"):
        path.write_bytes(path.read_bytes()[:-2000])


def flip_a_bit(pattern, place):
    def damage(folder):
        path = sorted(folder.glob(pattern))[-1]
        data = bytearray(path.read_bytes())
        data[int(place * (len(data) - 1))] ^= 1
        path.write_bytes(data)

    return damage


def from_the_future(folder):
    (folder / "fulmen-checkpoint.json").write_text(json.dumps({"version": 3, "generation": 0}))


@pytest.mark.parametrize(
    ("damage", "make", "message"),
    [
        (truncate, Net, "could not be used"),
        (lambda folder: next(folder.glob("*/.metadata")).write_text("?"), Net, "could not be used"),
        (lambda folder: (folder / "fulmen-checkpoint.json").write_text("["), Net, "damaged"),
        *((flip_a_bit("*/*.distcp", place), Net, "distcp is damaged") for place in (0, 0.3, 0.6, 1)),
        (flip_a_bit("*/.metadata", 0.5), Net, "metadata is damaged"),
        (lambda folder: next(folder.glob("*/*.distcp")).unlink(), Net, "No such file"),
        (
            lambda folder: (folder / "fulmen-checkpoint.json").write_text('{"version": 2, "generation": 0}'),
            Net,
            "damaged",
        ),
        (from_the_future, Net, "version 3"),
        (shutil.rmtree, Net, "no checkpoint"),
        (lambda folder: None, lambda: Net(width=9), "has the shape"),
        (lambda folder: None, lambda: Net(depth=3), "only in the checkpoint"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(tmp_path, damage, make, message):
    save_checkpoint(tmp_path, Net())
    damage(tmp_path)
    model = make()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises((RuntimeError, ValueError, FileNotFoundError), match=message):
        load_checkpoint(tmp_path, model)
    assert_same(dict(model.state_dict()), before)
