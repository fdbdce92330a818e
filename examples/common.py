"""What the examples share: full size in bf16 on a GPU, small in fp32 on the CPU, and the closing summary."""

import torch

import fulmen
from agreement import TOLERANCES

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
TOLERANCE = TOLERANCES[DTYPE]


def summarize(title: str, compiled: object, error: float) -> None:
    fusions = fulmen.examine.get_fusions(fulmen.last_traces(compiled)[-1])
    assert fusions, "the last trace has no fused kernel"
    print(f"{title} on {DEVICE}: matches eager (relative error {error:.2g}); fused kernels: {len(fusions)}")
