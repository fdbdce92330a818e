"""torchvision's ViT-B/16 with random weights."""

import torch
from torchvision.models import vit_b_16

import fulmen
from agreement import check_agreement
from common import DEVICE, DTYPE, ON_GPU, TOLERANCE, summarize

batch, side = (128, 224) if ON_GPU else (2, 32)
torch.manual_seed(0)
with DEVICE:
    model = vit_b_16(image_size=side).to(DTYPE).eval()
    images = torch.randn(batch, 3, side, side, dtype=DTYPE)
# torchvision starts the head at zero, and then any two programs would agree.
model.heads.head.reset_parameters()

compiled = fulmen.compile(model, fullgraph=True)
with torch.no_grad():
    error = check_agreement({"logits": compiled(images)}, {"logits": model(images)}, TOLERANCE)
summarize("ViT-B/16", compiled, error)
