"""Pretraining as LitGPT does it: Fabric, mixed precision, gradient accumulation, clipping and a schedule."""

import lightning
import torch
from litgpt import GPT
from litgpt.utils import chunked_cross_entropy

import fulmen
from common import ON_GPU, summarize
from text import VOCABULARY, Wrap, check_losses, windows

STEPS, MICRO_BATCHES = 5, 2
SIZES = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_query_groups": 2, "head_size": 16, "intermediate_size": 128}


def train(wrap: Wrap) -> tuple[torch.nn.Module, list[float]]:
    fabric = lightning.Fabric(devices=1, precision="bf16-mixed" if ON_GPU else "32-true")
    torch.manual_seed(0)
    model = wrap(GPT.from_name("Llama-3.2-1B", **SIZES, padded_vocab_size=VOCABULARY, block_size=32))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=ON_GPU)
    module, optimizer = fabric.setup(model, optimizer)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for index, batch in enumerate(fabric.to_device(windows(STEPS * MICRO_BATCHES * 4, 33)).split(4), start=1):
        loss = chunked_cross_entropy(module(batch[:, :-1].contiguous()), batch[:, 1:].contiguous())
        fabric.backward(loss / MICRO_BATCHES)
        if index % MICRO_BATCHES == 0:
            fabric.clip_gradients(module, optimizer, max_norm=1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())
    return model, losses


compiled, losses = train(lambda model: fulmen.compile(model, fullgraph=True))
assert fulmen.cache_misses(compiled) == 1
summarize("LitGPT pretraining", compiled, check_losses(losses, train(lambda model: model)[1], 0.01))
