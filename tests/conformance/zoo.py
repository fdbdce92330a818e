"""Tiny, randomly initialised real architectures.

ZOO[name]() gives (model, args, kwargs), and ZOO[name].inputs() fresh (args, kwargs) of the same shapes.
"""

import copy
import importlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

B, T, V, D = 2, 8, 64, 32  # batch, sequence length, vocabulary, width
ZOO = {}
CHECKPOINTED = []  # The models that have `gradient_checkpointing_enable`.
RECURRENT = ("lstm", "gru")


def add(name, make_model, inputs):
    def build():
        return (make_model(), *inputs())

    build.inputs = inputs
    ZOO[name] = build


def need(module, name):
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        pytest.skip(f"no {module}.{name}")


# inputs: every function returns (args, kwargs), with new values and padding on each call


def padding_mask(length=None, left=False):
    length = length or T
    mask = torch.ones(B, length, dtype=torch.long)
    mask[1, int(torch.randint(length // 2, length - 1, ())) :] = 0
    return mask.flip(1) if left else mask


def tokens(length=None):
    return torch.randint(3, V - 1, (B, length or T))


def text(left=False):
    mask = padding_mask(left=left)
    ids = tokens() * mask
    return (), {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def text_classes():
    return (), {**text()[1], "labels": torch.randint(2, (B,))}


def text_pairs():
    return (), {**text()[1], "labels": tokens(5)}


def pixels():
    return (), {"pixel_values": torch.randn(B, 3, 32, 32), "labels": torch.randint(2, (B,))}


def captioned_pixels():
    mask = padding_mask()
    ids = (tokens() * mask).scatter(1, mask.sum(1, keepdim=True) - 1, V - 1)  # V - 1 ends the text
    return (), {
        "input_ids": ids,
        "attention_mask": mask,
        "pixel_values": torch.randn(B, 3, 32, 32),
        "return_loss": True,
    }


def spectrogram():
    return (), {"input_features": torch.randn(B, 8, 16), "labels": tokens(5)}


def waveform():
    return (), {"input_values": torch.randn(B, 200), "attention_mask": padding_mask(200), "labels": tokens(3)}


def image(size=32):
    return lambda: ((torch.randn(B, 3, size, size),), {})


def sequence():
    return (torch.randn(B, T, D),), {}


# transformers


def hf(name, cls, inputs, base, **overrides):
    def make():
        model_cls = need("transformers", cls)
        return model_cls(model_cls.config_class(**copy.deepcopy({**base, **overrides})))

    add(name, make, inputs)
    CHECKPOINTED.append(name)


IDS = {"vocab_size": V, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CORE = {"hidden_size": D, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
ENC = dict(CORE, **IDS, max_position_embeddings=64)
DEC = dict(ENC, num_key_value_heads=2)
VIS = dict(CORE, image_size=32, patch_size=8)
S2S = dict(
    IDS,
    d_model=D,
    encoder_layers=1,
    decoder_layers=1,
    encoder_attention_heads=4,
    decoder_attention_heads=4,
    encoder_ffn_dim=48,
    decoder_ffn_dim=48,
    decoder_start_token_id=1,
)

hf("llama", "LlamaForCausalLM", text, DEC, num_hidden_layers=2)
hf("mistral", "MistralForCausalLM", lambda: text(left=True), DEC, sliding_window=4)
hf("qwen2", "Qwen2ForCausalLM", lambda: text(left=True), DEC, tie_word_embeddings=True)
hf("qwen3", "Qwen3ForCausalLM", text, DEC, head_dim=8)
hf("gemma2", "Gemma2ForCausalLM", text, DEC, head_dim=8, sliding_window=4, num_hidden_layers=2)
hf("falcon", "FalconForCausalLM", text, IDS, hidden_size=D, num_hidden_layers=1, num_attention_heads=4)
hf("gpt2", "GPT2LMHeadModel", text, IDS, n_embd=D, n_layer=1, n_head=4, n_positions=64)
hf("gpt_neox", "GPTNeoXForCausalLM", text, ENC)
hf("phi3", "Phi3ForCausalLM", text, DEC)
hf("opt", "OPTForCausalLM", text, IDS, hidden_size=D, ffn_dim=48, num_hidden_layers=1, num_attention_heads=4)
hf("bloom", "BloomForCausalLM", lambda: text(left=True), IDS, hidden_size=D, n_layer=1, n_head=4)
hf("mixtral", "MixtralForCausalLM", text, DEC, num_local_experts=4, num_experts_per_tok=2)
hf(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    text,
    DEC,
    head_dim=8,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
)
hf(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    text,
    DEC,
    num_key_value_heads=4,
    first_k_dense_replace=0,
    n_routed_experts=4,
    num_experts_per_tok=2,
    n_group=2,
    topk_group=1,
    moe_intermediate_size=16,
    q_lora_rank=16,
    kv_lora_rank=16,
    qk_rope_head_dim=4,
    qk_nope_head_dim=8,
    v_head_dim=8,
)
hf("mamba", "MambaForCausalLM", lambda: text(left=True), IDS, hidden_size=D, state_size=4, num_hidden_layers=1)
hf("bert", "BertForMaskedLM", text, ENC)
hf("roberta", "RobertaForSequenceClassification", text_classes, ENC)
hf(
    "deberta_v2",
    "DebertaV2ForSequenceClassification",
    text_classes,
    ENC,
    pooler_hidden_size=D,
    relative_attention=True,
    position_buckets=8,
    pos_att_type=["p2c", "c2p"],
)
hf(
    "modernbert",
    "ModernBertForMaskedLM",
    text,
    ENC,
    num_hidden_layers=2,
    local_attention=8,
    cls_token_id=1,
    sep_token_id=2,
)  # a narrower window masks whole rows, where SDPA kernels disagree
hf(
    "t5",
    "T5ForConditionalGeneration",
    text_pairs,
    IDS,
    d_model=D,
    d_kv=8,
    d_ff=48,
    num_layers=1,
    num_heads=4,
    decoder_start_token_id=0,
)
hf("bart", "BartForConditionalGeneration", text_pairs, S2S, max_position_embeddings=64)
hf(
    "whisper",
    "WhisperForConditionalGeneration",
    spectrogram,
    S2S,
    num_mel_bins=8,
    max_source_positions=8,
    max_target_positions=16,
)
hf(
    "wav2vec2",
    "Wav2Vec2ForCTC",
    waveform,
    dict(CORE, **IDS),
    conv_dim=(8, 8),
    conv_stride=(4, 2),
    conv_kernel=(8, 3),
    num_conv_pos_embeddings=4,
    num_conv_pos_embedding_groups=2,
    ctc_loss_reduction="mean",
)
hf("vit", "ViTForImageClassification", pixels, VIS)
hf(
    "swin",
    "SwinForImageClassification",
    pixels,
    {},
    image_size=32,
    patch_size=4,
    embed_dim=16,
    depths=[2, 1],
    num_heads=[2, 4],
    window_size=4,
)
hf(
    "clip",
    "CLIPModel",
    captioned_pixels,
    {},
    text_config=dict(ENC, eos_token_id=V - 1),
    vision_config=VIS,
    projection_dim=16,
)
hf(
    "convnext",
    "ConvNextForImageClassification",
    pixels,
    {},
    num_stages=2,
    hidden_sizes=[8, 16],
    depths=[1, 1],
    layer_scale_init_value=0.5,
)
hf(
    "dinov2",
    "Dinov2ForImageClassification",
    pixels,
    {},
    hidden_size=D,
    num_hidden_layers=1,
    num_attention_heads=4,
    image_size=48,
    patch_size=8,
)  # 48 != 32: position embeddings are resampled


# torchvision


def tv(name, cls, size=32, **kwargs):
    def make():
        model = need("torchvision.models", cls)(num_classes=10, **kwargs)
        for m in model.modules():
            if isinstance(m, nn.BatchNorm2d):
                m.momentum = 1.0
            if isinstance(m, nn.Linear) and not m.weight.any():  # a zero head would hide every gradient
                m.reset_parameters()
        with torch.no_grad():  # real running statistics, or activations vanish with depth in eval mode
            model.train()(torch.randn(16, 3, size, size))
        return model

    add(name, make, image(size))


tv("resnet18", "resnet18")
tv("mobilenet_v3_small", "mobilenet_v3_small", width_mult=0.5)
tv("efficientnet_b0", "efficientnet_b0")
tv("tv_vit", "VisionTransformer", image_size=32, patch_size=8, num_layers=1, num_heads=4, hidden_dim=D, mlp_dim=48)
tv("densenet", "DenseNet", growth_rate=4, block_config=(2, 2), num_init_features=8)


# torch.nn


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.item = nn.EmbeddingBag(V, D, mode="mean"), nn.Embedding(V, D)
        self.head = nn.Sequential(nn.Linear(3 * D, D), nn.PReLU(), nn.Linear(D, 1))

    def forward(self, history, offsets, item, clicked):
        u, v = self.history(history, offsets), self.item(item)
        score = self.head(torch.cat([u, v, u * v], -1)).squeeze(-1)
        return F.binary_cross_entropy_with_logits(score, clicked), score


class UNet(nn.Module):
    def __init__(self, c=8):
        super().__init__()

        def block(i, o):
            return nn.Sequential(nn.Conv2d(i, o, 3, padding=1), nn.GroupNorm(2, o), nn.SiLU())

        self.down1, self.down2, self.middle = block(3, c), block(c, c), block(c, 2 * c)
        self.up2, self.merge2 = nn.ConvTranspose2d(2 * c, c, 2, 2), block(2 * c, c)
        self.merge1, self.head = block(2 * c, c), nn.Conv2d(c, 2, 1)

    def forward(self, x):
        a = self.down1(x)
        b = self.down2(F.max_pool2d(a, 2))
        x = self.merge2(torch.cat([self.up2(self.middle(F.avg_pool2d(b, 2))), b], 1))
        return self.head(self.merge1(torch.cat([F.interpolate(x, scale_factor=2, mode="bilinear"), a], 1)))


def translation():
    pad, future = padding_mask() == 0, torch.ones(5, 5, dtype=torch.bool).triu(1)
    masks = {"tgt_mask": future, "src_key_padding_mask": pad, "memory_key_padding_mask": pad}
    return (torch.randn(B, T, D), torch.randn(B, 5, D)), masks


def clicks():
    offsets = torch.tensor([0, *sorted(torch.randint(1, 9, (B - 1,)).tolist())])
    return (torch.randint(V, (10,)), offsets, torch.randint(V, (B,)), torch.rand(B).round()), {}


add("nn_transformer", lambda: nn.Transformer(D, 4, 1, 1, 48, batch_first=True), translation)
add("lstm", lambda: nn.LSTM(D, 16, num_layers=2, bidirectional=True, batch_first=True), sequence)
add("gru", lambda: nn.GRU(D, 16, batch_first=True), sequence)
add("recommender", Recommender, clicks)
add("unet", UNet, image(16))
