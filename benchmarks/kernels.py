"""Times the kernels that memory bandwidth bounds, forward and backward, as a share of the speed of a plain copy."""

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fulmen
from benchmarks.runner import meters
from examples.agreement import check_agreement

BACKENDS = ("eager", "torch.compile", "fulmen")
WIDTH, HEAD, KEY_SHARE, CLASSES_PER_WIDTH = 2048, 64, 4, 16
ROWS = {"cuda": 65536, "cpu": 4096}  # Larger than the caches, and on a GPU long enough to hide the host's time.


class Maker(NamedTuple):
    rows: int
    device: str
    dtype: torch.dtype

    def floats(self, *shape: int, trained: bool = True) -> Tensor:
        return torch.randn(shape or (self.rows, WIDTH), device=self.device, dtype=self.dtype, requires_grad=trained)

    def indices(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, device=self.device)

    def logits_and_labels(self) -> tuple[Tensor, Tensor]:
        rows, classes = self.rows // CLASSES_PER_WIDTH, WIDTH * CLASSES_PER_WIDTH
        return self.floats(rows, classes), self.indices(classes, rows)

    def heads(self) -> tuple[Tensor, ...]:
        """Queries, fewer keys, cosines and sines."""
        batch, length, heads = 4, self.rows // 4, WIDTH // HEAD
        q, k = (self.floats(batch, length, count, HEAD) for count in (heads, heads // KEY_SHARE))
        return q, k, *(self.floats(length, HEAD, trained=False) for _ in range(2))


class Kernel(NamedTuple):
    function: Callable[..., Any]
    operands: Callable[[Maker], tuple[Tensor, ...]]
    # The least that each pass must read and write, in tensors of `rows * WIDTH` elements. 0 is not timed.
    forward: float
    backward: float


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        return x * cos + torch.cat((-x[..., HEAD // 2 :], x[..., : HEAD // 2]), -1) * sin

    return rotate(q.transpose(1, 2)), rotate(k.transpose(1, 2))


ROTARY_TRAFFIC = 2 * (1 + 1 / KEY_SHARE)
KERNELS = {
    "rms-norm": Kernel(rms_norm, lambda m: (m.floats(), m.floats(WIDTH)), 2, 3),
    "F.rms_norm": Kernel(lambda x, w: F.rms_norm(x, (WIDTH,), w, 1e-6), lambda m: (m.floats(), m.floats(WIDTH)), 2, 3),
    "layer-norm": Kernel(
        lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b), lambda m: (m.floats(), m.floats(WIDTH), m.floats(WIDTH)), 2, 3
    ),
    "rotary": Kernel(rotary, Maker.heads, ROTARY_TRAFFIC, ROTARY_TRAFFIC),
    "swiglu": Kernel(lambda gate, up: F.silu(gate) * up, lambda m: (m.floats(), m.floats()), 3, 5),
    "geglu": Kernel(lambda gate, up: F.gelu(gate, approximate="tanh") * up, lambda m: (m.floats(), m.floats()), 3, 5),
    "softmax": Kernel(lambda x: x.softmax(-1), lambda m: (m.floats(),), 2, 3),
    "dropout": Kernel(lambda x: F.dropout(x, 0.1), lambda m: (m.floats(),), 2, 2),
    "embedding": Kernel(
        lambda table, ids: F.embedding(ids, table), lambda m: (m.floats(), m.indices(m.rows, m.rows)), 2, 2
    ),
    "cross-entropy": Kernel(lambda x, labels: F.cross_entropy(x.float(), labels), Maker.logits_and_labels, 1, 2),
    "gather-labels": Kernel(lambda x, labels: x.gather(1, labels[:, None]), Maker.logits_and_labels, 0, 1),
    "gather-many": Kernel(
        lambda x, index: x.gather(1, index), lambda m: (m.floats(), m.indices(WIDTH, m.rows, 16)), 0, 1
    ),
}


def prepare(backend: str, function: Callable[..., Any]) -> Any:
    if backend == "torch.compile":
        from torch._functorch import config

        config.donated_buffer = False  # Or its backward could run only once.
        return torch.compile(function, fullgraph=True, dynamic=False)
    return fulmen.jit(function, fullgraph=True, cuda_graphs=False) if backend == "fulmen" else function


def passes(function: Callable[..., Any], operands: tuple[Tensor, ...]) -> tuple[meters.Step, meters.Step, list[Tensor]]:
    """Forward, backward, and the results of both."""
    torch.manual_seed(0)
    result = function(*operands)
    outputs = result if isinstance(result, tuple) else (result,)
    torch.manual_seed(1)
    cotangents = [torch.randn_like(output) for output in outputs]

    def backward() -> tuple[Tensor, ...]:
        return torch.autograd.grad(outputs, [x for x in operands if x.requires_grad], cotangents, retain_graph=True)

    return lambda: function(*operands), backward, [*outputs, *backward()]


def seconds(step: meters.Step, options: argparse.Namespace) -> float:
    with torch.autograd.set_multithreading_enabled(not options.same_thread):
        return meters.median_seconds(step, options.device, meters.warm_up(step, options.device), options.duration)


def time_kernel(
    kernel: Kernel, maker: Maker, backends: list[str], options: argparse.Namespace
) -> Iterator[list[float]]:
    """For each backend, the seconds of forward and of backward."""
    operands = kernel.operands(maker)
    for backend in backends:
        forward, backward, results = passes(prepare(backend, kernel.function), operands)
        if backend == "fulmen":
            got, want = (
                {str(i): x for i, x in enumerate(xs)} for xs in (results, passes(kernel.function, operands)[2])
            )
            check_agreement(got, want, 1e-4 if maker.dtype == torch.float32 else 3e-2)
        yield [seconds(forward, options) if kernel.forward else math.nan, seconds(backward, options)]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    add = parser.add_argument
    add("-k", "--kernels", nargs="+", choices=KERNELS, default=list(KERNELS), metavar="NAME", help="%(choices)s")
    add("-b", "--backends", nargs="+", choices=BACKENDS, default=list(BACKENDS), metavar="NAME", help="%(choices)s")
    add("--device", choices=ROWS, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=("bfloat16", "float32"), help="default: bfloat16 on a GPU, and float32 on the CPU")
    add("--rows", type=int, help=f"of {WIDTH} elements, a multiple of {CLASSES_PER_WIDTH} (default: {ROWS})")
    add("--duration", type=float, default=0.1, metavar="SECONDS", help="time each pass this long (default: 0.1)")
    add("--same-thread", action="store_true", help="run backward without the hand-over to autograd's GPU thread")
    add("--limit", type=float, default=100, metavar="SECONDS", help="then leave out torch.compile (default: 100)")
    return parser


def main(arguments: list[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    deadline = time.monotonic() + options.limit
    dtype = getattr(torch, options.dtype or ("bfloat16" if options.device == "cuda" else "float32"))
    maker = Maker(options.rows or ROWS[options.device], options.device, dtype)
    source = maker.floats(trained=False)
    per_tensor = seconds(source.clone, options) / 2
    print(f"A copy of {source.nbytes >> 20} MiB of {dtype} moves {source.nbytes / per_tensor / 1e9:.0f} GB/s.\n")
    print("| Kernel | Pass |", " | ".join(options.backends), "|\n|---|---|" + "---|" * len(options.backends))
    for name in options.kernels:
        kernel = KERNELS[name]
        backends = [each for each in options.backends if each != "torch.compile" or time.monotonic() < deadline]
        times = dict(zip(backends, time_kernel(kernel, maker, backends, options), strict=True))
        for i, (direction, traffic) in enumerate((("forward", kernel.forward), ("backward", kernel.backward))):
            cells = [
                f"{times[each][i] * 1e3:.3f} ms, {traffic * per_tensor / times[each][i]:.0%}" if each in times else ""
                for each in options.backends
            ]
            if traffic:
                print(f"| {name} | {direction} |", " | ".join(cells), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
