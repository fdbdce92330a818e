"""The wide suite's forward passes: text embeddings, image classifiers and diffusion models."""

import torch

from benchmarks.workloads.cases import Case, Inference
from benchmarks.workloads.models import from_config
from benchmarks.workloads.wide.parts import classifier_and_images, padded_tokens


def embeddings(dtype: torch.dtype, small: bool) -> Case:
    inputs = padded_tokens(64, 256, small)
    sizes = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    return Inference(from_config("modernbert", "AutoModel", dtype, **sizes if small else {}).eval(), inputs)


def classifier(name: str, batch: int, dtype: torch.dtype, small: bool) -> Case:
    model, images = classifier_and_images(name, batch, small)
    return Inference(model.to(dtype).eval(), {"x": images.to(dtype)})


def flux(dtype: torch.dtype, small: bool) -> Case:
    from diffusers import FluxTransformer2DModel

    double_blocks, single_blocks, heads, patches, words = (1, 1, 1, 16, 8) if small else (2, 4, 24, 4096, 512)
    model = FluxTransformer2DModel(num_layers=double_blocks, num_single_layers=single_blocks, num_attention_heads=heads)
    inputs = {
        "hidden_states": torch.randn(1, patches, 64, dtype=dtype),
        "encoder_hidden_states": torch.randn(1, words, 4096, dtype=dtype),
        "pooled_projections": torch.randn(1, 768, dtype=dtype),
        "timestep": torch.full((1,), 0.5, dtype=dtype),
        "img_ids": torch.randint(64, (patches, 3)).to(dtype),
        "txt_ids": torch.zeros(words, 3, dtype=dtype),
        "return_dict": False,
    }
    return Inference(model.to(dtype).eval(), inputs)


def unet(dtype: torch.dtype, small: bool) -> Case:
    from diffusers import UNet2DConditionModel

    channels, blocks, side, text_width = ((32,) * 4, 1, 16, 32) if small else ((320, 640, 1280, 1280), 2, 64, 768)
    model = UNet2DConditionModel(block_out_channels=channels, layers_per_block=blocks, cross_attention_dim=text_width)
    inputs = {
        "sample": torch.randn(2, 4, side, side, dtype=dtype),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(2, 77, text_width, dtype=dtype),
        "return_dict": False,
    }
    return Inference(model.to(dtype).eval(), inputs)
