"""The smallest program: `a + b` on integer tensors."""

import torch

import fulmen
from agreement import relative_error
from common import DEVICE, summarize


def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a + b


a, b = torch.randint(1, 100, (2, 4, 4), device=DEVICE)
compiled = fulmen.jit(add, fullgraph=True)
result = compiled(a, b)

torch.testing.assert_close(result, a + b)
print(fulmen.last_traces(compiled)[-1])
summarize("a + b", compiled, relative_error(result, a + b))
