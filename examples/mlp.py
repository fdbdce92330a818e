"""A two-layer perceptron in fp32."""

import torch
from torch import nn

import fulmen
from agreement import relative_error
from common import DEVICE, summarize

torch.manual_seed(0)
with DEVICE:
    model = nn.Sequential(nn.Linear(2048, 4096), nn.ReLU(), nn.Linear(4096, 64))
    x = torch.randn(64, 2048)

compiled = fulmen.compile(model, fullgraph=True)
actual, expected = compiled(x), model(x)

torch.testing.assert_close(actual, expected)
print(fulmen.last_traces(compiled)[-1])
summarize("MLP", compiled, relative_error(actual, expected))
