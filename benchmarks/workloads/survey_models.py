"""Models that nothing was tuned on, for `benchmarks.survey`. Each gives one tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.workloads.models import from_config
from benchmarks.workloads.wide.parts import padded_tokens


class FirstResult(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        first: Tensor = tree_leaves(self.model(*arguments, **keywords))[0]
        return first.relu()  # The loss is a mean square, which a final norm would make constant.


Built = tuple[nn.Module, dict[str, Any]]


def called_with(model: nn.Module, *arguments: Any, **keywords: Any) -> Built:
    return FirstResult(model), {"arguments": arguments, "keywords": keywords}


def images(batch: int, side: int, small: bool, channels: int = 3) -> Tensor:
    return torch.randn(2, channels, 64, 64) if small else torch.randn(batch, channels, side, side)


def from_timm(name: str, small: bool, has_fixed_size: bool = False) -> Built:
    import timm

    model = timm.create_model(name, num_classes=0, **{"img_size": 64} if small and has_fixed_size else {})
    return called_with(model, images(64, 224, small))


def from_torchvision(name: str, make_input: Callable[[bool], Tensor], small: bool, **options: Any) -> Built:
    from torchvision.models import get_model

    return called_with(get_model(name, **options), make_input(small))


def clips(small: bool) -> Tensor:
    return torch.randn(2, 3, 4, 32, 32) if small else torch.randn(8, 3, 16, 112, 112)


def on_text(family: str, small: bool, **options: Any) -> Built:
    model = from_config(
        family, "AutoModel", torch.float32, num_hidden_layers=1 if small else 6, vocab_size=1000, **options
    )
    return called_with(model, **padded_tokens(32, 256, small))


def wav2vec2(small: bool) -> Built:
    options = {"num_hidden_layers": 1 if small else 6, "layerdrop": 0.0, "mask_time_prob": 0.0}
    sound = torch.randn(2, 2000) if small else torch.randn(16, 80000)
    return called_with(from_config("wav2vec2", "AutoModel", torch.float32, **options), sound)


def segformer(small: bool) -> Built:
    model = from_config("segformer", "AutoModelForSemanticSegmentation", torch.float32)
    return called_with(model, images(16, 512, small))


def image_decoder(small: bool) -> Built:
    from diffusers.models.autoencoders.vae import Decoder

    channels = (32, 64) if small else (128, 256, 512, 512)
    blocks = ("UpDecoderBlock2D",) * len(channels)
    model = Decoder(4, 3, blocks, channels, layers_per_block=1 if small else 2)
    return called_with(model, torch.randn(1, 4, 16, 16) if small else torch.randn(1, 4, 64, 64))


def diffusion_transformer(small: bool) -> Built:
    from diffusers import DiTTransformer2DModel

    batch, layers, heads = (2, 1, 2) if small else (32, 7, 16)
    model = DiTTransformer2DModel(num_attention_heads=heads, num_layers=layers)
    return called_with(model, torch.randn(batch, 4, 32, 32), torch.arange(batch), torch.arange(batch))


def pixel_unet(small: bool) -> Built:
    from diffusers import UNet2DModel

    channels = (32,) * 4 if small else (128, 256, 256, 512)
    model = UNet2DModel(block_out_channels=channels, layers_per_block=1 if small else 2)
    return called_with(model, torch.randn(2, 3, 16, 16) if small else torch.randn(32, 3, 64, 64), torch.tensor(500))


CONVOLUTIONAL = "regnety_008 mobilenetv3_large_100 densenet121 resnext50_32x4d ghostnet_100 poolformer_s12 mobilevit_xs"
OF_FIXED_SIZE = "mixer_s16_224 cait_xxs24_224 eva02_tiny_patch14_224"
MODELS: dict[str, Callable[[bool], Built]] = {
    **{name: partial(from_timm, name) for name in CONVOLUTIONAL.split()},
    **{name: partial(from_timm, name, has_fixed_size=True) for name in OF_FIXED_SIZE.split()},
    "shufflenet": partial(from_torchvision, "shufflenet_v2_x1_0", partial(images, 64, 224)),
    "squeezenet": partial(from_torchvision, "squeezenet1_1", partial(images, 64, 224)),
    "lraspp": partial(from_torchvision, "lraspp_mobilenet_v3_large", partial(images, 8, 512), weights_backbone=None),
    "r3d": partial(from_torchvision, "r3d_18", clips),
    "albert": partial(on_text, "albert", hidden_size=768, num_attention_heads=12, intermediate_size=3072),
    "deberta": partial(on_text, "deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "convbert": partial(on_text, "convbert"),
    "wav2vec2": wav2vec2,
    "segformer": segformer,
    "image-decoder": image_decoder,
    "diffusion-transformer": diffusion_transformer,
    "pixel-unet": pixel_unet,
}
