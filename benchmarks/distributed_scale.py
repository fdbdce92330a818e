"""Compiles large Llamas for many ranks, in one process and with no weights, and computes what a rank would need."""

import argparse
import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import fulmen
from benchmarks.workloads import models
from fulmen._function import CompiledFunction
from fulmen.distributed import FSDPType
from fulmen.examine.memory_calculation import get_alloc_memory
from fulmen.plugins import FSDP, ActivationCheckpointing, TensorParallel

MODELS = {"7B": models.LLAMA_7B, "70B": models.LlamaShape(8192, 28672, 80, 64, 8, 32000)}
TENSOR_RANKS = 8
ADAM_BYTES = 8  # Two moments in float32.


class Needs(NamedTuple):
    weights: float
    optimizer: float
    peak: float  # Of the weights, activations and gradients.
    sent: float


def sent_bytes(trace: Any, ranks: dict[str, int]) -> float:
    """In a ring, a rank sends all but its own share of a buffer: once to gather or scatter, and twice to all-reduce."""
    total = 0.0
    for line in trace.bound_symbols:
        if line.sym.name in ("all_reduce", "all_gather", "reduce_scatter"):
            count = ranks[line.args[1].rstrip("0123456789")]
            share = line.output.numel() * line.output.element_size() / count
            total += share * (count - 1) * (2 if line.sym.name == "all_reduce" else 1)
    return total


def compute_needs(shape: models.LlamaShape, ranks: int, tensor_ranks: int, length: int, budget: float | None) -> Needs:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        mesh = dist.init_device_mesh("cpu", (ranks // tensor_ranks, tensor_ranks), mesh_dim_names=("fsdp", "tp"))
        plugins: list[Any] = [] if budget is None else [ActivationCheckpointing(budget)]
        if tensor_ranks > 1:
            plugins.append(TensorParallel(process_group=mesh["tp"]))
        if tensor_ranks < ranks:
            plugins.append(FSDP("meta", sharding_strategy=FSDPType.ZERO3, process_group=mesh["fsdp"]))
        with torch.device("meta"):
            model = models.llama(shape, torch.bfloat16, small=False)
        model = fulmen.compile(model, plugins=plugins, fullgraph=True)
        model.to_empty(device="cpu")  # Pages that are never touched take no memory.
        rehearsal = CompiledFunction(model._model, model._compiled._options._replace(only_rehearses=True))
        tokens = torch.zeros(1, length, dtype=torch.int64)
        if failure := rehearsal(input_ids=tokens, labels=tokens, use_cache=False):
            raise RuntimeError(failure[1])
        traces = fulmen.last_traces(rehearsal)[-1], fulmen.last_backward_traces(rehearsal)[-1]
        elements = sum(parameter.to_local().numel() for parameter in model.parameters())
        peak = max(get_alloc_memory(segment)[0] for trace in traces for segment in trace.segments)
        sent = sum(sent_bytes(trace, {"tp": tensor_ranks, "fsdp": ranks // tensor_ranks}) for trace in traces)
        return Needs(2 * elements, ADAM_BYTES * elements, peak, sent)
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed_scale", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64])
    parser.add_argument("--length", type=int, default=4096, help="tokens in each replica's batch")
    parser.add_argument("--budget", type=float, help="of activation checkpointing (default: none)")
    options = parser.parse_args()
    print("| Model | Ranks | Strategy | Weights | Adam's moments | Peak without those | Sent in a step | Compiling |")
    print("|---" * 8 + "|")
    for name in options.models:
        for ranks in options.ranks:
            for tensor_ranks in (1, TENSOR_RANKS):
                start = time.perf_counter()
                needs = compute_needs(MODELS[name], ranks, tensor_ranks, options.length, options.budget)
                parts = (("ZeRO-3", ranks // tensor_ranks), ("TP", tensor_ranks))
                strategy = " x ".join(f"{kind} {count}" for kind, count in parts if count > 1)
                cells = [f"{count / 2**30:.1f} GiB" for count in needs]
                print(f"| {name} | {ranks} | {strategy} |", *(f"{cell} |" for cell in cells), end=" ")
                print(f"{time.perf_counter() - start:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
