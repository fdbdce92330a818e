"""CUDA graphs, asked for as a transform."""

from fulmen.core.transform_common import Transform

__all__ = ["CUDAGraphTransform"]


class CUDAGraphTransform(Transform):
    """Equals `jit(cuda_graphs=True)`. The graphs of one callable always share a pool."""

    _asks_for_cuda_graphs = True

    def __init__(self, *, share_mem_pool: bool = False) -> None:
        self.share_mem_pool = share_mem_pool
