"""Compares strides with eager's, for chains of ops on operands with odd layouts and sizes of 0 and 1.

python -m tests.sweeps.layouts [--device cuda] [--first SEED] [--count N]
"""

import argparse
import random
import sys
import warnings

import torch
import torch.nn.functional as F

import fulmen

# `x` and `y` have one shape, `row` broadcasts to it, and `d` is one of its dimensions.
STEPS = """x + y; y * x; x - row; row * x; x / 255; 2 - x; x > 0; x == y; -x; x.relu(); x.sigmoid(); F.gelu(x); x.abs()
x ** 2; 2 ** x; x ** y; x.clamp(0, 1); x.clamp(min=y); x.maximum(row); x.where(y > 0, row); torch.where(x > 0, 1.0, y)
x.masked_fill(row > 0, 2); x.lerp(y, 0.3); x.addcmul(y, row); x % 3; x.long() << 1; x.long() // 2; x.logical_and(y)
x.float(); x.double(); x.long(); x.bool(); x.clone(); x.contiguous(); x.contiguous(memory_format=torch.channels_last)
x.to(memory_format=torch.channels_last); x.isnan(); x.nan_to_num(); x.xlogy(y); F.leaky_relu(x); F.logsigmoid(x)
x.clone().add_(y); x.clone().copy_(row); x.clone().zero_(); torch.zeros_like(x); torch.full_like(x, 2)
x.unsqueeze(d); x.squeeze(d); x.squeeze(); x.transpose(0, d); x.movedim(d, -1); x.narrow(d, 0, 1); x.select(d, 0)
x[..., ::2]; x[1:]; x[None]; x.expand(1, *x.shape); x.expand(2, 1, *x.shape); row.expand_as(x); x.view(x.shape)
x.reshape(x.shape); x.flatten(d); x.flatten(0, d); x.unflatten(d, (1, -1)); x.reshape(1, -1, 1); x.detach(); x.mT
x.chunk(2, d)[0]; x.unbind(d)[0]; x.diagonal(); x.diagonal(0, -1, 0); x.diag_embed(); x.tril(); x.flip(d); x.roll(1, d)
x.repeat([2] * x.dim()); x.repeat([1] * x.dim()); torch.cat([x, y], d); torch.cat([x], d); torch.stack([x, y], d)
torch.stack([x], -1); F.pad(x, (1, 0)); F.pad(x, (0, 0)); F.pad(x, (0, -1)); x.sum(d); x.sum(d, True); x.mean(d, True)
x.amax(d, True); x.max(d, True)[1]; x.argmax(d, True); x.any(d, True); x.var(d, correction=0, keepdim=True)
x.logsumexp(d, True); x.norm(dim=d, keepdim=True); x.softmax(d); x.log_softmax(d); F.layer_norm(x, x.shape[-1:])
F.rms_norm(x, x.shape[-1:], eps=0.1); F.group_norm(x, 1); F.batch_norm(x, None, None, training=True); F.instance_norm(x)
F.batch_norm(x, x.new_zeros(x.size(1)), x.new_ones(x.size(1))); F.normalize(x, dim=d); F.glu(x, d)
x.index_select(d, first); x.gather(d, y.long() * 0); x[first]; x[:, first]; x[y.long() * 0]
F.embedding(x.long() * 0, y.new_ones(2, 3)); x.slice_scatter(y, d); F.mse_loss(x, y, reduction="none")
F.binary_cross_entropy_with_logits(x, y, reduction="none"); F.smooth_l1_loss(x, y, reduction="none")
F.huber_loss(x, y, reduction="none"); F.cross_entropy(x, y[:, 0].long() * 0, reduction="none"); x @ y.mT
F.linear(x, x.new_ones(2, x.size(-1))); F.linear(x, x.new_ones(1, x.size(-1)), x.new_ones(1)); F.prelu(x, x.new_ones(1))
F.avg_pool2d(x, 1); F.max_pool2d(x, 1); F.adaptive_avg_pool2d(x, 1); F.interpolate(x, scale_factor=2.0)
F.interpolate(x, scale_factor=2.0, mode="bilinear"); F.pixel_shuffle(x, 1); F.pad(x, (1, 1, 0, 0), "replicate")
F.conv2d(x, x.new_ones(3, x.size(1), 1, 1)); F.conv2d(x, x.new_ones(1, x.size(1), 1, 1)); x.cumsum(d); x.sort(d)[0]
F.dropout(x, 0.5); x.erfinv(); x.new_ones(x.shape); x.scatter(d, y.long() * 0, 1)
F.scaled_dot_product_attention(x, y, y)"""
STEPS = STEPS.replace("\n", "; ").split("; ")


def laid_out(sizes, rng, device):
    """In any order, with gaps or repeats, and with any stride for a dimension of size 1."""
    order = list(range(len(sizes)))
    order = rng.choice([order, order[:1] + order[2:] + order[1:2], rng.sample(order, len(order))])
    strides, step = [0] * len(sizes), 1
    for dim in reversed(order):
        step *= rng.choice([1] * 9 + [2])
        is_odd = rng.random() < (0.3 if sizes[dim] == 1 else 0.03)
        strides[dim] = step if not is_odd else rng.choice([0, 1, 2, 50]) if sizes[dim] == 1 else 0
        step *= max(sizes[dim], 1)
    dtype = rng.choice([torch.float32] * 7 + [torch.uint8])
    return (torch.rand(step, device=device) * 3).to(dtype).as_strided(sizes, strides)


def make_case(seed, device, steps=None):
    """The source of a function that eager accepts, the function and its arguments."""
    rng = random.Random(seed)
    while True:
        sizes = [rng.choice([1, 1, 1, 2, 3, 4] * 5 + [0]) for _ in range(rng.choice([1, 2, 3, 4, 4, 4, 4, 5]))]
        row = [rng.choice([1, size]) for size in sizes][rng.randrange(len(sizes) + 1) :]
        first = torch.zeros(rng.choice([1, 2]), dtype=torch.long, device=device)
        args = *(laid_out(shape, rng, device) for shape in (sizes, sizes, row)), first
        chain = rng.choices(STEPS, k=steps or rng.randint(1, 3))
        source = "\n    ".join(["def fn(x, y, row, first):", f"d = {rng.randrange(len(sizes))}"])
        source += "".join(f"\n    x = {step}" for step in chain) + "\n    return x"
        scope = {"torch": torch, "F": F}
        exec(source, scope)
        try:
            if device == "cpu" or scope["fn"](*(arg.cpu() for arg in args)) is not None:  # A GPU would assert.
                scope["fn"](*args)
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue
        return source, scope["fn"], args


def check_layouts(seed, device):
    """A description of the difference from eager, or an empty string."""
    source, fn, args = make_case(seed, device)
    compiled, want = fulmen.jit(fn, fullgraph=True), fn(*args)
    for _ in range(2):
        got = compiled(*args)
        if (got.shape, got.stride()) != (want.shape, want.stride()):
            operands = [(arg.dtype, tuple(arg.shape), arg.stride()) for arg in args]
            return f"{source}\non {operands} gives strides {got.stride()}, not {want.stride()}"
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    wrong = 0
    for seed in range(options.first, options.first + options.count):
        if problem := check_layouts(seed, options.device):
            wrong += 1
            print(f"seed {seed}: {problem}", flush=True)
    print(f"{options.count} programs, {wrong} wrong")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
