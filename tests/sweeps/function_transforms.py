"""Compares the function transforms with torch.func on the entries of PyTorch's OpInfo database.

With --symbolic, one compilation has to serve each sample again at other sizes.

python -m tests.sweeps.function_transforms [--symbolic] [--device cuda] [--samples N] [--workers N] [NAME ...]
"""

import argparse
import collections
import functools
import os
import random
import sys
import warnings

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import fulmen
from tests.sweeps import ops, symbolic_ops
from tests.sweeps.parallel import run_jobs

# torch.func disagrees with a loop over the examples, and Fulmen does not.
WRONG_IN_PYTORCH = {("select_scatter", "grad of vmap")}

# Their tangents have to be symmetric, and those here are not.
SYMMETRIC = ("linalg.cholesky", "linalg.eigh", "linalg.eigvalsh")


def weights(tensors):
    """Constants that differ from element to element, and that compiled code makes alike."""
    return [torch.arange(x.numel(), device=x.device).to(x.dtype).cos().reshape(x.shape) for x in tensors]


def scalar(function):
    def total(*primals):
        outputs = function(*primals)
        return sum((out * out * weight).sum() for out, weight in zip(outputs, weights(outputs), strict=True))

    return total


def mapped(function, primals, others, in_dims):
    """Three examples of each. Integers repeat, since they may be indices."""

    def batch(x, dim):
        return x if dim is None else torch.stack([x, x * 0.75, x * 0.5] if x.is_floating_point() else [x] * 3, dim)

    tensors = [*primals, *others]
    dims = tuple(in_dims(at) for at in range(len(tensors)))
    return torch.vmap(function, dims, randomness="same")(*map(batch, tensors, dims))


def closed(function, others):
    return lambda *primals: function(*primals, *others)


def gradient(function, count):
    return torch.func.grad(scalar(function), tuple(range(count)))


def pulled_back(f, x, rest):
    outputs, pullback = torch.func.vjp(closed(f, rest), *x)
    return outputs, pullback(weights(outputs))


# Each takes a function of the floating point tensors `x` and the other tensors `rest`.
CHECKS = {
    "vjp": pulled_back,
    "jvp": lambda f, x, rest: torch.func.jvp(closed(f, rest), x, tuple(weights(x))),
    "grad of grad": lambda f, x, rest: gradient(gradient(f, len(x)), len(x))(*x, *rest),
    "jvp of grad": lambda f, x, rest: torch.func.jvp(closed(gradient(f, len(x)), rest), x, tuple(weights(x))),
    "vmap": lambda f, x, rest: mapped(f, x, rest, lambda at: -1),
    "vmap of the first": lambda f, x, rest: mapped(f, x, rest, lambda at: None if at else 0),
    "vmap of grad": lambda f, x, rest: mapped(gradient(f, len(x)), x, rest, lambda at: 0 if at else None),
    "grad of vmap": lambda f, x, rest: gradient(lambda *x: mapped(f, x, rest, lambda at: 0), len(x))(*x),
}


def program(check, function, args, kwargs):
    leaves, structure = tree_flatten((args, kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    places.sort(key=lambda at: not leaves[at].requires_grad)
    count = sum(leaves[at].requires_grad for at in places)

    def of_tensors(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], structure)
        outputs = [out for out in tree_leaves(function(*args, **kwargs)) if isinstance(out, torch.Tensor)]
        return [out for out in outputs if out.is_floating_point() or check in ("vmap", "vmap of the first")]

    tensors = tuple(leaves[at].detach().clone() for at in places)
    return CHECKS[check](of_tensors, tensors[:count], tensors[count:])


def check_sample(check, function, compiled, sample):
    arguments = (sample.input, *sample.args), sample.kwargs
    try:
        ops.seed_generators()
        want = program(check, function, *arguments)
    except Exception:
        return "skipped", ""
    try:
        ops.seed_generators()
        got = compiled(*arguments)
    except fulmen.CaptureError as error:
        return "fallback", str(error)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"
    problem = ops.difference(got, want, lambda index: None, torch.float64, True, False)
    return ("wrong", problem) if problem else ("agrees", "")


def check_entry(name, device, most_samples, is_symbolic, checks=tuple(CHECKS)):
    """Gives how many comparisons agreed, and (verdict, reason) for those that fell back or were wrong."""
    warnings.simplefilter("ignore")
    op = ops.ENTRIES[name]
    ops.seed_generators()
    random.seed(0)
    samples = list(op.sample_inputs_func(op, device, torch.float64, op.supports_autograd))
    if most_samples and len(samples) > most_samples:
        samples = random.Random(name).sample(samples, most_samples)
    has_forward_mode = op.supports_forward_ad and not name.startswith(SYMMETRIC)
    checks = [check for check in checks if has_forward_mode or "jvp" not in check]
    checks = [check for check in checks if (name, check) not in WRONG_IN_PYTORCH]
    function, agreed, problems = ops.call_of(op), 0, []
    resizes = is_symbolic and name not in symbolic_ops.TRUSTS_ITS_SIZES + symbolic_ops.TRUSTS_ITS_SIZES_ON_CUDA
    for sample in samples:
        others = [symbolic_ops.resized(sample, resize) for resize in symbolic_ops.RESIZINGS[::3]] if resizes else []
        for check in checks:
            cache = "symbolic values" if is_symbolic else None
            compiled = fulmen.jit(functools.partial(program, check, function), fullgraph=True, cache=cache)
            for each in filter(None, (sample, *others)):
                verdict, reason = check_sample(check, function, compiled, each)
                agreed += verdict == "agrees"
                if reason:
                    problems.append((verdict, f"{check}: {' '.join(reason.split())[:200]} | {each.summary()[:200]}"))
    return agreed, problems


def candidates(device):
    """Those with defined results in float64."""
    return [
        name
        for name, op in ops.ENTRIES.items()
        if torch.float64 in op.supported_dtypes(device) and not any(word in name for word in ("empty", "sparse"))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries to check (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, default=2, help="at most this many for each entry; 0 for all")
    parser.add_argument("--symbolic", action="store_true")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    names = options.names or candidates(options.device)
    jobs = [(name, options.device, options.samples, options.symbolic) for name in names]
    counts, entries = collections.Counter(), collections.Counter()
    for (name, *_), result in run_jobs(check_entry, jobs, options.workers):
        agreed, problems = result or (0, [("wrong", "the process died")])
        counts.update(agrees=agreed)
        counts.update(verdict for verdict, _ in problems)
        entries.update({verdict for verdict, _ in problems})
        for verdict, reason in problems:
            print(f"{verdict} {name} {reason}", flush=True)
    print(f"{len(names)} entries: {counts['agrees']} comparisons agree")
    for verdict in ("fallback", "wrong"):
        print(f"{verdict}: {counts[verdict]} comparisons in {entries[verdict]} entries")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
