import pytest
import torch

from checks import IS_HOPPER


@pytest.fixture(params=["wgmma", "mma"])
def path(request, monkeypatch):
    """Forces one of the two ways in which flash attention multiplies."""
    if request.param == "wgmma" and torch.cuda.is_available() and not IS_HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("FULMEN_TEMPLATES", f"flash_attention:{request.param}")
    return request.param
