import pytest

from fulmen._precision import hardware


@pytest.fixture
def pretend(monkeypatch):
    """Has every device claim a compute capability. The CPU then runs the trace that such a GPU would get."""
    return lambda *capability: monkeypatch.setattr(hardware, "capability", lambda *device: capability)
