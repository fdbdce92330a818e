"""Generated kernels do the job of nvFuser."""

from fulmen._executors import cuda_fusion as ex

__all__ = ["ex"]
