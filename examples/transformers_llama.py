"""transformers' Llama with a loss, forward and backward. On a GPU it has the shape of Llama-3.2-1B."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fulmen
from agreement import check_agreement, take_gradients
from common import DEVICE, DTYPE, ON_GPU, TOLERANCE, summarize

config = LlamaConfig(
    hidden_size=2048 if ON_GPU else 128,
    intermediate_size=8192 if ON_GPU else 256,
    num_hidden_layers=16 if ON_GPU else 2,
    num_attention_heads=32 if ON_GPU else 8,
    num_key_value_heads=8 if ON_GPU else 2,
    vocab_size=128256 if ON_GPU else 512,
    tie_word_embeddings=True,
)
torch.manual_seed(0)
with DEVICE:
    model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).train()
    tokens = torch.randint(config.vocab_size, (2, 2048 if ON_GPU else 32))


def step(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    output = module(input_ids=tokens, labels=tokens)
    output.loss.backward()
    return {"loss": output.loss, "logits": output.logits, **take_gradients(model)}


compiled = fulmen.compile(model, fullgraph=True)
error = check_agreement(step(compiled), step(model), TOLERANCE)
summarize("transformers Llama, loss and gradients,", compiled, error)
