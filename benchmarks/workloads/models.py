"""Builds each workload's model and inputs on the default device, with random weights.

transformers and torchvision are imported where they are used, since each takes seconds to load.
"""

from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads.cases import Case, Generation, Inference, Stream, Training


class LlamaShape(NamedTuple):
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = False

    def shrunk(self) -> "LlamaShape":
        """A tiny model that keeps the grouping of heads and the tying of weights."""
        return LlamaShape(64, 176, 2, 4, max(4 * self.kv_heads // self.heads, 1), 256, self.tied)


LLAMA_1B = LlamaShape(2048, 8192, 16, 32, 8, 128256, tied=True)
LLAMA_7B = LlamaShape(4096, 11008, 32, 32, 32, 32000)
LLAMA_8B = LlamaShape(4096, 14336, 32, 32, 8, 128256)
QWEN_1_5B = LlamaShape(1536, 8960, 28, 12, 2, 151936, tied=True)
LLAMA_NARROW = LlamaShape(64, 176, 8, 4, 4, 1024)
LLAMA_SHALLOW = LlamaShape(256, 688, 4, 4, 4, 1024)


def from_config(family: str, task: str, dtype: torch.dtype, **settings: Any) -> nn.Module:
    """`task` names one of transformers' auto classes."""
    import transformers

    return getattr(transformers, task).from_config(transformers.AutoConfig.for_model(family, **settings), dtype=dtype)


def llama(shape: LlamaShape, dtype: torch.dtype, small: bool, family: str = "llama", **settings: Any) -> nn.Module:
    shape = shape.shrunk() if small else shape
    defaults = {"max_position_embeddings": 8192, "eos_token_id": None}  # Generation never stops early.
    return from_config(
        family,
        "AutoModelForCausalLM",
        dtype,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        **defaults | settings,
    )


def generation(model: nn.Module, batch: int, length: int, small: bool) -> Case:
    prompt = torch.randint(model.config.vocab_size, (batch, min(length, 32) if small else length))
    inputs = {
        "input_ids": prompt,
        "attention_mask": torch.ones_like(prompt),
        "max_new_tokens": 4 if small else 100,
        "do_sample": False,
        "cache_implementation": "static",
        "disable_compile": True,  # Or transformers calls torch.compile by itself.
    }
    return Generation(model.eval(), inputs)


def llama_generation(
    shape: LlamaShape, dtype: torch.dtype, small: bool, family: str = "llama", batch: int = 1, length: int = 8
) -> Case:
    return generation(llama(shape, dtype, small, family), batch, length, small)


def gpt2_generation(dtype: torch.dtype, small: bool) -> Case:
    from transformers import AutoModelForCausalLM, GPT2Config

    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 256} if small else {}
    config = GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    return generation(AutoModelForCausalLM.from_config(config, dtype=dtype), 1, 8, small)


def llama_training(shape: LlamaShape, batch: int, length: int, dtype: torch.dtype, small: bool, **changes: int) -> Case:
    model = llama(shape._replace(**changes), dtype, small).train()
    tokens = torch.randint(model.config.vocab_size, (batch, 16 if small else length))
    return Training(model, {"input_ids": tokens, "labels": tokens, "use_cache": False})


def llama_prompt(shape: LlamaShape, length: int, dtype: torch.dtype, small: bool) -> Case:
    model = llama(shape, dtype, small).eval()
    prompt = torch.randint(model.config.vocab_size, (1, 32 if small else length))
    return Inference(model, {"input_ids": prompt, "use_cache": False, "logits_to_keep": 1})


def llama_latency(dtype: torch.dtype, small: bool) -> Case:
    model = llama(LLAMA_NARROW, dtype, small).eval()
    return Inference(model, {"input_ids": torch.randint(model.config.vocab_size, (1, 8)), "use_cache": False})


def bert(dtype: torch.dtype, small: bool) -> Case:
    from transformers import AutoModelForMaskedLM, BertConfig

    hidden, layers, heads, vocabulary, length = (64, 2, 4, 256, 16) if small else (1024, 24, 16, 30522, 128)
    config = BertConfig(
        hidden_size=hidden,
        intermediate_size=4 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        vocab_size=vocabulary,
    )
    model = AutoModelForMaskedLM.from_config(config, dtype=dtype).eval()
    # With some padding, since transformers drops a mask that hides nothing.
    mask = (torch.arange(length) < length * 7 // 8).long().unsqueeze(0)
    return Inference(model, {"input_ids": torch.randint(vocabulary, (1, length)), "attention_mask": mask})


def bert_stream(dtype: torch.dtype, small: bool) -> Case:
    """Batches of 8 texts, each padded to a multiple of 8 tokens."""
    model = bert(dtype, small).model
    batches = []
    for length in (8 * torch.randint(2, 33, (4 if small else 100,))).tolist():
        mask = (torch.arange(length) < torch.randint(length // 2, length, (8, 1))).long()
        mask[0] = 1
        batches.append({"input_ids": torch.randint(model.config.vocab_size, mask.shape), "attention_mask": mask})
    return Stream(model, {"batches": batches})


def vit(dtype: torch.dtype, small: bool) -> Case:
    from torchvision.models import VisionTransformer, vit_b_16

    if small:
        model = VisionTransformer(image_size=32, patch_size=16, num_layers=2, num_heads=4, hidden_dim=64, mlp_dim=256)
    else:
        model = vit_b_16()
    model.heads.head.reset_parameters()  # It starts at zero, which would hide every error.
    images = torch.randn(2 if small else 128, 3, model.image_size, model.image_size, dtype=dtype)
    return Inference(model.to(dtype).eval(), {"x": images})


def mlp(dtype: torch.dtype, small: bool) -> Case:
    width = 32 if small else 2048
    model = nn.Sequential(nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, 64))
    return Inference(model.to(dtype).eval(), {"input": torch.randn(64, width, dtype=dtype)})


def tiny_add(dtype: torch.dtype, small: bool) -> Case:
    def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b

    return Inference(add, {name: torch.randn(8, dtype=dtype) for name in "ab"})


def fusion(dtype: torch.dtype, small: bool) -> Case:
    def gate_norm_softmax(x: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
        y = x + functional.silu(g) * x
        y = y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-6)
        return y.softmax(-1)

    size = (16, 64) if small else (2048, 1024)
    return Inference(gate_norm_softmax, {name: torch.randn(size, dtype=dtype) for name in "xg"})


def per_sample_gradients(dtype: torch.dtype, small: bool) -> Case:
    """The step of differentially private training: each example's gradient is clipped before they are summed."""
    width, batch = (16, 4) if small else (256, 128)
    blocks = [layer for _ in range(3) for layer in (nn.Linear(width, width), nn.LayerNorm(width), nn.GELU())]
    model = nn.Sequential(*blocks, nn.Linear(width, 10)).to(dtype)

    def loss(parameters: dict[str, torch.Tensor], x: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(torch.func.functional_call(model, parameters, (x,)), label)

    def clipped_sum(parameters: dict[str, torch.Tensor], x: torch.Tensor, labels: torch.Tensor) -> object:
        each = torch.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, x, labels)
        squares = torch.stack([gradient.square().flatten(1).sum(1) for gradient in each.values()])
        scales = squares.sum(0).rsqrt().clamp(max=1)
        return {name: (gradient.movedim(0, -1) * scales).sum(-1) for name, gradient in each.items()}

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    x, labels = torch.randn(batch, width, dtype=dtype), torch.randint(10, (batch,))
    return Inference(clipped_sum, {"parameters": parameters, "x": x, "labels": labels})
