"""The "torchcompile" executor, which hands regions to Inductor."""

from typing import Any

import torch

from fulmen.core.symbol import BoundSymbol
from fulmen.extend._fusion import FusionExecutor, Region

__all__ = ["torch_compile_cat_ex", "torch_compile_ex"]

# These read values, or call autograd or torch.func.
_LEFT_OUT = ("check_index", "vjp", "composable_vjp", "vmap", "overwrite", "gradients")


class _TorchCompile(FusionExecutor):
    """Takes the primitives. Library calls stay between its regions."""

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        return bsym.sym.is_prim and bsym.sym.name not in _LEFT_OUT and bsym._op.callee is None

    def fuse(self, region: Region, fusion_counter: int) -> Any:
        is_symbolic = any(not isinstance(size, int) for x in (*region.inputs, *region.outputs) for size in x.shape)
        return torch.compile(region.python_callable(), fullgraph=True, dynamic=is_symbolic or None)


torch_compile_ex = _TorchCompile("torchcompile")
torch_compile_cat_ex = torch_compile_ex
