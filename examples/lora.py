"""LoRA fine-tuning with peft, on padded batches. Forward, backward, clipping and AdamW are one compiled function."""

from collections.abc import Callable

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen
from common import DEVICE, summarize
from text import VOCABULARY, check_losses, windows

CONFIG = LlamaConfig(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)


def step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    labels = tokens.masked_fill(mask == 0, -100)
    loss = model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def train(step: Callable[..., torch.Tensor]) -> list[float]:
    torch.manual_seed(0)
    adapter = peft.LoraConfig(r=4, lora_dropout=0.05, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(LlamaForCausalLM(CONFIG), adapter).to(DEVICE).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.02)
    mask = (torch.arange(32) < torch.tensor([[32], [30], [25], [17]])).long().to(DEVICE)
    return [step(model, optimizer, tokens, mask).item() for tokens in windows(6 * 4, 32).to(DEVICE).split(4)]


compiled = fulmen.jit(step, fullgraph=True)
error = check_losses(train(compiled), train(step), 0.01)
assert fulmen.cache_misses(compiled) == 2  # The first step makes the optimizer's state.
summarize("LoRA fine-tuning", compiled, error)
