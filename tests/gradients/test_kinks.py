"""Gradients where a function has a kink or a tie. PyTorch's choices there have changed between its versions."""

import pytest
import torch
import torch.nn.functional as F

from checks import check

KINKED = {
    "clamp": lambda x, y: (x.clamp(0, 1), x.clamp(1, 1), x.clamp(1, 0), x.clamp(min=0), x.clamp(max=1)),
    "clamp by one bound": lambda x, y: (x.clamp_min(0), x.clamp_max(0), (x * 1).clamp_(-1, 1), x.clip(0, 3)),
    "clamp by tensors": lambda x, y: (x.clamp(y, y + 1), x.clamp_min(y), x.clamp_max(y)),
    "extrema": lambda x, y: (x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y), x.amax(0), x.max(), x.min(1)[0]),
    "relus": lambda x, y: (x.relu(), F.relu6(x), F.leaky_relu(x), F.elu(x, 2), F.celu(x), F.prelu(x, y[0, :1])),
    "hard": lambda x, y: (F.hardtanh(x), F.hardsigmoid(x), F.threshold(x, 1, 2)),
    "hardswish": lambda x, y: F.hardswish(x),
    "shrinking": lambda x, y: (F.hardshrink(x, 1), F.softshrink(x, 1), F.softplus(x, threshold=1), F.logsigmoid(x)),
    "magnitudes": lambda x, y: (x.abs(), x.copysign(y), x.norm(1, 0), x.norm(2, 1), F.normalize(x)),
    "losses": lambda x, y: (F.l1_loss(x, y), F.smooth_l1_loss(x, y), F.huber_loss(x, y)),
    "margins": lambda x, y: (F.margin_ranking_loss(x, y, y.detach().sign()), F.hinge_embedding_loss(x, y.detach())),
}


@pytest.mark.parametrize("name", KINKED)
def test_gradients_at_kinks_are_eagers(name, device):
    points = torch.tensor([-3.0, -1, 0, 1, 3, 6], device=device)
    x, y = (grid.clone().requires_grad_() for grid in torch.meshgrid(points, points, indexing="ij"))
    check(KINKED[name], x, y)
