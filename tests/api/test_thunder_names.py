"""Names under which programs for Lightning Thunder look for things."""

import subprocess
import sys

import pytest
import torch

import fulmen
from checks import assert_same, check
from fulmen.core.recipe import Lookaside
from fulmen.transforms import ReplacePattern


def test_submodules_need_no_import_of_their_own():
    program = """
import sys
import fulmen as thunder
assert "fulmen.distributed" not in sys.modules and not hasattr(thunder, "nothing")
assert thunder.core.module.ThunderModule is thunder.ThunderModule
assert thunder.core.dtypes.float32 is thunder.float32 and thunder.core.devices.Device is thunder.devices.Device
assert thunder.executors.apexex.apex_ex is thunder.executors.triton_crossentropy.triton_ex is thunder.nvfuser_executor
assert thunder.executors.cudnnex.cudnn_ex is thunder.cudnn_executor
assert thunder.executors.sdpaex.sdpa_ex is thunder.sdpa_executor
assert thunder.executors.get_torch_executor() is thunder.pytorch_executor
assert thunder.executors.get_nvfuser_executor() is thunder.nvfuser_executor
assert thunder.transforms.constant_folding.ConstantFolding is thunder.transforms.ConstantFolding
assert thunder.core.dtypes.to_torch_dtype(thunder.float32) is thunder.float32
thunder.core.proxies.AnyProxy, thunder.DebugOptions(check_traces=2)
thunder.core.pytree.tree_map, thunder.executors.passes.del_last_used, thunder.distributed.FSDPType.ZERO3
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_options_that_have_nothing_to_set_are_accepted():
    check(torch.sin, torch.randn(3), nv_enable_linear=True, langctx=None, disable_torch_autograd=False, kernels=1)
    with pytest.raises(TypeError, match="no option 'fullgrahp'"):
        fulmen.jit(torch.sin, fullgrahp=True)


def test_the_cuda_graph_transform_sets_the_option():
    compiled = check(torch.sin, torch.randn(3), transforms=[fulmen.transforms.cudagraph.CUDAGraphTransform()])
    assert fulmen.compile_data(compiled).compile_options["cuda_graphs"] is True


@pytest.mark.parametrize(
    "options",
    [
        {"transforms": [ReplacePattern(lambda x: x.relu(), lambda x: x.tanh())]},
        {"lookasides": [Lookaside(torch.relu, lambda x: x.tanh())]},
    ],
)
def test_compiled_code_keeps_its_meaning_inside_other_compiled_code(options):
    inner, x = fulmen.jit(lambda x: torch.relu(x), **options), torch.randn(5)
    assert_same(fulmen.jit(inner, fullgraph=True)(x), x.tanh())
    with pytest.warns(fulmen.FallbackWarning, match="transforms.or.lookasides"):
        assert_same(fulmen.jit(lambda x: inner(x) + x.relu())(x), x.tanh() + x.relu())
