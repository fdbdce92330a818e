"""The first call of programs that are long, wide or past a limit, on the CPU with no kernel in the cache."""

import argparse
import gc
import os
import resource
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fulmen
from benchmarks.scaling import resident_mebibytes

Program = tuple[Callable[..., Any], *tuple[tuple[Any, ...], ...]]  # A function, and the arguments of each call.
PROGRAMS: dict[str, Callable[[int], Program]] = {}
SIZES: dict[str, int] = {}


def program(size: int) -> Callable[[Callable[[int], Program]], None]:
    def register(build: Callable[[int], Program]) -> None:
        name = build.__name__.replace("_", "-")
        PROGRAMS[name], SIZES[name] = build, size

    return register


def chain(steps: int) -> Callable[[Tensor], Tensor]:
    def fn(x: Tensor) -> Tensor:
        for _ in range(steps):
            x = x.sin() * 1.01
        return x.sum()

    return fn


@program(1000)
def pointwise_chain(steps: int) -> Program:
    return chain(steps), (torch.randn(4, 16),)


@program(1000)
def trained_chain(steps: int) -> Program:
    return chain(steps), (torch.randn(4, 16, requires_grad=True),)


@program(1000)
def euler_steps(steps: int) -> Program:
    """Each step has constants of its own."""

    def fn(x: Tensor, v: Tensor) -> Tensor:
        for step in range(steps):
            v = v - 0.01 * x.sin() * (1 + step / steps)
            x = x + 0.01 * v
        return x

    return fn, (torch.randn(64), torch.randn(64))


@program(500)
def linear_recurrence(steps: int) -> Program:
    def fn(gates: Tensor, inputs: Tensor) -> Tensor:
        state, states = torch.zeros(4, 16), []
        for step in range(steps):
            state = gates[:, step].sigmoid() * state + inputs[:, step]
            states.append(state)
        return torch.stack(states, 1).sum()

    return fn, tuple(torch.randn(4, steps, 16, requires_grad=True) for _ in range(2))


@program(300)
def recurrent_network(steps: int) -> Program:
    def fn(x: Tensor, weight: Tensor) -> Tensor:
        state = torch.zeros(4, 16)
        for step in range(steps):
            state = (state @ weight + x[step]).tanh()
        return state.sum()

    return fn, (torch.randn(steps, 4, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True))


@program(500)
def row_writes(rows: int) -> Program:
    def fn(x: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for row in range(1, rows):
            out[row] = out[row - 1] * 0.9 + x[row]
        return out

    return fn, (torch.randn(rows, 16),)


@program(128)
def wide_stack(parts: int) -> Program:
    def fn(x: Tensor, y: Tensor) -> Tensor:
        z = torch.stack([x[..., i] * y + i for i in range(parts)], -1)
        z[..., ::2] = z[..., ::2].clamp(0, 3)
        z[..., 1::2] = z[..., 1::2].clamp(0, 5)
        return z

    return fn, (torch.rand(4, 4, parts), torch.rand(4, 4))


@program(1000)
def wide_cat(parts: int) -> Program:
    tensors = [torch.randn(1 + part % 7, 8, requires_grad=True) for part in range(parts)]
    return lambda *tensors: torch.cat(tensors).tanh().sum(), tuple(tensors)


@program(1000)
def many_arguments(count: int) -> Program:
    tensors = [torch.randn(1 + position % 50, requires_grad=True) for position in range(count)]
    return lambda *tensors: sum(x.square().sum() for x in tensors), tuple(tensors)


@program(4)
def symbolic_pooling(window: int) -> Program:
    images = [(torch.rand(batch, 4, 4, 4, requires_grad=True),) for batch in (4, 3)]
    return lambda x: F.max_pool2d(F.pad(x, (1,) * 4), window, 2).sum(), *images


@program(200)
def item_loop(rows: int) -> Program:
    return lambda x: sum(x[row].sum().item() for row in range(rows)), (torch.randn(rows, 4, 16),)


@program(10_500)
def too_many_reads(rows: int) -> Program:
    return lambda x: sum(x[row].sum().item() for row in range(rows)), (torch.randn(rows, 4),)


@program(10_500)
def too_many_branches(steps: int) -> Program:
    def fn(x: Tensor) -> Tensor:
        for _ in range(steps):
            x = x + 1 if x.sum() > 0 else x - 1
        return x

    return fn, (torch.rand(4),)


@program(51_000)
def too_many_operations(steps: int) -> Program:
    return chain(steps), (torch.randn(4, 16),)


@program(10_500)
def too_many_kept(steps: int) -> Program:
    def fn(x: Tensor) -> float:
        history, total = [], 0.0
        for step in range(steps):
            history.append(x * step)
            total += history[-1].sum().item()
        return total

    return fn, (torch.rand(4),)


def cpu_seconds() -> list[float]:
    """Of this process, and of the compilers that it has run."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return [usage.ru_utime + usage.ru_stime for usage in usages]


def first_calls(fn: Callable[..., Any], *calls: tuple[Any, ...]) -> object:
    compiled = fulmen.jit(fn)
    for args in calls:
        result = compiled(*args)
        if isinstance(result, Tensor) and result.requires_grad:
            result.backward()
    return compiled


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(PROGRAMS)}")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each program's length or width")
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"no program is called {', '.join(sorted(unknown))}")
    os.environ["FULMEN_CACHE_SIZE"] = "0"
    first_calls(lambda x: x.cos().sum(), (torch.rand(9, requires_grad=True),))
    print("| Program | Size | Fulmen, s | C++ compiler, s | Memory kept, MiB |\n|---|---|---|---|---|")
    kept = []
    for name in options.names or PROGRAMS:
        size = max(round(SIZES[name] * options.scale), 2)
        built = PROGRAMS[name](size)
        gc.collect()
        memory, before = resident_mebibytes(), cpu_seconds()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fulmen.FallbackWarning)
            kept.append(first_calls(*built))
        own, compiler = (after - start for after, start in zip(cpu_seconds(), before, strict=True))
        print(f"| `{name}` | {size:,} | {own:.1f} | {compiler:.1f} | {resident_mebibytes() - memory:.0f} |", flush=True)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
