"""Compares every entry of PyTorch's OpInfo database with eager, forward and backward.

python -m tests.sweeps.ops [--device cuda] [--dtype NAME] [--permuted] [--samples N] [--workers N]
                           [--log FILE] [NAME ...]
"""

import argparse
import collections
import json
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import fulmen
from tests.support.checks import duplicate, gradients
from tests.sweeps.parallel import run_jobs

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
ENTRIES = {op.full_name: op for op in op_db}
TOLERANCES = {torch.float32: 2e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3}
SAMPLES_PER_JOB = 100


def seed_generators():
    """`torch.manual_seed` takes milliseconds, since it notes a stack trace for each kind of device not in use."""
    torch.default_generator.manual_seed(0)
    for generator in torch.cuda.default_generators:
        generator.manual_seed(0)


def is_dense(x):
    return isinstance(x, torch.Tensor) and x.layout == torch.strided


def call_of(op):
    """The entry's function. PyTorch's wrapper, which reseeds through its own test helpers, becomes a plain call."""
    from torch.testing._internal import common_methods_invocations as module

    module.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    return op.op


def evaluate(fn, arguments, with_backward):
    args, kwargs = arguments
    seed_generators()
    results = fn(*args, **kwargs)
    if not with_backward:
        return results, []
    try:
        return results, gradients([out for out in tree_leaves(results) if is_dense(out)], arguments)
    except RuntimeError:
        return results, ["backward raised"]


def distance(a, b):
    wide = torch.cdouble if a.is_complex() else torch.double
    a, b = a.detach().to(wide), b.detach().to(wide)
    gaps = torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs()).nan_to_num(torch.inf, torch.inf)
    return gaps.max().item() / (1 + b.abs().nan_to_num(0, 0, 0).max().item()) if gaps.numel() else 0


def difference(got, want, precise, dtype, compares_values, compares_layout):
    """Rounding may put a result far from eager's, but then no further than eager's from the `precise` one."""
    got, want = tree_leaves(got), tree_leaves(want)
    if len(got) != len(want):
        return f"{len(got)} results, not {len(want)}"
    for index, (a, b) in enumerate(zip(got, want, strict=True)):
        if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
            if repr(a) != repr(b):
                return f"result {index} is {a!r}, not {b!r}"
            continue
        kinds = [(x.dtype, x.shape, x.device, x.layout, x.requires_grad) for x in (a, b)]
        if kinds[0] != kinds[1]:
            return f"result {index} is {kinds[0]}, not {kinds[1]}"
        if compares_layout and is_dense(b) and a.stride() != b.stride():
            return f"result {index} of shape {list(b.shape)} has strides {a.stride()}, not {b.stride()}"
        a, b = (x.to(torch.cfloat) if x.dtype == torch.chalf else x.to_dense() for x in (a, b))
        if not compares_values or torch.equal(a, b):
            continue
        tolerance = max(TOLERANCES.get(dtype, 2e-4), TOLERANCES.get(b.dtype, 0))
        if not b.is_floating_point() and not b.is_complex():
            return f"result {index} has other values"
        if distance(a, b) > tolerance:
            exact = precise(index)
            if exact is None or distance(a, exact) > tolerance + distance(b, exact):
                return f"result {index} is off by {distance(a, b):.2g}"
    return None


def check_sample(op, sample, dtype, with_backward, compiled=None):
    """None if it agrees with eager, and otherwise a verdict and its reason."""
    # Eager leaves the gradients of keys outside every sequence uninitialised.
    with_backward = with_backward and sample.kwargs.get("cu_seqlens_k") is None
    fn, arguments = call_of(op), ((sample.input, *sample.args), sample.kwargs)

    def copied():
        return tree_map_only(torch.Tensor, lambda x: duplicate(x.resolve_conj()) if is_dense(x) else x, arguments)

    def in_float64(part):
        def pick(index):
            wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.dtype == dtype else x, copied())
            try:
                return tree_leaves(evaluate(fn, wide, with_backward)[part])[index]
            except RuntimeError:
                return None

        return pick

    try:
        want = evaluate(fn, copied(), with_backward)
    except Exception:
        return None

    def is_repeatable(part):
        """Atomic additions in bfloat16 can put two of eager's own results far apart."""
        reruns = (evaluate(fn, copied(), with_backward)[part] for _ in range(4))
        return not any(difference(rerun, want[part], lambda index: None, dtype, True, False) for rerun in reruns)

    compiled = compiled or fulmen.jit(fn, fullgraph=True)
    for _ in range(2):
        try:
            got = evaluate(compiled, copied(), with_backward)
        except fulmen.CaptureError as error:
            return "fallback", str(error)
        except Exception as error:
            return "wrong", f"{type(error).__name__}: {error}"
        is_defined = "empty" not in op.name
        if op.name.endswith("_attention_forward"):  # Without dropout, the random state that follows is uninitialised.
            got, want = ((results[:2], grads) for results, grads in (got, want))
        for part, name in enumerate(("forward", "backward")):
            problem = difference(got[part], want[part], in_float64(part), dtype, is_defined, part == 0)
            if problem and ("is off by" not in problem or is_repeatable(part)):
                return "wrong", f"{name}: {problem}"
    return None


def with_other_layouts(sample, rng):
    """Tensors of one rank usually share an order of dimensions, which is often that of channels last."""
    orders = {}

    def permute(x):
        if not is_dense(x) or x.dim() < 2:
            return x
        if x.dim() not in orders or rng.random() < 0.2:
            orders[x.dim()] = rng.choice([[0, *range(2, x.dim()), 1], rng.sample(range(x.dim()), x.dim())])
        laid_out = torch.empty_permuted(x.shape, orders[x.dim()], dtype=x.dtype, device=x.device)
        return laid_out.copy_(x.detach()).requires_grad_(x.requires_grad)

    return sample.transform(permute)


def check_entry(name, dtype, device, most_samples, is_permuted=False, first=0):
    """Gives the number of samples, and (verdict, reason) for those of this job that are not simply right."""
    warnings.simplefilter("ignore")
    torch._C._set_cudnn_allow_tf32(False)
    op = ENTRIES[name]
    is_inexact = dtype.is_floating_point or dtype.is_complex
    with_backward = op.supports_autograd and is_inexact and dtype in op.supported_backward_dtypes(device)
    seed_generators()
    random.seed(0)
    np.random.seed(0)
    samples = list(op.sample_inputs_func(op, device, dtype, with_backward))
    if most_samples and len(samples) > most_samples:
        samples = random.Random(f"{name}{dtype}").sample(samples, most_samples)
    if is_permuted:
        samples = [with_other_layouts(sample, random.Random(f"{name}{dtype}{n}")) for n, sample in enumerate(samples)]
    problems = []
    for sample in samples[first : first + SAMPLES_PER_JOB]:
        if problem := check_sample(op, sample, dtype, with_backward):
            problems.append((problem[0], f"{' '.join(problem[1].split())[:200]} | {sample.summary()[:300]}"))
    if device == "cuda":
        torch.cuda.synchronize()  # Ends a worker whose context is broken.
    return len(samples), problems


def jobs_for(names, device, most_samples, dtypes=DTYPES, is_permuted=False):
    return [
        (name, dtype, device, most_samples, is_permuted, 0)
        for name in names
        for dtype in dtypes
        if dtype in ENTRIES[name].supported_dtypes(device)
    ]


def sweep(jobs, workers, log):
    """Yields (job, result) for the jobs and for the rest of their samples.

    Each result is added to the file `log` at once. A job that it already holds is run again only if it was wrong.
    """
    lines = log.read_text().splitlines(keepends=True) if log.exists() else []
    logged = dict(json.loads(line) for line in lines if line.endswith("]\n"))
    pending = collections.deque()

    def continuations(job, count):
        return [(*job[:-1], first) for first in range(SAMPLES_PER_JOB, count if job[-1] == 0 else 0, SAMPLES_PER_JOB)]

    for job in (queue := list(jobs)):
        result = logged.get(repr(job))
        if result is None or "wrong" in dict(result[1]):
            pending.append(job)
        else:
            queue += continuations(job, result[0])
            yield job, result
    with log.open("a", buffering=1) as file:
        for job, result in run_jobs(check_entry, pending, workers):
            print(json.dumps([repr(job), result]), file=file)
            pending.extendleft(continuations(job, result[0]) if result else ())
            yield job, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to check (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), help="in place of the usual four")
    parser.add_argument("--permuted", action="store_true", help="lay the operands out in other orders")
    parser.add_argument("--samples", type=int, default=0, help="at most this many for each entry and dtype")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="keeps results, for a later run to resume")
    options = parser.parse_args()
    dtypes = [options.dtype] if options.dtype else DTYPES
    jobs = jobs_for(options.names or ENTRIES, options.device, options.samples, dtypes, options.permuted)
    verdicts, total = collections.defaultdict(set), 0
    for (name, dtype, *_, first), result in sweep(jobs, options.workers, options.log):
        count, problems = result or (0, [("wrong", "the process died")])
        total += len(range(count)[first : first + SAMPLES_PER_JOB])
        verdicts[name].update(verdict for verdict, _ in problems)
        for verdict, reason in dict(problems).items():
            print(f"{verdict} {name} {dtype}: {reason}", flush=True)
    wrong = sum("wrong" in found for found in verdicts.values())
    whole = sum(not found for found in verdicts.values())
    print(f"{len(verdicts)} entries, {total} samples: {whole} compile and agree, {wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
