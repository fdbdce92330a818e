"""LitGPT's Llama-3.2-1B in bf16, forward and backward."""

import torch
from litgpt import GPT

import fulmen
from agreement import TOLERANCES, check_agreement, take_gradients
from common import DEVICE, ON_GPU, summarize

SMALL = {"n_layer": 2, "n_embd": 128, "n_head": 8, "n_query_groups": 2, "head_size": 16, "intermediate_size": 256}
SMALL |= {"vocab_size": 512, "padded_vocab_size": 512, "block_size": 64}

torch.manual_seed(0)
with DEVICE:
    model = GPT.from_name("Llama-3.2-1B", **({} if ON_GPU else SMALL)).to(torch.bfloat16)
    tokens = torch.randint(model.config.vocab_size, (1, 2048 if ON_GPU else 32))


def step(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    out = module(tokens)
    out.sum().backward()
    return {"logits": out, **take_gradients(model)}


compiled = fulmen.compile(model, fullgraph=True)
error = check_agreement(step(compiled), step(model), TOLERANCES[torch.bfloat16])
summarize("LitGPT Llama, logits and gradients,", compiled, error)
