"""`cumsum` and its relatives are computed by the kernels of their neighbours."""

import pytest
import torch

import fulmen
from checks import assert_same, before_fusion, check, gradients, library_calls, names, strict
from emulated_cuda import run_on_cpu
from fulmen.examine import get_fusions
from gpu_kernels import cuda_kernels, shifted, widened

SCANS = {
    "cumsum": torch.cumsum,
    "cumprod": lambda x, dim: (1 + x / 64).cumprod(dim),
    "logcumsumexp": torch.logcumsumexp,
}

# Rows for one thread, part of a warp, a warp and a block, held or read in steps, and then few columns and many.
SHAPES = [
    ((33, 3), 1),
    ((7, 20), 1),
    ((300, 128), 1),
    ((5, 1031), 1),
    ((2, 40_004), 1),
    ((5000,), 0),
    ((300, 5), 0),
    ((3, 70, 12), 1),
    ((130, 8200), 0),
]


def assert_all_fused(compiled, forward, backward):
    for traces, count in ((fulmen.last_traces(compiled), forward), (fulmen.last_backward_traces(compiled), backward)):
        assert not library_calls(traces[-1]) and "prefix_scan" not in names(traces[-1])
        assert len(get_fusions(traces[-1])) == count


def assert_near(got, exact, tolerance=2e-5):
    for a, b in zip(got, exact, strict=True):
        assert (a - b).abs().max() <= tolerance * b.abs().max()


@pytest.mark.parametrize(("shape", "dim"), SHAPES, ids=str)
def test_a_cumsum_is_one_kernel_with_its_producer_and_its_consumer(shape, dim, device):
    def fn(x, y):
        return (x * y).cumsum(dim) * 2 - x

    # Whole numbers, whose sums do not depend on their order.
    x, y = (torch.randint(-4, 5, shape, device=device).float().requires_grad_() for _ in range(2))
    compiled = strict(fn)
    for first in (x, shifted(x.detach()).requires_grad_()):
        got, want = compiled(first, y), fn(first, y)
        assert torch.equal(got, want)
        for a, b in zip(*(torch.autograd.grad(each, (first, y), y.detach()) for each in (got, want)), strict=True):
            assert torch.equal(a, b)
    assert_all_fused(compiled, 1, 1)


@pytest.mark.parametrize(("name", "backward"), [("cumprod", 2), ("logcumsumexp", 1)])
@pytest.mark.parametrize(("shape", "dim"), [((9, 50), 1), ((2, 2500), 1), ((40, 24), 0)], ids=str)
def test_products_and_sums_of_exponentials(name, backward, shape, dim, device):
    def fn(x):
        return SCANS[name](x.sin(), dim) + 1

    x = torch.randn(shape, device=device, requires_grad=True)
    exact = x.detach().double().requires_grad_()
    compiled = strict(fn)
    got, want = compiled(x), fn(exact)
    assert_near([got, *gradients(got, x)], [want, *gradients(want, exact)])
    assert_all_fused(compiled, 1, backward)


@pytest.mark.parametrize("name", SCANS)
@pytest.mark.parametrize("dim", [0, 1])
def test_one_compilation_serves_every_length(name, dim, device):
    def fn(x):
        y = SCANS[name](x[1:, 1:], dim)
        return y - y.sum(dim, keepdim=True) / 7

    compiled = strict(fn, cache="symbolic values")
    for shape in [(6, 9), (2, 2), (3, 1301), (600, 5), (33, 65)]:
        x = torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
        got, want = compiled(x), fn(x)
        assert_same((got, gradients(got, x)), (want, gradients(want, x)), strides=False)
    assert fulmen.cache_misses(compiled) == 1


def test_rows_may_be_empty(device):
    compiled = strict(lambda x: (x[:, 2:].cumsum(1), x[:, 2:].cumsum(1).sum(1)), cache="symbolic values")
    for length in (7, 3, 2):
        x = torch.randn(4, length, device=device)
        assert_same(compiled(x), (x[:, 2:].cumsum(1), x[:, 2:].cumsum(1).sum(1)), strides=False)


@pytest.mark.parametrize("length", [77, 40_001])
def test_scans_share_a_kernel_with_reductions_and_each_other(length, device):
    def fn(x, table):
        below = x.softmax(1).cumsum(1)
        count = (x > 0).cumsum(1)
        return below / below.amax(1, keepdim=True), count.cumsum(1).sum(1), table[count % 5]

    compiled = check(fn, torch.randn(17, length, device=device), torch.randn(5, device=device))
    assert all(name.startswith("scan") for name in cuda_kernels(compiled, device))


def test_a_scan_that_is_read_elsewhere_is_stored(device):
    def fn(x):
        y = x.cumsum(1)
        return y[:, -1:] - y, y.t().cumsum(1), torch.cat([y[:, :1] * 0, y], 1), y.flip(1).cumsum(1).flip(1), y.sum(0)

    check(fn, torch.randn(12, 12, device=device, requires_grad=True))


def test_dtypes(device):
    def fn(mask, small, half):
        sums = mask.cumsum(1), small.cumsum(0), small.cumsum(1, dtype=torch.int8), half.cumsum(1, dtype=torch.float64)
        return *sums, small.cumprod(1), small.t().cumsum(-1, dtype=torch.float32), mask[:, :1].cumsum(1)

    small = torch.randint(-100, 100, (6, 37), dtype=torch.int8, device=device)
    check(fn, small > 0, small, torch.randn(6, 37, device=device).half())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_long_sum_is_as_accurate_as_eagers(dtype, device):
    x = torch.rand(4, 20_000, device=device).to(dtype)
    for dim, operand in ((1, x), (0, x.t().contiguous())):
        exact = widened(operand).cumsum(dim)
        error = (strict(torch.cumsum)(operand, dim) - exact).abs().max()
        assert error <= 1.5 * (operand.cumsum(dim) - exact).abs().max()


def test_infinities_and_nans(device):
    inf = torch.inf
    x = torch.tensor(
        [[-inf, -inf, 1, 2], [1, inf, inf, 0], [3, torch.nan, 1, 2], [200, 200, -200, -inf]], device=device
    )
    check(lambda x: (x.logcumsumexp(1), x.logcumsumexp(0), x.cumsum(1)), x)


def test_the_derivatives_of_a_product_with_zeros(device):
    x = torch.tensor([[2.0, 0, 3, 0, 5], [0, 2, 3, 4, 5], [1, 2, 3, 4, 0], [1, 2, 3, 4, 5]], device=device)
    check(lambda x: x.cumprod(1), x.clone().requires_grad_())

    def curvature(x):
        return torch.func.grad(lambda x: torch.func.grad(lambda x: x.cumprod(1).sum())(x).square().sum())(x)

    check(curvature, x)


def test_a_very_long_row(device):
    x = torch.randint(3, (100_000,), device=device)
    check(lambda x: (x + 1).cumsum(0) * 2, x)


@pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")
def test_the_cuda_kernels_in_an_emulator(tmp_path):
    def fn(operands):
        results = []
        for x in operands:
            sums, pullback = torch.func.vjp(lambda x: x.cumsum(1), x)
            results += [sums - sums.amax(1, keepdim=True), pullback(x)[0]]
        return results

    shapes = (33, 3), (7, 20), (2, 1031), (17, 33_000), (3, 9, 12)
    operands = [torch.randint(-4, 5, shape).float() for shape in shapes]
    compiled = strict(fn)
    want = compiled(operands)
    launches = run_on_cpu(before_fusion(fulmen.last_traces(compiled)), operands, tmp_path)
    got = [result for name, results in launches if name.startswith("scan") for result in results]
    assert all(any(torch.equal(a, b) for a in got) for b in want)
