import pytest
import torch

from checks import NO_GPU


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="check all model variants and plugin pairs")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # PyTorch's test modules forbid this assignment once they are imported.
    torch._C._set_cudnn_allow_tf32(False)
