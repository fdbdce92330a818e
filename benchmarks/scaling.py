"""How compile time and memory grow with depth: the first training step of narrow Llamas, on the CPU."""

import argparse
import gc
import os
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen


def resident_mebibytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def first_step(layers: int) -> tuple[float, float, object]:
    """Its seconds and the memory that it added. The caller keeps the result, so that the memory is not used again."""
    config = LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=layers, num_attention_heads=4
    )
    compiled, tokens = fulmen.compile(LlamaForCausalLM(config), fullgraph=True), torch.randint(64, (2, 8))
    gc.collect()
    memory, start = resident_mebibytes(), time.perf_counter()
    compiled(input_ids=tokens, labels=tokens).loss.backward()
    return time.perf_counter() - start, resident_mebibytes() - memory, compiled


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[10, 25, 50, 100])
    depths = parser.parse_args().layers
    kept = [first_step(6)]  # Pays for the imports, and for the kernels, which all depths share.
    print("| layers | first step | memory |\n| --- | --- | --- |")
    for layers in depths:
        kept.append(first_step(layers))
        print(f"| {layers} | {kept[-1][0]:.2f} s | {kept[-1][1]:.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
