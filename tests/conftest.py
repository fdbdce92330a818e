import collections
import random

import pytest
import torch

from checks import NO_GPU
from fulmen._generation import progress, workspace


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="check all model variants and plugin pairs")
    parser.addoption("--sample", metavar="SEED", help="run a fifth of each test's cases, and at least one")


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("--sample")) is None:
        return
    cases, left_out = collections.defaultdict(list), set()
    for item in items:
        if not any(mark.args[0] for mark in item.iter_markers("skipif")):
            cases[item.nodeid.partition("[")[0]].append(item)
    for name, every in cases.items():
        random.Random(seed + name).shuffle(every)
        left_out.update(every[max(1, len(every) // 5) :])
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


@pytest.fixture
def library_products(monkeypatch):
    """For tests that watch the library's matrix products, which some machines leave to a kernel of Fulmen's."""
    monkeypatch.setenv("FULMEN_CPU_PRODUCTS", "torch")
    monkeypatch.setenv("FULMEN_GPU_MATMUL", "torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # PyTorch's test modules forbid this assignment once they are imported.
    torch._C._set_cudnn_allow_tf32(False)


@pytest.fixture
def runs_ahead(monkeypatch):
    """Makes `generate` on the CPU learn of the end late, as it does on a GPU."""
    monkeypatch.setitem(progress.STEPS_AHEAD, "cpu", 1)


@pytest.fixture
def small_buffers(monkeypatch):
    """Makes `generate` outgrow its buffers every few tokens."""
    monkeypatch.setattr(workspace, "_ROOM", {"cpu": 2, "cuda": 2})
    monkeypatch.setattr(workspace, "_LEAST_CAPACITY", 8)
