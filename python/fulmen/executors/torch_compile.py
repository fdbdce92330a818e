"""The "torchcompile" executor, which hands regions to Inductor."""

from typing import Any

import torch

from fulmen._ops import primitives
from fulmen.core.symbol import BoundSymbol
from fulmen.extend._fusion import FusionExecutor, Region

__all__ = ["torch_compile_cat_ex", "torch_compile_ex"]

# These read values, or call autograd or torch.func.
_LEFT_OUT = ("check_index", "vjp", "composable_vjp", "jvp", "vmap", "overwrite", "gradients")


def _primitives_of(lines: list[BoundSymbol]) -> list[BoundSymbol]:
    return [leaf for line in lines for leaf in _primitives_of(line.subsymbols) or [line]]


class _TorchCompile(FusionExecutor):
    """Takes the primitives, and the ops that are made of them. Library calls stay between its regions."""

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        if bsym._op.callee is not None:
            return False
        if bsym.subsymbols:
            return all(map(self.can_fuse, bsym.subsymbols))
        return bsym.sym.is_prim and bsym.sym.name not in _LEFT_OUT

    def fuse(self, region: Region, fusion_counter: int) -> Any:
        is_symbolic = any(not isinstance(size, int) for x in (*region.inputs, *region.outputs) for size in x.shape)
        region.bound_symbols = _primitives_of(region.bound_symbols)
        function = region.python_callable()
        function.__globals__["prims"] = primitives  # Plain functions, which Dynamo can follow.
        return torch.compile(function, fullgraph=True, dynamic=is_symbolic or None)


torch_compile_ex: FusionExecutor = _TorchCompile("torchcompile")
torch_compile_cat_ex = torch_compile_ex
