"""The kernels of an unrolled loop share their compiled code, and still compute with their own numbers."""

import pytest
import torch

import fulmen
from benchmarks import compile_time
from checks import assert_same, before_fusion, check, strict
from fulmen.examine import get_fusions


def sources(trace):
    return [kernel.source for _, kernel in get_fusions(trace)]


def count_distinct(compiled):
    return len(set(sources(fulmen.last_traces(compiled)[-1])))


def steps_with_own_constants(steps, device):
    def fn(x):
        for step in range(steps):
            x = (x * (1 - step / 999)).sin() + step * -1e-3
        return x

    return fn, torch.randn(64, device=device, dtype=torch.float64)


def recurrence(steps, device):
    def fn(x, weight):
        state = x[0]
        for step in range(steps):
            state = (state @ weight + x[step]).tanh()
        return state

    return fn, torch.randn(steps, 3, 16, device=device), torch.randn(16, 16, device=device) / 8


def writes_to_rows(steps, device):
    def fn(x):
        out = torch.zeros_like(x)
        for row in range(1, steps):
            out[row] = out[row - 1] * 0.5 + x[row]
        return out

    return fn, torch.randn(steps, 8, device=device)


def wide_stack(count, device):
    return lambda x: torch.stack([x[:, i] * 2 + i for i in range(3 * count)], 1), torch.randn(
        4, 3 * count, device=device
    )


def tensors_of_many_sizes(count, device):
    def fn(*tensors):
        return [(x * 2, x.amax()) for x in tensors]

    return fn, *(torch.randn(2 + size, device=device) for size in range(count))


@pytest.mark.parametrize(
    "make", [steps_with_own_constants, recurrence, writes_to_rows, wide_stack, tensors_of_many_sizes]
)
def test_a_longer_program_has_no_more_code(make, device):
    short, long = (count_distinct(check(*make(length, device))) for length in (120, 240))
    assert long <= short + 2 < 24


def test_look_alikes_in_backward_and_with_symbolic_sizes(device):
    def fn(x):
        return torch.cat([(x[step, 1:] * (step + 2)).softmax(0)[step % 2 :] for step in range(9)]).cos()

    compiled = strict(fn, cache="symbolic values")
    for width in (12, 37, 64):
        x = torch.randn(9, width, device=device, requires_grad=True)
        got, want = compiled(x), fn(x)
        assert_same((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)), strides=False)


def test_numbers_of_every_kind_keep_their_values(device):
    floats = [0.1, -0.0, 0.0, 1e30, -1e-40, torch.inf, -torch.inf, torch.nan, -3.5]
    integers = [2, -1, 2**40, -(2**63), 2**63 - 1, 7, 100, -77, 5]

    def fn(xs, ns):
        results = [x.masked_fill(x > 0, number) for x, number in zip(xs, floats, strict=True)]
        return results, [(n ^ number, n // (3 + i)) for i, (n, number) in enumerate(zip(ns, integers, strict=True))]

    xs, ns = [torch.randn(7, device=device) for _ in floats], [torch.randint(99, (7,), device=device) for _ in integers]
    (got, whole), (want, exact) = strict(fn)(xs, ns), fn(xs, ns)
    assert_same(whole, exact)
    for a, b in zip(got, want, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(a.signbit() & ~a.isnan(), b.signbit() & ~b.isnan())


def test_the_segments_of_a_loop_that_reads_values_share_their_kernel(device):
    def fn(x):
        return [(x[row] * (row + 2)).sum().item() for row in range(40)]

    x = torch.randint(9, (40, 4, 16), device=device).float()
    compiled = strict(fn)
    assert compiled(x) == fn(x) == compiled(x)
    assert count_distinct(compiled) < 10


def test_a_result_does_not_depend_on_what_was_compiled_before(device):
    x = torch.randn(12, 1003, device=device)
    results = [strict(lambda x, row=row: (x[row] * (row + 2.5)).exp().sum())(x / 30) for row in (1, *range(2, 12), 1)]
    assert torch.equal(results[0], results[-1])


def test_a_segment_stores_no_temporary_whose_method_was_called(device):
    def fn(x):
        y = (x * 2).sin().cos()
        return y if y.sum() > 0 else -y

    trace = fulmen.last_traces(check(fn, torch.rand(4, device=device)))[-1]
    assert sum(len(kernel.flat_outs) for _, kernel in get_fusions(trace)) == 2


@pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernels_of_templates_are_shared_too(dtype):
    def fn(x, weight):
        return [torch.nn.functional.linear(x[step], weight).add(x[step + 1]).tanh() for step in range(30)]

    compiled = strict(fn)
    compiled(torch.randn(31, 4, 256, dtype=dtype), torch.randn(256, 256, dtype=dtype))
    listings = before_fusion(fulmen.last_traces(compiled))._segments[0].compile_for_cuda("sm_90")
    assert len({listing.split("\n", 2)[2] for listing in listings}) < 6


def test_the_benchmark_runs_each_program(capsys, monkeypatch):
    monkeypatch.setenv("FULMEN_CACHE_SIZE", "0")
    assert compile_time.main(["--scale", "0.004", "euler-steps", "wide-cat", "too-many-reads"]) == 0
    assert len([line for line in capsys.readouterr().out.splitlines() if line.startswith("| `")]) == 3
