"""Runs OpInfo entries with symbolic sizes. One compiled function serves an entry's samples, each at several sizes.

python -m tests.sweeps.symbolic_ops [--device cuda] [--samples N] [--workers N] [NAME ...]
"""

import argparse
import collections
import os
import random
import sys
import warnings

import torch
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves, tree_map

import fulmen
from tests.checks import duplicate
from tests.sweeps import ops
from tests.sweeps.parallel import run_jobs

MOST_ELEMENTS = 200_000

# The sample itself, and three others. A compilation for the last means that the entry pins a size or a number.
GROWTHS = (1, 2, 3, 4)


def grown(sample, growth):
    """Sizes above 1 are multiplied by repeating the elements, as are lists of such sizes. Floats shrink a little."""
    arguments = (sample.input, sample.args, sample.kwargs)
    sizes = {size for x in tree_leaves(arguments) if ops.is_dense(x) for size in x.shape if size > 1}

    def is_shape(item):
        return isinstance(item, list | tuple) and all(type(n) is int for n in item) and max(item, default=0) >= 4

    def grow(item):
        if is_shape(item):
            return type(item)([n * growth if n in sizes else n for n in item])
        if ops.is_dense(item) and item.ndim > 0 and item.numel() * growth**item.ndim <= MOST_ELEMENTS:
            repeated = item.detach().repeat([growth if size > 1 else 1 for size in item.shape])
            return repeated.requires_grad_(item.requires_grad)
        return item * (1 - growth / 64) if type(item) is float else item

    first, args, kwargs = tree_map(grow, arguments, is_leaf=lambda item: item is not sample.args and is_shape(item))
    return SampleInput(first, args=args, kwargs=kwargs)


def raises(fn, sample):
    first, args, kwargs = tree_map(
        lambda x: duplicate(x.resolve_conj()) if ops.is_dense(x) else x, (sample.input, sample.args, sample.kwargs)
    )
    try:
        fn(first, *args, **kwargs)
    except Exception:
        return True
    return False


def check_entry(name, dtype, device, most_samples):
    """Gives the number of calls checked, and (verdict, reason) for the samples that are not simply right."""
    warnings.simplefilter("ignore")
    torch._C._set_cudnn_allow_tf32(False)
    op = ops.ENTRIES[name]
    with_backward = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes(device)
    ops.seed_generators()
    samples = list(op.sample_inputs_func(op, device, dtype, with_backward))
    samples = random.Random(f"{name}{dtype}").sample(samples, min(most_samples, len(samples)))
    compiled = fulmen.jit(ops.call_of(op), fullgraph=True, cache="symbolic values", recompile_limit=10_000)
    problems, count = [], 0
    for original in samples:
        for growth in GROWTHS:
            sample = original if growth == 1 else grown(original, growth)
            before = len(fulmen.explain(compiled).recompilations)
            if raises(ops.call_of(op), sample):
                problem = None if raises(compiled, sample) else ("wrong", "only eager raised")
            else:
                count += 1
                problem = ops.check_sample(op, sample, dtype, with_backward, compiled)
                recompilations = fulmen.explain(compiled).recompilations[before:]
                if not problem and growth == GROWTHS[-1] and recompilations:
                    problem = ("pins", recompilations[0].reason)
            if problem:
                problems.append((problem[0], f"{' '.join(problem[1].split())[:200]} | {sample.summary()[:300]}"))
                break
    if device == "cuda":
        torch.cuda.synchronize()  # Ends a worker whose context is broken.
    return count, problems


def jobs_for(names, device, most_samples):
    """One job for each entry, in the first dtype that it takes."""
    firsts = {
        name: next((t for t in ops.DTYPES if ops.ENTRIES[name].supports_dtype(t, device)), None) for name in names
    }
    return [(name, dtype, device, most_samples) for name, dtype in firsts.items() if dtype]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to check (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=8, help="at most this many for each entry")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    jobs = jobs_for(options.names or ops.ENTRIES, options.device, options.samples)
    entries, total = collections.Counter(), 0
    for (name, *_), result in run_jobs(check_entry, jobs, options.workers):
        count, problems = result or (0, [("wrong", "the process died")])
        total += count
        entries.update({verdict for verdict, _ in problems})
        for verdict, reason in dict(problems).items():
            print(f"{verdict} {name}: {reason}", flush=True)
    print(
        f"{len(jobs)} entries, {total} calls: {entries['pins']} pin, {entries['fallback']} fall back,",
        f"{entries['wrong']} wrong",
    )
    return int(entries["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
