"""Trains a Llama with FSDP, FP8 and activation checkpointing, and resumes it from a saved checkpoint.

    torchrun --nproc-per-node 2 examples/train_sharded.py

It also runs alone, as one rank. Without FP8 tensor cores the rounding is emulated.
"""

import copy
import os
import shutil
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen
from agreement import check_agreement
from common import DEVICE, ON_GPU, summarize
from fulmen import distributed
from fulmen.plugins import FP8

if ON_GPU:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
if starts_group := not dist.is_initialized():
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if ON_GPU else "gloo", **alone)

config = LlamaConfig(
    hidden_size=2048 if ON_GPU else 64,
    intermediate_size=8192 if ON_GPU else 128,
    num_hidden_layers=4 if ON_GPU else 1,
    num_attention_heads=16 if ON_GPU else 4,
    vocab_size=32000 if ON_GPU else 64,
    use_cache=False,
)
torch.manual_seed(0)
with DEVICE:
    eager = LlamaForCausalLM(config)
    tokens = torch.randint(config.vocab_size, (4 * dist.get_world_size(), 1024 if ON_GPU else 16))
own_tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()]


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4 if ON_GPU else 1e-2)


def make_sharded() -> tuple[Any, torch.optim.Optimizer]:
    # `force` takes the small layers of the CPU's model too.
    plugins = ["fsdp", FP8(force=not ON_GPU), "activation-checkpointing"]
    model = fulmen.compile(copy.deepcopy(eager), plugins=plugins, fullgraph=True)
    return model, make_optimizer(model)


def train(model: Any, optimizer: torch.optim.Optimizer, batch: torch.Tensor, steps: int) -> torch.Tensor:
    """Gives each step's loss, averaged over the ranks."""
    losses = torch.zeros(steps, device=DEVICE)
    for step in range(steps):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.detach() / dist.get_world_size()
    dist.all_reduce(losses)
    return losses


folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]  # On several machines, use a folder that all see.
dist.broadcast_object_list(folder)

model, optimizer = make_sharded()
before = train(model, optimizer, own_tokens, 3)
distributed.save_checkpoint(folder[0], model, optimizer)

model, optimizer = make_sharded()
distributed.load_checkpoint(folder[0], model, optimizer)
losses = torch.cat([before, train(model, optimizer, own_tokens, 3)])

# Eager trains on the whole batch, without FP8 and without a break.
expected = train(eager, make_optimizer(eager), tokens, 6)
error = check_agreement({"fall": losses[0] - losses}, {"fall": expected[0] - expected}, 0.05)
if dist.get_rank() == 0:
    shutil.rmtree(folder[0])
    print("Losses:", *(f"{loss:.3f}" for loss in losses.tolist()))
    summarize("Sharded training in FP8", model, error)
if starts_group:
    dist.destroy_process_group()
