"""Generated kernels do the job of Apex's norms and cross-entropy."""

from fulmen._executors import cuda_fusion as apex_ex

__all__ = ["apex_ex"]
