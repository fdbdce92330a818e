"""Generated kernels do the job of Thunder's cross-entropy in Triton."""

from fulmen._executors import cuda_fusion as triton_ex

__all__ = ["triton_ex"]
