"""Measures a callable: its time, the memory it needs, and where the time goes."""

import collections
import contextlib
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch

WARM_UP_CALLS = 4  # After the first call, the compilers still have their CUDA graphs to record.
EARLY_CALLS = 20
MIN_SAMPLES = 3
SAMPLE_SECONDS = 0.005  # Short calls are timed in batches this long, so that the clock's own cost does not count.

Step = Callable[[], object]


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def seconds_per_call(step: Step, device: str, calls: int = 1) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def warm_up(step: Step, device: str) -> float:
    """Returns an estimate of a call's time."""
    return min(seconds_per_call(step, device) for _ in range(WARM_UP_CALLS))


def early_calls(step: Step, device: str, duration: float) -> list[float]:
    """The time of each of the next calls, in which a compiler may still be tuning. Slow calls are fewer."""
    times: list[float] = []
    while len(times) < WARM_UP_CALLS or (len(times) < EARLY_CALLS and sum(times) < duration):
        times.append(seconds_per_call(step, device))
    return times


def median_seconds(step: Step, device: str, estimate: float, duration: float, sample: float = SAMPLE_SECONDS) -> float:
    calls = max(1, int(sample / estimate))
    deadline = time.perf_counter() + duration
    samples: list[float] = []
    while len(samples) < MIN_SAMPLES or time.perf_counter() < deadline:
        samples.append(seconds_per_call(step, device, calls))
    return statistics.median(samples)


def reset_peak_memory(device: str) -> None:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def peak_memory_bytes(device: str) -> int | None:
    """On a GPU, tensors and the pools of CUDA graphs. On the CPU, the process's resident size, if Linux tells it."""
    if device == "cuda":
        # A replayed graph works in memory that the allocator counts as free.
        pools = [segment for segment in torch.cuda.memory_snapshot() if any(segment["segment_pool_id"])]
        return torch.cuda.max_memory_allocated() + sum(pool["total_size"] - pool["allocated_size"] for pool in pools)
    status = Path("/proc/self/status")
    match = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(match[1]) * 1024 if match else None


def profile_kernels(step: Step, device: str) -> list[tuple[str, int, float]]:
    """The name, launches and seconds of each kernel in one call, slowest first. On the CPU, of each PyTorch op."""
    activity = torch.profiler.ProfilerActivity.CUDA if device == "cuda" else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        seconds_per_call(step, device)
    if device == "cpu":
        kernels = [(event.key, event.count, event.self_cpu_time_total / 1e6) for event in profile.key_averages()]
    else:
        # key_averages() would take seconds over the thousands of launches in one call of generate().
        times = collections.defaultdict(list)
        for event in profile.profiler.kineto_results.events():
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                times[event.name()].append(event.duration_ns() / 1e9)
        kernels = [(name, len(seconds), sum(seconds)) for name, seconds in times.items()]
    return sorted(kernels, key=lambda kernel: -kernel[2])
