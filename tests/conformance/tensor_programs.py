"""Cases like those of `programs`, about sizes, attention, precision and images."""

import torch
import torch.nn.functional as F
from observations import INF, raised, rand, snap, with_grads
from torch import nn

# Sizes that change between calls


def dynamic_interpolate_fractional_scale(jit):
    """A length times a float factor is floored as eager floors it, at every length."""
    f = jit(lambda x: (F.interpolate(x, scale_factor=1 / 49, mode="linear"), F.interpolate(x, scale_factor=0.7)))
    return [f(rand(1, 2, n)) for n in (100, 150, 98, 147, 196, 170, 490, 343)]


def dynamic_pad_to_multiple(jit):
    """Modulo and floor division of a negated size follow Python, padding of zero included."""

    def run(x):
        n = x.shape[0]
        padded = F.pad(x, (0, 0, 0, -n % 4), value=2.0)
        return padded.view(-1, 4, 3).sum(1), x * (-n // 3), x[(3 - n) % 5 :], (2 - n) % -3

    f = jit(run)
    return [f(rand(n, 3)) for n in (5, 6, 8, 11, 2, 12, 1, 3, 7)]


def dynamic_flip_of_repeats(jit):
    """Reversed, repeated and flattened indices stay right when the sizes are symbols."""
    f = jit(lambda x: ((x.t() * 2).reshape(-1).repeat_interleave(3).flip(0) + 1, x.flip(0, 1).roll(-4, 1).tril(-1)))
    return [f(rand(a, b)) for a, b in ((2, 3), (3, 4), (2, 2), (5, 3), (7, 2), (3, 3))]


def dynamic_diff_and_short_slices(jit):
    """Differences and slices past the end shrink to nothing at short lengths."""
    f = jit(lambda x: (torch.diff(x, n=3).sum(-1), x[:, -5:].cumsum(1), x[:, 4:-2].sum(1), x[:, 1::3] * 2))
    return [f(rand(2, n)) for n in (9, 12, 7, 6, 4, 3, 2, 15)]


def dynamic_overlapping_arguments(jit):
    """Two windows of one buffer are updated in order, as their lengths and overlap change."""

    def run(a, b):
        a.mul_(2)
        b.add_(a)
        return a.sum() + b.sum()

    f, seen = jit(run), []
    for n, start in ((3, 5), (4, 6), (5, 5), (4, 0), (2, 2), (6, 0)):
        base = torch.arange(12.0)
        seen.append((f(base[:n], base[start : start + n]), base))
    return seen


def dynamic_returned_views_with_grad(jit):
    """Views of an input that are returned have the shape and gradient of the present call."""
    f, seen = jit(lambda x: (x.transpose(0, 1)[1:].unsqueeze(0), x.reshape(-1, 2)[::2], x.diagonal())), []
    for a, b in ((4, 6), (6, 4), (2, 8), (10, 2)):
        x = rand(a, b, grad=True)
        outs = f(x)
        seen.append(([o.stride()[-1] for o in outs], with_grads(torch.cat([o.flatten() for o in outs]), x)))
    return seen


def dynamic_slice_at_tensor_offset(jit):
    """A cache slice whose bounds come from a tensor is written at the present offset."""

    def run(cache, cursor, piece):
        start = cursor[0]
        cache[:, start : start + piece.shape[1]] = piece
        cursor += piece.shape[1]
        return cache[:, : cursor[0]].mean(1)

    f, cache, cursor = jit(run), torch.zeros(2, 12), torch.zeros(2, dtype=torch.long)
    seen = [(f(cache, cursor, rand(2, n, seed=n)), snap(cache), snap(cursor)) for n in (3, 1, 1, 2, 4)]
    return seen, raised(f, cache, cursor, rand(2, 3)), cursor


# Attention


def attention_row_fully_masked(jit):
    """A query that may see no key gives NaN when written by hand and zeros through the fused op."""

    def run(q, k, v, keep):
        by_hand = (q @ k.mT / 4).masked_fill(~keep, -INF).softmax(-1) @ v
        return by_hand, F.scaled_dot_product_attention(q, k, v, keep)

    f, seen = jit(run), []
    for rows, grad in ((5, False), (5, True), (1, False)):
        q, k, v = (
            rand(2, 2, rows, 16, grad=grad),
            rand(2, 2, 7, 16, seed=1, grad=grad),
            rand(2, 2, 7, 16, seed=2, grad=grad),
        )
        keep = rand(2, 1, rows, 7, seed=3) > -0.5
        keep[0, 0, 0] = False
        by_hand, fused = f(q, k, v, keep)
        seen.append((by_hand, with_grads(fused, q, k, v) if grad else fused))
    return seen


def attention_row_of_lowest_floats(jit):
    """A row masked throughout with the lowest finite float averages the values, with eager's gradients."""
    f, seen = jit(lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m)), []
    for n in (6, 6, 20):
        q, k, v = (rand(2, 2, n, 16, seed=s, grad=True) for s in range(3))
        mask = torch.full((2, 1, n, n), torch.finfo(torch.float32).min).triu(1)
        mask[1, :, :, :2] = torch.finfo(torch.float32).min
        seen.append(with_grads(f(q, k, v, mask), q, k, v))
    return seen


def attention_default_scale_follows_width(jit):
    """The default scale follows the head width when that changes between calls."""
    f = jit(lambda q, k, v: F.scaled_dot_product_attention(q, k, v))
    return [
        f(*(rand(b, h, n, d, seed=s) for s in range(3)))
        for b, h, n, d in ((2, 2, 5, 16), (1, 3, 7, 32), (2, 2, 4, 8), (3, 2, 6, 48))
    ]


def attention_scale_is_a_tensor(jit):
    """A learnt temperature in hand-written attention is used, and gets its gradient."""
    f, seen = jit(lambda q, k, v, t: ((q @ k.mT) / t + torch.full((6, 6), -1e9).triu(1)).softmax(-1) @ v), []
    q, k, v = (rand(1, 2, 6, 16, seed=s) / 2 for s in range(3))
    for value in (2.0, 5.0, -3.0):
        t = torch.tensor(value, requires_grad=True)
        seen.append(with_grads(f(q, k, v, t), t))
    return seen


def attention_grouped_unequal_sizes(jit):
    """Grouped heads, a wider value, a custom scale and a causal flag computed from a size."""
    f, seen = (
        jit(
            lambda q, k, v, s: F.scaled_dot_product_attention(
                q, k, v, is_causal=q.shape[2] > 1, scale=s, enable_gqa=True
            )
        ),
        [],
    )
    for rows, keys, width, scale in ((4, 4, 32, 0.2), (3, 7, 32, 0.1), (1, 8, 16, 0.0), (6, 2, 16, -0.3)):
        q, k, v = (
            rand(2, 4, rows, 16, grad=True),
            rand(2, 2, keys, 16, seed=1, grad=True),
            rand(2, 2, keys, width, seed=2, grad=True),
        )
        seen.append(with_grads(f(q, k, v, scale), q, k, v))
    return seen


def attention_mask_layout_changes(jit):
    """Contiguous, transposed, sliced and expanded masks of one shape each apply properly."""
    f, big = jit(lambda q, m: F.scaled_dot_product_attention(q, q.flip(2), q, m)), rand(2, 2, 9, 11, seed=1)
    square = big[..., :5, :5].contiguous()
    masks = square, square.mT, big[..., 1:6, 3:8], big[..., :5, :10:2], big[:1, :1, :5, :1].expand(2, 2, 5, 5), square
    return [f(rand(2, 2, 5, 16), m) for m in masks]


def flex_mask_and_bias_change(jit):
    """flex_attention follows a captured bias and a new block mask, for every batch row."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    slope, seen = torch.tensor([0.1, 0.5]), []
    f = jit(lambda q, mask: flex_attention(q, q, q, lambda s, b, h, i, j: s + slope[h] * (j - i), block_mask=mask))

    def window(width):  # Not a default argument, whose change PyTorch's own flex_attention misses.
        return lambda b, h, i, j: (i >= j) & (i - j < width + b)

    for width in (2, 5):
        mask = create_block_mask(window(width), 2, None, 8, 8, device="cpu")
        seen.append(f(rand(2, 2, 8, 16), mask))
        slope.mul_(2)
    return seen


# Half precision


def half_overflow_is_seen_downstream(jit):
    """A float16 product that overflows is infinite to everything that reads it."""

    def run(x):
        big = x * x * 2
        return big / x, big.isinf(), big.nan_to_num(posinf=1.0), (x * 1e-9) * 1e4

    f = jit(run)
    return [f(torch.linspace(-400, 400, n).half()) for n in (40, 40, 7)]


def half_cast_after_product(jit):
    """An explicit cast to bfloat16 between a product and a float32 sum rounds."""
    f = jit(lambda x, w, b: (x @ w).bfloat16() + b)

    def whole(*shape, seed):
        return (rand(*shape, seed=seed) * 20).round()  # Sums are exact in any order.

    return [f(whole(n, 32, seed=n), whole(32, 17, seed=1), rand(17)) for n in (1, 5, 20)]


def half_rotary_bit_for_bit(jit):
    """Rotary arithmetic in bfloat16 rounds after each op, so it matches eager exactly."""

    def run(x, angle):
        left, right = x.chunk(2, -1)
        return (x * angle.cos().to(x.dtype) + torch.cat([-right, left], -1) * angle.sin().to(x.dtype)).float()

    f = jit(run)
    return [f(rand(2, n, 16).bfloat16(), rand(n, 16, seed=1)) for n in (5, 9, 3)]


def quantize_exponent_at_powers_of_two(jit):
    """An exponent taken by log2 and ceil is right at and beside exact powers of two."""
    f = jit(lambda x: (x.abs().log2().ceil().clamp(-127, 127) + 127).to(torch.uint8))
    powers = 2.0 ** torch.arange(-20.0, 21)
    return [f(x) for x in (powers, powers.nextafter(powers * 2), powers.nextafter(powers * 0), powers + 1e-7)]


# Complex numbers


def complex_conjugate_through_layers(jit):
    """Lazily conjugated values pass through a linear layer, real and imag, forward and backward."""
    layer = nn.Linear(3, 3, dtype=torch.cfloat)

    def run(z):
        h = layer(z.conj()).conj()
        return torch.complex(h.real.relu(), h.imag).mH.abs() + torch.vdot(z[0], h[1]).imag

    f, seen = jit(run), []
    for lazy in (False, True, False):
        z = torch.complex(rand(2, 3), rand(2, 3, seed=1)).requires_grad_()
        seen.append(with_grads(f(z.conj() if lazy else z), z, layer.weight))
    return seen


def complex_broadcast_and_strided_pairs(jit):
    """A broadcast sum touches real and imaginary parts properly; transposed pairs view as complex."""
    f = jit(lambda p, c: torch.view_as_real(torch.view_as_complex(p) + c + torch.ones(p.shape[0], 1, dtype=c.dtype)))
    return [f(rand(3, n, 2).transpose(0, 1), torch.tensor([1j, 2, 3 - 1j])) for n in (2, 4, 3)]


def complex_pseudo_inverse(jit):
    """A complex pseudo-inverse, which conjugates inside its kernel, has eager's value and gradient."""
    f = jit(lambda a: torch.linalg.pinv(a * 2))
    matrices = [torch.complex(rand(4, 3, seed=s), rand(4, 3, seed=s + 5)).cdouble().requires_grad_() for s in range(2)]
    return [with_grads(f(a), a) for a in matrices]


# Convolution, pooling and resizing


def pool_overhanging_window(jit):
    """With ceil_mode, the last window's divisor is right forward and backward, at each size."""
    f = jit(
        lambda x: (
            F.avg_pool2d(x, 3, 2, ceil_mode=True)
            + F.avg_pool2d(x, 3, 2, ceil_mode=True, count_include_pad=False) * F.max_pool2d(x, 3, 2, ceil_mode=True)
        )
    )
    return [with_grads(f(x), x) for x in (rand(1, 2, h, w, grad=True) for h, w in ((6, 6), (7, 8), (4, 9), (3, 4)))]


def pool_unpool_keeps_channels_last(jit):
    """Pooling, unpooling and convolving keep the memory format that eager keeps."""
    conv = nn.Conv2d(3, 4, 3, padding=1)

    def run(x):
        pooled, where = F.max_pool2d(x, 2, return_indices=True)
        back = F.max_unpool2d(pooled, where, 2)
        return (
            back,
            conv(back).relu(),
            F.interpolate(pooled, scale_factor=2.0),
            F.group_norm(x, 1),
            F.pad(x, (1, 1, 1, 1), "reflect"),
        )

    f = jit(run)
    formats = torch.channels_last, torch.contiguous_format, torch.channels_last, torch.channels_last
    return [
        [(o, o.stride()) for o in f(rand(2, 3, n, 6).to(memory_format=m))]
        for n, m in zip((4, 4, 6, 8), formats, strict=True)
    ]


def resize_nearest_picks_eagers_source(jit):
    """Nearest resizing by an odd factor picks eager's pixels, even if the size stays the same."""
    f = jit(lambda x, s: [F.interpolate(x, scale_factor=s, mode=m) for m in ("nearest", "nearest-exact", "bilinear")])
    return [
        f(rand(1, 2, h, w).double(), s)
        for h, w, s in ((1, 2, 1.3), (3, 2, 1.3), (5, 7, 1.1), (3, 3, 2.2), (10, 3, 0.7))
    ]


def resize_conv_pool_gradients(jit):
    """Gradients through a resize, a crop, a convolution and overlapping max pooling are eager's."""

    def run(x, w):
        h = F.conv2d(F.interpolate(x, scale_factor=(1.4, 1.7), mode="bicubic")[..., 1:-1, 2:], w, padding=1)
        return torch.where(h > 0, h, F.max_pool2d(h, 3, 1, 1)) + F.interpolate(h, size=(1, 1))

    f, w = jit(run), (rand(2, 2, 3, 3, seed=1) / 9).requires_grad_()
    return [with_grads(f(x, w), x, w) for x in (rand(1, 2, n, 5, grad=True) for n in (4, 6, 5))]


def pool_of_integers_is_refused(jit):
    """An op that eager does not have for a dtype, or a product of mixed dtypes, is refused as in eager."""
    pool, mix = (
        jit(lambda x: F.adaptive_avg_pool2d(x.argmax(0, keepdim=True), 3)),
        jit(lambda x: x.softmax(-1).half() @ x),
    )
    return [(raised(pool, rand(2, 4, 4)), raised(mix, rand(4, 4))) for _ in range(2)]
