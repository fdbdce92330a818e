"""The models and inputs that several workloads of the wide suite share."""

from typing import Any

import torch
from torch import nn

from benchmarks.workloads.models import LlamaShape, llama

# The arguments of timm.create_model for a tiny model of each kind.
SMALL_IMAGE_SIDE = 64
SMALL_CLASSIFIERS: dict[str, dict[str, Any]] = {
    "resnet50": {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16)},
    "convnext_tiny": {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)},
    "swin_tiny_patch4_window7_224": {
        "depths": (2, 1),
        "embed_dim": 24,
        "num_heads": (3, 6),
        "window_size": 4,
        "img_size": SMALL_IMAGE_SIDE,
    },
    "vit_base_patch16_224": {"depth": 1, "embed_dim": 48, "num_heads": 3, "img_size": SMALL_IMAGE_SIDE},
    "efficientnet_b0": {"model_name": "test_efficientnet"},
}


def decoder(shape: LlamaShape, dtype: torch.dtype, small: bool, family: str = "llama", **settings: Any) -> nn.Module:
    special_tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return llama(shape, dtype, small, family, max_position_embeddings=32768, **special_tokens, **settings)


def qwen3_moe(layers: int, dtype: torch.dtype, small: bool) -> nn.Module:
    head, experts, chosen, width = (16, 8, 2, 32) if small else (128, 128, 8, 768)
    settings = {"head_dim": head, "num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": width}
    return decoder(LlamaShape(2048, 6144, layers, 32, 4, 32000), dtype, small, "qwen3_moe", **settings)


def tokens(batch: int, length: int, small: bool) -> torch.Tensor:
    """None of them is a special token."""
    return torch.randint(3, 256, (min(batch, 2), 16)) if small else torch.randint(3, 1000, (batch, length))


def padded_tokens(batch: int, length: int, small: bool) -> dict[str, torch.Tensor]:
    """The rows' lengths fall evenly from the whole to a half."""
    ids = tokens(batch, length, small)
    batch, length = ids.shape
    mask = torch.arange(length) < torch.linspace(length, length // 2, batch).unsqueeze(1)
    return {"input_ids": ids, "attention_mask": mask.long()}


def classifier_and_images(name: str, batch: int, small: bool) -> tuple[nn.Module, torch.Tensor]:
    """One of timm's models, in float32 with channels last."""
    import timm

    model = timm.create_model(**{"model_name": name} | (SMALL_CLASSIFIERS[name] if small else {}))
    batch, side = (2, SMALL_IMAGE_SIDE) if small else (batch, 224)
    images = torch.randn(batch, 3, side, side)
    return model.to(memory_format=torch.channels_last), images.contiguous(memory_format=torch.channels_last)
