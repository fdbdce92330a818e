import pytest
import torch

from checks import NO_GPU


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="check all model variants and plugin pairs")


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
