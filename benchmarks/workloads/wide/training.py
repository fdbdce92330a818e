"""The wide suite's training steps: a loss and its backward pass, with no optimizer."""

import torch
from torch import nn

from benchmarks.workloads.cases import Case, Inference, Training
from benchmarks.workloads.models import LLAMA_1B, LlamaShape, from_config
from benchmarks.workloads.wide.modules import GraphNetwork, RadianceField, WindowedAttention
from benchmarks.workloads.wide.parts import classifier_and_images, decoder, padded_tokens, qwen3_moe, tokens

FOUR_LAYERS = LlamaShape(2048, 8192, 4, 32, 8, 32000)


def language_modelling(model: nn.Module, input_ids: torch.Tensor, **inputs: torch.Tensor) -> Case:
    return Training(model.train(), {"input_ids": input_ids, "labels": input_ids, "use_cache": False, **inputs})


def mixture_of_experts(dtype: torch.dtype, small: bool) -> Case:
    return language_modelling(qwen3_moe(2, dtype, small), tokens(2, 2048, small))


def padded(dtype: torch.dtype, small: bool) -> Case:
    return language_modelling(decoder(FOUR_LAYERS, dtype, small), **padded_tokens(4, 2048, small))


def packed(dtype: torch.dtype, small: bool) -> Case:
    """Eight documents share a row, and only their positions tell where each begins."""
    model, row = decoder(FOUR_LAYERS, dtype, small), tokens(1, 8192, small)
    return language_modelling(model, row, position_ids=torch.arange(row.shape[1] // 8).repeat(1, 8))


def softcap(dtype: torch.dtype, small: bool) -> Case:
    head, window = (16, 4) if small else (256, 1024)
    shape = LlamaShape(2304, 9216, 4, 8, 4, 32000, tied=True)
    model = decoder(shape, dtype, small, "gemma2", head_dim=head, sliding_window=window)
    model.set_attn_implementation("eager")  # transformers' default would leave out the cap on the scores.
    return language_modelling(model, tokens(1, 4096, small))


def lora(dtype: torch.dtype, small: bool) -> Case:
    from peft import LoraConfig, get_peft_model

    base = decoder(LLAMA_1B._replace(layers=8), dtype, small)
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    return language_modelling(model, tokens(2, 1024, small))


def mamba2(dtype: torch.dtype, small: bool) -> Case:
    heads, layers, vocabulary, chunk = (2, 1, 256, 8) if small else (24, 2, 32000, 64)
    sizes = {"hidden_size": 32 * heads, "num_heads": heads, "num_hidden_layers": layers, "vocab_size": vocabulary}
    model = from_config("mamba2", "AutoModelForCausalLM", dtype, n_groups=1, chunk_size=chunk, **sizes)
    return language_modelling(model, tokens(2, 1024, small))


def t5(dtype: torch.dtype, small: bool) -> Case:
    sizes = {"num_layers": 1, "d_model": 32, "d_kv": 8, "d_ff": 64, "vocab_size": 256} if small else {}
    settings = {"decoder_start_token_id": 0, "dropout_rate": 0.0}
    model = from_config("t5", "AutoModelForSeq2SeqLM", torch.float32, **settings, **sizes)
    inputs = {**padded_tokens(16, 512, small), "labels": tokens(16, 128, small), "use_cache": False}
    return Training(model.train(), inputs, autocast=dtype)


def bert(dtype: torch.dtype, small: bool) -> Case:
    sizes = {"num_hidden_layers": 1, "hidden_size": 48, "intermediate_size": 96, "vocab_size": 256} if small else {}
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = from_config("bert", "AutoModelForSequenceClassification", torch.float32, **settings, **sizes)
    inputs = padded_tokens(32, 128, small)
    inputs["labels"] = torch.randint(2, inputs["input_ids"].shape[:1])
    return Training(model.train(), inputs, autocast=dtype)


def classifier(name: str, batch: int, dtype: torch.dtype, small: bool) -> Case:
    model, images = classifier_and_images(name, batch, small)
    return Training(model.train(), {"x": images}, autocast=dtype)


def flex(dtype: torch.dtype, small: bool) -> Case:
    batch, length, width = (1, 128, 128) if small else (2, 4096, 512)
    model, x = WindowedAttention(width, length).to(dtype), torch.randn(batch, length, width, dtype=dtype)
    # PyTorch has no backward pass of flex_attention on the CPU.
    return (Inference if x.is_cpu else Training)(model, {"x": x})


def graph_network(dtype: torch.dtype, small: bool) -> Case:
    nodes, edges, width = (50, 200, 16) if small else (100_000, 1_000_000, 128)
    model, features = GraphNetwork(width).to(dtype), torch.randn(nodes, width, dtype=dtype)
    sources, targets = torch.randint(nodes, (2, edges))
    weights = torch.rand(edges, dtype=dtype) / 10
    return Training(model, {"features": features, "sources": sources, "targets": targets, "weights": weights})


def radiance_field(dtype: torch.dtype, small: bool) -> Case:
    return Training(RadianceField(), {"points": torch.rand(4 if small else 8192, 128, 3)}, autocast=dtype)
