"""The wide suite's models that come from no library."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention


def distance_penalty(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return score - (query - key) * 0.01 * (head + 1)


class WindowedAttention(nn.Module):
    """Causal attention over the last quarter of the length, with a penalty that grows with the distance."""

    HEAD_SIZE = 64

    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.project_in = nn.Linear(width, 3 * width)
        self.project_out = nn.Linear(width, width)

        def in_window(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (query >= key) & (query - key < length // 4)

        self.window = create_block_mask(in_window, None, None, length, length, device=torch.get_default_device())

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = self.project_in(x).unflatten(-1, (3, -1, self.HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        heads = flex_attention(queries, keys, values, score_mod=distance_penalty, block_mask=self.window)
        return self.project_out(heads.transpose(1, 2).flatten(2))


class GraphNetwork(nn.Module):
    """In each of three layers, a node adds up weighted messages from its neighbours."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, features: Tensor, sources: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        for layer in self.layers:
            features = layer(features)
            received = torch.zeros_like(features).index_add_(0, targets, features[sources] * weights[:, None])
            features = functional.relu(features + received)
        return features


class RadianceField(nn.Module):
    """NeRF: a narrow network gives each point a colour and a density, which are blended along its ray."""

    OCTAVES, WIDTH, STEP = 10, 64, 0.05

    def __init__(self) -> None:
        super().__init__()
        widths = [2 * 3 * self.OCTAVES] + [self.WIDTH] * 5
        hidden = [layer for sizes in itertools.pairwise(widths) for layer in (nn.Linear(*sizes), nn.ReLU())]
        self.network = nn.Sequential(*hidden, nn.Linear(self.WIDTH, 4))

    def forward(self, points: Tensor) -> Tensor:
        phases = (points[..., None] * 2 ** torch.arange(self.OCTAVES, device=points.device)).flatten(-2)
        colour, density = self.network(torch.cat([phases.sin(), phases.cos()], -1)).float().split([3, 1], -1)
        thickness = functional.softplus(density) * self.STEP
        emitted = colour.sigmoid() * (1 - (-thickness).exp())
        transmittance = (thickness - thickness.cumsum(1)).exp()
        return (emitted * transmittance).sum(1)
