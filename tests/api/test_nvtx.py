import os
import subprocess
import sys
from pathlib import Path

import pytest

from checks import NO_GPU

pytestmark = NO_GPU

PROGRAM = """
import sys

import torch

import fulmen

def fn(x):
    return torch.nn.functional.layer_norm(x.sin(), (8,))

uses_plugin = sys.argv[1] == "plugin"
compiled = fulmen.compile(fn, plugins="profile" if uses_plugin else None, fullgraph=True)
x = torch.randn(4, 8, device="cuda", requires_grad=True)
with torch.autograd.profiler.emit_nvtx(enabled=not uses_plugin):
    for _ in range(2):
        compiled(x).backward(x.detach())
"""


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    folders = pytest.importorskip("nvidia").__path__
    headers = [path.parent for folder in folders for path in Path(folder).glob("*/include/nvtx3")]
    if not headers:
        pytest.skip("needs the headers of nvidia-nvtx")
    library, source = tmp_path_factory.mktemp("nvtx") / "recorder.so", Path(__file__).with_name("nvtx_recorder.cpp")
    subprocess.run(
        [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-I", headers[0], source, "-o", library], check=True
    )
    return library


@pytest.mark.parametrize("way", ["emit_nvtx", "plugin"])
def test_a_capture_names_each_kernel_after_its_operations(way, recorder):
    environment = {**os.environ, "NVTX_INJECTION64_PATH": str(recorder)}
    events = subprocess.check_output([sys.executable, "-c", PROGRAM, way], env=environment, text=True).splitlines()
    names = [event.removeprefix("push ").partition(",")[0] for event in events if event != "pop"]
    assert [name for name in names if name.startswith("fulmen::")] == ["fulmen::sin+layer_norm"] * 4
    assert events.count("pop") == len(names)
