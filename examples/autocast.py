"""GPT-2 with fp32 weights under bf16 autocast. The whole step is compiled, the schedule included."""

from collections.abc import Callable

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import GPT2Config, GPT2LMHeadModel, get_cosine_schedule_with_warmup

import fulmen
from common import DEVICE, summarize
from text import VOCABULARY, check_losses, windows

STEPS = 6
CONFIG = GPT2Config(vocab_size=VOCABULARY, n_embd=64, n_layer=2, n_head=4, bos_token_id=None, eos_token_id=None)


def step(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, schedule: LambdaLR, tokens: torch.Tensor
) -> torch.Tensor:
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    return loss.detach()


def train(step: Callable[..., torch.Tensor]) -> list[float]:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(CONFIG).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = get_cosine_schedule_with_warmup(optimizer, 1, STEPS)
    return [step(model, optimizer, schedule, tokens).item() for tokens in windows(STEPS * 4, 32).to(DEVICE).split(4)]


compiled = fulmen.jit(step, fullgraph=True)
error = check_losses(train(compiled), train(step), 0.02)
assert fulmen.cache_hits(compiled) >= STEPS - 3
summarize("GPT-2 under autocast", compiled, error)
