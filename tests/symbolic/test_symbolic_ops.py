"""Op rules on symbolic sizes and run-time numbers: one compilation must serve every call."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from tests.support.checks import assert_same, duplicate, gradients, strict


def assert_compiles(fn, calls, times=1):
    compiled = strict(fn, cache="symbolic values")
    for args in calls:
        mine, theirs = duplicate(args), duplicate(args)
        got, want = compiled(*mine), fn(*theirs)
        assert_same((got, mine), (want, theirs))
        assert_same(gradients(got, mine), gradients(want, theirs), strides=False)
    assert fulmen.cache_misses(compiled) == times, fulmen.explain(compiled)
    return compiled


def test_a_symbolic_slice_of_one_element_whose_stride_is_not_one(device):
    def fn(x, n):
        return x.mul_(2)[:n] + 1

    x = torch.arange(2.0, device=device)[::2].add_(1)
    compiled = strict(fn, cache="symbolic values")
    for n in (1, 0, 3):
        assert_same(compiled(*duplicate((x, n))), fn(*duplicate((x, n))))


def tensor(*shape, device):
    return torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)


def labels(x):
    return x.detach().argmax(-1)


ON_ROWS = {
    "broadcast": lambda rows, w: rows * w[0] + rows.sum(1, keepdim=True),
    "linear": lambda rows, w: F.silu(F.linear(rows, w, w[:, 0])),
    "transposed": lambda rows, w: (rows.t() * 2).t().reshape(-1, 2, 4).sin().sum(1),
    "layer_norm": lambda rows, w: F.layer_norm(rows, (8,), w[0], w[1]),
    "softmax": lambda rows, w: (rows.softmax(0), rows.log_softmax(1), rows.logsumexp(0)),
    "sums": lambda rows, w: (rows.sum(0), rows.mean(0), rows.norm(), rows.var(1)),
    "truth": lambda rows, w: ((rows > 0).any(0), (rows > 0).all()),
    "cross_entropy": lambda rows, w: F.cross_entropy(rows, labels(rows), reduction="sum"),
    "cat": lambda rows, w: torch.cat([rows, w, rows]).cos(),
    "pad": lambda rows, w: F.pad(rows, (1, 1, 0, 2)),
    "rearranged": lambda rows, w: (rows.flip(0), rows.repeat(2, 1), rows.tril(), torch.stack([rows, rows], 1)),
    "opaque": lambda rows, w: (rows.sort(1)[0], w.index_add(0, labels(rows) % 3, rows)),
    "indexed": lambda rows, w: (w[labels(rows) % 3], rows[torch.arange(len(rows), device=rows.device)]),
}


@pytest.mark.parametrize("counts", [(3, 0, 1, 5), (0, 4, 1), (1, 0, 4)], ids=str)
@pytest.mark.parametrize("name", ON_ROWS)
def test_a_size_that_depends_on_values_may_be_zero_or_one(name, counts, device):
    def fn(x, w, mask):
        return ON_ROWS[name](x[mask], w)

    x, w = tensor(6, 8, device=device), tensor(3, 8, device=device)
    assert_compiles(fn, [(x, w, torch.arange(6, device=device) < count) for count in counts])


ON_SIZES = {
    "shifted": lambda x: x[:, :-1].reshape(-1, x.size(-1)) * x[:, 1:].flatten(0, 1),
    "ends": lambda x: x[:, -1:] + x[:, :1] + x[:, -1].unsqueeze(1) + x[:, 0 : 2**63 - 1],
    "heads": lambda x: x.view(x.size(0), x.size(1), -1, 2).transpose(1, 2).softmax(-1),
    "halves": lambda x: x[:, : x.size(1) // 2].exp().sum(1) + x[:, x.size(1) // 2 :].mean(1),
    "chunks": lambda x: [part.exp() for part in x.chunk(2, 1)],
    "every_other": lambda x: x[:, ::2] * torch.arange(0, x.size(1), 2, device=x.device)[:, None],
    "rolled": lambda x: x.roll((1, -1), (0, 1)),
    "statistics": lambda x: (x.var(1), x.std((0, 1), correction=0), x.amax(1), x.argmin(0)),
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "soft_labels": lambda x: [
        F.cross_entropy(x, x.softmax(1), x[0, :, 0].detach(), label_smoothing=s) for s in (0, 0.1)
    ],
    "unflattened": lambda x: x.flatten(0, 1).exp().unflatten(0, (x.size(0), -1)).unflatten(2, (-1, 2)),
    "pooled": lambda x: F.max_pool1d(x, 2),
    "glu": lambda x: F.glu(x),
}


@pytest.mark.parametrize("name", ON_SIZES)
def test_sizes_are_not_pinned(name, device):
    assert_compiles(ON_SIZES[name], [(tensor(*shape, device=device),) for shape in ((3, 5, 8), (2, 2, 4), (7, 12, 6))])


ON_NUMBERS = {
    "arithmetic": lambda x, n, f: (x * f + n) / f - x.add(x, alpha=f),
    "optimizer": lambda x, n, f: x.addcdiv(x, x * x + 1, value=-f / n).lerp(x, f).addcmul(x, x, value=f),
    "power": lambda x, n, f: (x.abs() ** f, x**n, abs(f) ** x),
    "filled": lambda x, n, f: (x.masked_fill(x > f, n), torch.full_like(x, f), torch.where(x > 0, x, f)),
    "clamped": lambda x, n, f: (x.clamp(-n, f), F.hardtanh(x, -n, n), F.threshold(x, f, n)),
    "activations": lambda x, n, f: (F.leaky_relu(x, f), F.elu(x, f), F.softplus(x, n)),
    "integers": lambda x, n, f: ((x * 9).int() // n, (x * 9).long() % n, torch.arange(n, 3 * n, 2, device=x.device)),
    "positions": lambda x, n, f: (x[n] + x[:n].sum(0), x[n : n + 2].exp(), x.triu(n), F.pad(x, (n, 0))),
}


@pytest.mark.parametrize("name", ON_NUMBERS)
def test_numbers_are_not_pinned(name, device):
    x = torch.randn(8, 5, device=device, requires_grad=True)
    assert_compiles(ON_NUMBERS[name], [(x, 3, 0.7), (x, 2, -1.25), (x, 5, 3.0)])


@pytest.mark.parametrize("first", [(0, 0), (0, 1), (4, 0), (4, 1)], ids=str)
def test_an_opaque_result_that_is_traced_empty_or_thin_has_the_right_strides(first, device):
    compiled, x = strict(torch.narrow_copy, cache="symbolic values"), tensor(3, 4, 5, device=device)
    for start, length in (first, (2, 2), (1, 4)):
        assert_same(compiled(x, -1, start, length), torch.narrow_copy(x, -1, start, length))


def test_a_cache_is_written_in_place_at_any_position(device):
    def fn(cache, row, position):
        cache[position : position + 1] = row
        return cache[: position + 1].sum(0)

    cache, row = torch.zeros(9, 4, device=device), torch.randn(1, 4, device=device)
    compiled = assert_compiles(fn, [(cache, row, position) for position in (3, 2, 8)])
    assert "write_view" in str(fulmen.last_traces(compiled)[-1])


@pytest.mark.parametrize(
    ("dtype", "good", "bad"), [(torch.float16, 7.5, 1e5), (torch.float32, -7.5, -1e39), (torch.int8, 7, 128)]
)
def test_a_number_that_overflows_raises(dtype, good, bad, device):
    x = torch.zeros(4, dtype=dtype, device=device)
    compiled = assert_compiles(lambda x, number: x.masked_fill(x == 0, number), [(x, good), (x, good * 2)])
    with pytest.raises(RuntimeError, match="overflow"):
        compiled(x, bad)


def test_a_run_time_exponent_of_one_half_is_a_root(device):
    x = torch.tensor([-torch.inf, -0.0, 4.0], device=device)
    assert_compiles(torch.pow, [(x, 1.25), (x, 2.0), (x, 0.5), (x, -0.5)], times=3)


def test_the_maximum_of_no_rows_raises(device):
    x = torch.randn(4, 3, device=device)
    compiled = assert_compiles(lambda x: x[2:].amax(0), [(x,), (x[1:].clone(),)])
    with pytest.raises(IndexError, match="non-zero size"):
        compiled(x[2:].clone())
