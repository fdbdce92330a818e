"""What the tests of the matmul templates share."""

import re

from gpu_kernels import cuda_kernels


def templates_used(compiled, device):
    """For each CUDA kernel of its last call, the matmul template that made it, or None."""
    found = (re.search(r"([a-z]+)(_packed)?_matmul", name) for name in cuda_kernels(compiled, device))
    return [match and f"{match[1]}_matmul" for match in found]
