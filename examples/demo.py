"""Compiles a small Llama, prints the trace that runs, and times it beside eager."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fulmen
from agreement import check_agreement
from common import DEVICE, DTYPE, ON_GPU, TOLERANCE, summarize

config = LlamaConfig(
    hidden_size=64, intermediate_size=176, num_hidden_layers=2, num_attention_heads=4, vocab_size=1024, use_cache=False
)
torch.manual_seed(0)
with DEVICE:
    model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    tokens = torch.randint(config.vocab_size, (1, 16))


def seconds(module: torch.nn.Module) -> float:
    start = time.perf_counter()
    module(tokens)
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - start


compiled = fulmen.compile(model, fullgraph=True)
with torch.no_grad():
    first_call = seconds(compiled)
    error = check_agreement(compiled(tokens), model(tokens), TOLERANCE)
    eager_time = statistics.median(seconds(model) for _ in range(200))
    compiled_time = statistics.median(seconds(compiled) for _ in range(200))

print(fulmen.last_traces(compiled)[-1])
summarize("A small Llama", compiled, error)
print(f"first call  {first_call:7.2f} s")
print(f"eager       {eager_time * 1e3:7.3f} ms")
print(f"Fulmen      {compiled_time * 1e3:7.3f} ms  ({eager_time / compiled_time:.1f}x)")
