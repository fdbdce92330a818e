"""The wide suite's calls of `generate()`. Each makes 64 tokens, and leaves the choice of a cache to the backend."""

from typing import Any

import torch
from torch import nn

from benchmarks.workloads.cases import Case, Generation
from benchmarks.workloads.models import LLAMA_1B, LlamaShape, from_config
from benchmarks.workloads.wide.parts import decoder, qwen3_moe, tokens

IMAGE_TOKEN = 32000


def generation(model: nn.Module, small: bool, **inputs: Any) -> Case:
    count = 3 if small else 64
    return Generation(model.eval(), {"max_new_tokens": count, "min_new_tokens": count, **inputs})


def continuation(model: nn.Module, prompt: torch.Tensor, small: bool, do_sample: bool = False, **inputs: Any) -> Case:
    mask = torch.ones_like(prompt)
    return generation(model, small, input_ids=prompt, attention_mask=mask, do_sample=do_sample, **inputs)


def mixture_of_experts(dtype: torch.dtype, small: bool) -> Case:
    return continuation(qwen3_moe(4, dtype, small), tokens(1, 32, small), small)


def sampled(dtype: torch.dtype, small: bool) -> Case:
    sampling = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 0}
    return continuation(decoder(LLAMA_1B, dtype, small), tokens(1, 32, small), small, **sampling)


def large_batch(dtype: torch.dtype, small: bool) -> Case:
    return continuation(decoder(LLAMA_1B, dtype, small), tokens(64, 128, small), small)


def beams(dtype: torch.dtype, small: bool) -> Case:
    return continuation(decoder(LLAMA_1B, dtype, small), tokens(1, 32, small), small, num_beams=4)


def hybrid(dtype: torch.dtype, small: bool) -> Case:
    """Layers of linear attention, which carry a recurrent state, before one of full attention."""
    linear_layers, experts, chosen = (1, 8, 2) if small else (3, 64, 8)
    settings = {"num_experts": experts, "num_experts_per_tok": chosen}
    if small:
        settings |= {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
        settings |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        settings |= {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    kinds = ["linear_attention"] * linear_layers + ["full_attention"]
    model = decoder(LlamaShape(2048, 5120, 4, 16, 2, 32000), dtype, small, "qwen3_next", layer_types=kinds, **settings)
    return continuation(model, tokens(1, 32, small), small)


def whisper(dtype: torch.dtype, small: bool) -> Case:
    width, layers, heads, frames = (32, 1, 2, 40) if small else (768, 12, 12, 3000)
    stack = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    model = from_config(
        "whisper", "AutoModelForSpeechSeq2Seq", dtype, d_model=width, max_source_positions=frames // 2, **sizes
    )
    return generation(model, small, input_features=torch.randn(1, 80, frames, dtype=dtype))


def vision_language(dtype: torch.dtype, small: bool) -> Case:
    width, layers, heads = (64, 1, 4) if small else (2048, 16, 32)
    text = {"model_type": "llama", "hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    text |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4, "vocab_size": 32064, "pad_token_id": 0}
    width, layers, side = (48, 2, 32) if small else (768, 12, 224)
    vision = {"model_type": "clip_vision_model", "hidden_size": width, "intermediate_size": 4 * width}
    vision |= {"num_hidden_layers": layers, "image_size": side, "patch_size": 16}
    settings = {"text_config": text, "vision_config": vision, "image_token_index": IMAGE_TOKEN}
    model = from_config("llava", "AutoModelForImageTextToText", dtype, **settings)
    prompt = torch.cat([torch.full((1, (side // 16) ** 2), IMAGE_TOKEN), tokens(1, 32, small)], 1)
    return continuation(model, prompt, small, pixel_values=torch.randn(1, 3, side, side, dtype=dtype))
