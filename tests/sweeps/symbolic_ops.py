"""Runs OpInfo entries with symbolic sizes. One compiled function serves an entry's samples, each at several sizes.

With --derived, each size is computed from an argument's, so that the same compiled code also meets sizes 0 and 1.

python -m tests.sweeps.symbolic_ops [--derived] [--device cuda] [--samples N] [--workers N] [NAME ...]
"""

import argparse
import collections
import math
import os
import random
import sys
import types
import warnings

import torch
from torch.testing._internal.opinfo.core import SampleInput
from torch.utils._pytree import tree_leaves, tree_map

import fulmen
from tests.support.checks import duplicate
from tests.sweeps import ops
from tests.sweeps.parallel import run_jobs

MOST_ELEMENTS = 200_000

# Eager crashes on some sizes that these are not meant for. On CUDA a bad index does so too.
TRUSTS_ITS_SIZES = (
    "_native_batch_norm_legit",
    "_segment_reduce.lengths",
    "_segment_reduce.offsets",
    "linalg.ldl_solve",
    "nn.functional.embedding_bag",
    "nn.functional.pdist",
)
TRUSTS_ITS_SIZES_ON_CUDA = ("__getitem__", "repeat_interleave")

# Each gives the new size for one of a sample's sizes. The first three come after the sample itself, to catch a
# compilation that holds for fewer calls than it claims. If the last needs one of its own, the entry pins something.
RESIZINGS = (
    lambda size, sizes: size + 1,
    lambda size, sizes: max(sizes) + 3 if size == min(sizes) else size,
    lambda size, sizes: max(size // 2, 2),
    lambda size, sizes: size * 2,
    lambda size, sizes: size * 3,
    lambda size, sizes: size * 4,
)

DERIVED_RESIZINGS = (
    None,
    lambda size, sizes: 0 if size == min(sizes) else size,
    lambda size, sizes: 1 if size == min(sizes) else size,
    lambda size, sizes: 0 if size == max(sizes) else size,
    lambda size, sizes: 1 if size == max(sizes) else size,
    lambda size, sizes: size + 1,
)
MARGIN = 2


def with_margins(x):
    if not ops.is_dense(x):
        return x
    padded = x.new_zeros([size + MARGIN for size in x.shape])
    padded[(slice(MARGIN, None),) * x.ndim] = x.detach()
    return padded.requires_grad_(x.requires_grad)


def without_margins(item):
    if type(item) in (list, tuple):
        return type(item)([without_margins(part) for part in item])
    return item[(slice(MARGIN, None),) * item.ndim].clone() if ops.is_dense(item) else item


def on_derived_sizes(op):
    function = ops.call_of(op)

    def call(*args, **kwargs):
        return function(*without_margins(args), **{name: without_margins(item) for name, item in kwargs.items()})

    return types.SimpleNamespace(op=call, name=op.name)


def resized(sample, resize):
    """Tensors repeat or drop elements, and shapes follow them. Sizes 0 and 1 stay. None if that is not safe."""
    arguments = (sample.input, sample.args, sample.kwargs)
    tensors = [x for x in tree_leaves(arguments) if ops.is_dense(x)]
    sizes = {size for x in tensors for size in x.shape if size > 1}
    new_sizes = {size: resize(size, sizes) for size in sizes}
    has_indices = any(not x.is_floating_point() and x.dtype != torch.bool for x in tensors)
    shrinks = any(new < old for old, new in new_sizes.items())
    if has_indices and shrinks and any(x.is_cuda for x in tensors):  # A bad index would break the process.
        return None
    if any(math.prod(new_sizes.get(size, size) for size in x.shape) > MOST_ELEMENTS for x in tensors):
        return None

    def is_shape(item):
        is_list = isinstance(item, list | tuple) and item is not sample.args
        return is_list and all(type(n) is int for n in item) and max(item, default=0) >= 4

    def change(item):
        if is_shape(item):
            return type(item)([new_sizes.get(n, n) for n in item])
        if not ops.is_dense(item):
            return item
        x = item.detach()
        if shrinks and x.dtype in (torch.int32, torch.int64):
            x = torch.zeros_like(x)
        for dim, size in enumerate(item.shape):
            if size > 1:
                x = x.index_select(dim, torch.arange(new_sizes[size], device=x.device) % size)
        return x.requires_grad_(item.requires_grad)

    first, args, kwargs = tree_map(change, arguments, is_leaf=is_shape)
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


def variations(sample, may_resize, is_derived, rng):
    """Yields samples, and whether each should need no compilation of its own."""
    resizings = rng.sample(DERIVED_RESIZINGS, len(DERIVED_RESIZINGS)) if is_derived else (None, *RESIZINGS)
    for resize in resizings if may_resize else (None,):
        changed = resized(sample, resize) if resize else sample
        if changed is not None and is_derived:
            first, args, kwargs = tree_map(with_margins, (changed.input, changed.args, changed.kwargs))
            changed = SampleInput(first, args=args, kwargs=kwargs)
        if changed is not None:
            yield changed, resize is RESIZINGS[-1]


def check_entry(name, dtype, device, most_samples, is_derived):
    """Gives the number of calls checked, and (verdict, reason) for the samples that are not simply right."""
    warnings.simplefilter("ignore")
    torch._C._set_cudnn_allow_tf32(False)
    op = ops.ENTRIES[name]
    with_backward = op.supports_autograd and dtype.is_floating_point and dtype in op.supported_backward_dtypes(device)
    ops.seed_generators()
    samples = list(op.sample_inputs_func(op, device, dtype, with_backward))
    rng = random.Random(f"{name}{dtype}")
    samples = rng.sample(samples, min(most_samples, len(samples)))
    op = on_derived_sizes(op) if is_derived else op
    compiled = fulmen.jit(ops.call_of(op), fullgraph=True, cache="symbolic values", recompile_limit=10_000)
    may_resize = name not in TRUSTS_ITS_SIZES + (TRUSTS_ITS_SIZES_ON_CUDA if device == "cuda" else ())
    problems, count = [], 0
    for original in samples:
        for sample, is_familiar in variations(original, may_resize, is_derived, rng):
            before = len(fulmen.explain(compiled).recompilations)
            if raises(ops.call_of(op), sample):
                problem = None if raises(compiled, sample) else ("wrong", "only eager raised")
            else:
                count += 1
                problem = ops.check_sample(op, sample, dtype, with_backward, compiled)
                recompilations = fulmen.explain(compiled).recompilations[before:]
                if not problem and is_familiar and recompilations:
                    problem = ("pins", recompilations[0].reason)
            if problem:
                problems.append((problem[0], f"{' '.join(problem[1].split())[:200]} | {sample.summary()[:300]}"))
                break
    if device == "cuda":
        torch.cuda.synchronize()  # Ends a worker whose context is broken.
    return count, problems


def jobs_for(names, device, most_samples, is_derived):
    """One job for each entry, in the first dtype that it takes."""
    firsts = {
        name: next((t for t in ops.DTYPES if ops.ENTRIES[name].supports_dtype(t, device)), None) for name in names
    }
    return [(name, dtype, device, most_samples, is_derived) for name, dtype in firsts.items() if dtype]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to check (default: all)")
    parser.add_argument("--derived", action="store_true")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=8, help="at most this many for each entry")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    jobs = jobs_for(options.names or ops.ENTRIES, options.device, options.samples, options.derived)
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
