"""Times a training step of a Llama beside PyTorch's DDP and FSDP2. Launch it with torchrun."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fulmen
from benchmarks.runner import meters
from benchmarks.workloads import models
from fulmen.distributed import FSDPType
from fulmen.plugins import FSDP

SHAPES = {"cpu": (models.LLAMA_SHALLOW, torch.float32, 4, 128), "cuda": (models.LLAMA_1B, torch.bfloat16, 4, 2048)}


def with_compiled_layers(model: Any) -> Any:
    for layer in model.model.layers:
        layer.compile()
    return model


def fsdp2(model: Any, reshards: bool) -> Any:
    mesh = dist.init_device_mesh(model.device.type, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshards)
    return fully_shard(model, mesh=mesh)


def with_fulmen(plugin: Any) -> Callable[[Any], Any]:
    return lambda model: fulmen.compile(model, plugins=plugin, fullgraph=True)


def sharded(kind: FSDPType) -> dict[str, Callable[[Any], Any]]:
    reshards = kind is FSDPType.ZERO3
    return {
        "eager": lambda model: fsdp2(model, reshards),
        "torch.compile": lambda model: fsdp2(with_compiled_layers(model), reshards),
        "fulmen": with_fulmen(FSDP(sharding_strategy=kind)),
    }


STRATEGIES: dict[str, dict[str, Callable[[Any], Any]]] = {
    "ddp": {
        "eager": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
        "torch.compile": lambda model: torch.compile(DistributedDataParallel(model, gradient_as_bucket_view=True)),
        "fulmen": with_fulmen("ddp"),
    },
    "zero2": sharded(FSDPType.ZERO2),
    "zero3": sharded(FSDPType.ZERO3),
}


def make_step(distribute: Callable[[Any], Any], device: str, small: bool) -> meters.Step:
    shape, dtype, batch, length = SHAPES[device]
    torch.manual_seed(0)
    with torch.device(device):
        model = distribute(models.llama(shape, dtype, small))
        torch.manual_seed(dist.get_rank())
        tokens = torch.randint(256, (batch, 16 if small else length))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step() -> torch.Tensor:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def compare(steps: dict[str, meters.Step], device: str, rounds: int) -> dict[str, float]:
    """The backends take turns, so that they share whatever else the machine is doing."""
    losses = [[step() for _ in range(meters.WARM_UP_CALLS)] for step in steps.values()]
    for other in losses[1:]:
        torch.testing.assert_close(other, losses[0], rtol=1e-3 if device == "cpu" else 3e-2, atol=0)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            dist.barrier()
            start = time.perf_counter()
            step()
            meters.synchronize(device)
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in seconds.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="torchrun --nproc-per-node N -m benchmarks.distributed", description=__doc__)
    backends = list(STRATEGIES["ddp"])
    parser.add_argument("-s", "--strategies", nargs="+", choices=STRATEGIES, default=list(STRATEGIES))
    parser.add_argument("-b", "--backends", nargs="+", choices=backends, default=backends)
    parser.add_argument("--device", choices=SHAPES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--small", action="store_true", help="shrink the model")
    options = parser.parse_args(arguments)
    if not dist.is_initialized():
        has_own_gpu = options.device == "cuda" and int(os.environ["LOCAL_WORLD_SIZE"]) <= torch.cuda.device_count()
        if has_own_gpu:
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if has_own_gpu else "gloo")
    for strategy in options.strategies:
        steps = {
            name: make_step(STRATEGIES[strategy][name], options.device, options.small) for name in options.backends
        }
        times = compare(steps, options.device, options.rounds)
        if dist.get_rank() == 0:
            print(
                f"{strategy}:", ", ".join(f"{name} {taken * 1e3:.1f} ms" for name, taken in times.items()), flush=True
            )


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
