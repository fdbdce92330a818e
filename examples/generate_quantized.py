"""Generation with 4-bit weights, CUDA graphs and a Triton kernel of your own, all at once.

Without a GPU there are no graphs, and Triton's interpreter runs the kernel.
"""

import os

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import fulmen
from agreement import check_tokens
from common import DEVICE, DTYPE, ON_GPU, TOLERANCE, summarize

os.environ.setdefault("TRITON_INTERPRET", "0" if ON_GPU else "1")  # Triton reads it when it is imported.
import triton
import triton.language as tl


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor, result: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_inside = offsets < count
    x = tl.load(gate + offsets, mask=is_inside, other=0).to(tl.float32)
    y = tl.load(up + offsets, mask=is_inside, other=0).to(tl.float32)
    tl.store(result + offsets, x / (1 + tl.exp(-x)) * y, mask=is_inside)


class TritonMLP(torch.nn.Module):
    def __init__(self, mlp: torch.nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.mlp.gate_proj(x), self.mlp.up_proj(x)
        hidden = torch.empty_like(gate)
        swiglu[((gate.numel() + 1023) // 1024,)](gate, up, hidden, gate.numel(), BLOCK=1024)
        return self.mlp.down_proj(hidden)


torch.manual_seed(0)
config = LlamaConfig(
    hidden_size=2048 if ON_GPU else 128,
    intermediate_size=8192 if ON_GPU else 256,
    num_hidden_layers=16 if ON_GPU else 1,
    num_attention_heads=32 if ON_GPU else 8,
    num_key_value_heads=8 if ON_GPU else 2,
    vocab_size=128256 if ON_GPU else 512,
    eos_token_id=None,
)
with DEVICE:
    model = AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval()
    prompt = torch.randint(config.vocab_size, (1, 8))
for layer in model.model.layers:
    layer.mlp = TritonMLP(layer.mlp)

compiled = fulmen.compile(model, plugins=["quantize-int4", "reduce-overhead"], fullgraph=True)
tokens = compiled.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=20, do_sample=False)

# Each launch of the Triton kernel lies between two segments, and each segment is a graph of its own.
replays = fulmen.explain(compiled).cuda_graph_replays
print(f"Segments in a step: {len(fulmen.last_traces(compiled)[-1].segments)}; replays of CUDA graphs: {replays}")
assert replays or not ON_GPU, "no CUDA graph was replayed"

# Eager keeps the quantized weights, and gets back PyTorch's own activation.
for layer in model.model.layers:
    layer.mlp = layer.mlp.mlp
with torch.no_grad():
    error = check_tokens(model(tokens, use_cache=False).logits, tokens, prompt.shape[1], 3 * TOLERANCE)
summarize("Quantized generation", compiled, error)
