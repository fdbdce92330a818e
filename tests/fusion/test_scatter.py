"""Scatters, and the gradients of what reads at indices, are computed by the kernels of their sources."""

import contextlib
import math

import pytest
import torch

import fulmen
from checks import NO_GPU, assert_same, before_fusion, check, deterministic, gradients, library_calls, names, strict
from emulated_cuda import run_on_cpu
from fulmen.examine import get_fusions
from gpu_kernels import cuda_kernels, widened


def whole(*sizes, device, dtype=torch.float32):
    """Small whole numbers, whose sums do not depend on their order."""
    return torch.randint(-3, 4, sizes, device=device).to(dtype)


def final_traces(compiled):
    return fulmen.last_traces(compiled)[-1], fulmen.last_backward_traces(compiled)[-1]


def assert_fused(trace):
    assert not library_calls(trace) and "scatter_reduce" not in names(trace)


def largest_stored(trace):
    return max(math.prod(each.shape) for line in trace.bound_symbols if line.sym.is_fusion for each in line.flat_outs)


def pass_messages(x, source, target, weight):
    for _ in range(2):
        x = (x + torch.zeros_like(x).index_add_(0, target, x[source] * weight[:, None])).relu()
    return x


def graph(nodes, edges, width, device, skew=1):
    source, target = (torch.rand(2, edges, device=device) ** skew * nodes).long().clamp(max=nodes - 1)
    return whole(nodes, width, device=device).requires_grad_(), source, target, whole(edges, device=device).sign()


def assert_same_exactly(compiled, fn, *args):
    got, want = compiled(*args), fn(*args)
    assert torch.equal(got, want)
    cotangent = whole(*want.shape, device=want.device).to(want.dtype)
    assert torch.equal(*(torch.autograd.grad(each, args[0], cotangent)[0] for each in (got, want)))


@pytest.mark.parametrize("width", [1, 6, 37, 64])
def test_messages_are_never_stored(width, device):
    args = graph(50, 700, width, device)
    compiled = strict(pass_messages)
    assert_same_exactly(compiled, pass_messages, *args)
    for trace in final_traces(compiled):
        assert_fused(trace)
        assert largest_stored(trace) <= max(50 * width, 700)
    assert sum(name == "scatter_sum" for name in cuda_kernels(compiled, device)) == 2


@pytest.mark.parametrize(("nodes", "skew"), [(20_000, 1), (20_000, 30), (7, 2)], ids=["even", "hubs", "few-rows"])
def test_the_layers_of_a_large_graph_share_one_sort(nodes, skew, device):
    edges = 270_001 if device == "cuda" else 33_001
    args = graph(nodes, edges, 128, device, skew)
    compiled = strict(pass_messages)
    got, want = compiled(*args), pass_messages(*widened(args))
    assert (got - want).abs().max() <= 1e-6 * want.abs().max()
    (got,), (want,) = gradients(got, args), gradients(want, args)
    assert (got - want).abs().max() <= 1e-5 * want.abs().max()
    for trace in final_traces(compiled):
        assert_fused(trace)
        assert names(trace).count("sort_lookups") in ((1,) if device == "cuda" else (0, 1))
        assert largest_stored(trace) < edges * 128 // 1.5


@pytest.mark.parametrize(("rows", "skew"), [(9000, 1), (9000, 30), (7, 2)], ids=["even", "hubs", "few-rows"])
def test_sorted_sums_of_halves_are_rounded_once(rows, skew, device):
    def fn(x, source, target):
        return x.index_add(0, target, x[source] * 2).relu()

    compiled = strict(fn, cache="symbolic values")
    for edges in (270_001 if device == "cuda" else 33_001, 65, 2):
        x, source, target, _ = graph(rows, edges, 128, device, skew)
        x = torch.nn.Parameter(x.bfloat16(), requires_grad=False)
        assert torch.equal(compiled(x, source, target), fn(x.float(), source, target).bfloat16())
        assert "sort_lookups" in names(fulmen.last_traces(compiled)[-1])


@pytest.mark.parametrize("sizes", [[(9, 40, 8), (5, 3, 3), (30, 2, 16)], [(300, 9001, 512), (7, 65, 16), (2, 3, 2)]])
def test_one_compilation_serves_every_graph(sizes, device):
    compiled = strict(pass_messages, cache="symbolic values")
    with deterministic() if sizes[0][0] > 100 else contextlib.nullcontext():
        for nodes, edges, width in sizes:
            assert_same_exactly(compiled, pass_messages, *graph(nodes, edges, width, device))
    assert fulmen.cache_misses(compiled) == 1


def test_there_may_be_no_messages(device):
    def fn(x, index, source):
        return x.index_add(0, index[2:], source[2:] * 2)

    compiled = strict(fn, cache="symbolic values")
    for count in (9, 3, 2):
        args = whole(5, 4, device=device), torch.randint(5, (count,), device=device), whole(count, 4, device=device)
        assert torch.equal(compiled(*args), fn(*args))


SCATTERS = {
    "index_add-first": lambda x, i, y: x.index_add(0, i[0, :4, 0], y[:4] * 2),
    "index_add-middle": lambda x, i, y: x.index_add(1, i[0, :, 0].int(), y, alpha=-2),
    "index_add-last": lambda x, i, y: x.transpose(1, 2).index_add(-1, i[0, :, 1], y.transpose(1, 2)),
    "scatter_add": lambda x, i, y: x.scatter_add(2, i, y + 1),
    "scatter_add-corner": lambda x, i, y: x.scatter_add(1, i[:3, :, :5], y[:3, :, :5]),
    "scatter_add-expanded": lambda x, i, y: x.scatter_add(1, i[:, :, :1].expand_as(y), y),
    "scatter_add-one-target": lambda x, i, y: x.scatter_add(2, i[:, :, :1].expand_as(y), y[:, :, :1].expand_as(y)),
    "scatter_add-one-row": lambda x, i, y: x[:1].scatter_add(0, i * 0, y),
    "index_put": lambda x, i, y: x.index_put((i[0, :2, :3] - 5,), y[0], accumulate=True),
    "index_put-adjacent": lambda x, i, y: x.permute(2, 0, 1).index_put((i[0, 0], i[1, :, :1]), y[0, 0, :6], True),
    "index_put-apart": lambda x, i, y: torch.ops.aten.index_put(x, (i[0, 0], None, i[1, 0]), y[0].t(), True),
    "index_put-in-place": lambda x, i, y: (x * 2).index_put_((i[0], i[1], i[2]), y[0, 0, 0], accumulate=True),
    "chain": lambda x, i, y: (x + 1).scatter_add_(0, i, y).scatter_add_(1, i, y).scatter_add(2, i, x),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_each_form_matches_eager(name, device):
    x, y = (whole(5, 6, 8, device=device).requires_grad_() for _ in range(2))
    compiled = check(SCATTERS[name], x, torch.randint(5, x.shape, device=device), y)
    assert_fused(fulmen.last_traces(compiled)[-1])


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("reduction", ["sum", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [False, True])
def test_reductions(reduction, include_self, device):
    def fn(x, index, y):
        results = [x.scatter_reduce(0, index, y, reduction, include_self=include_self)]
        if reduction != "sum":
            results.append(x.index_reduce(0, index[:, 0], y, reduction, include_self=include_self))
        return results

    x, y = torch.randn(9, 4, device=device), torch.randn(12, 4, device=device)
    y[0, 0] = torch.nan
    assert_fused(fulmen.last_traces(check(fn, x, torch.randint(8, y.shape, device=device), y))[-1])


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16, torch.float64], ids=str
)
def test_dtypes(dtype, device):
    def fn(x, index, y):
        return x.scatter_add(1, index, y), x if dtype == torch.bool else x.scatter_reduce(1, index, y, "amax")

    x, y = whole(3, 7, device=device).abs().to(dtype), whole(3, 200, device=device).abs().to(dtype)
    compiled = check(fn, x, torch.randint(6, y.shape, device=device), y)
    assert any(name.startswith("scatter") for name in cuda_kernels(compiled, device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_halves_are_added_up_in_float32(dtype, device):
    x, index = torch.zeros(3, 16, device=device, dtype=dtype), torch.randint(3, (9000,), device=device)
    source = torch.rand(9000, 16, device=device).to(dtype)
    exact = widened(x).index_add(0, index, widened(source))
    assert (strict(torch.index_add)(x, 0, index, source) / exact - 1).abs().max() <= torch.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_few_updates_do_not_widen_a_large_tensor(dtype, device):
    x = whole(1024, 1025, device=device, dtype=dtype).requires_grad_()
    compiled = strict(torch.gather)
    assert_same_exactly(compiled, torch.gather, x, 1, torch.randint(1015, 1025, (1024, 8), device=device))
    results = [each for _, kernel in get_fusions(final_traces(compiled)[1]) for each in kernel.flat_outs]
    assert results and all(each.dtype == dtype for each in results)


@pytest.mark.parametrize(
    "select",
    [
        lambda x, i: x[i],
        lambda x, i: x[:, i[0], i[1]],
        lambda x, i: x.index_select(1, i[0]),
        lambda x, i: x.flatten(1).gather(1, i),
    ],
    ids=["rows", "pairs", "index_select", "gather"],
)
def test_the_gradients_of_lookups_fuse(select, device):
    x = torch.randn(6, 7, 8, device=device, requires_grad=True)
    compiled = check(lambda x, i: select(x, i).sin(), x, torch.randint(6, (4, 30), device=device))
    backward = fulmen.last_backward_traces(compiled)[-1]
    assert_fused(backward)
    assert len(get_fusions(backward)) == 2  # One makes the zeros.


def test_what_is_updated_keeps_its_value_for_other_readers(device):
    def fn(x, index, y):
        base = x.sin()
        return base.index_add(0, index, y), base.index_add(0, index, base[:4]), base, x.index_add(0, index, y)

    check(
        fn,
        torch.randn(5, 3, device=device),
        torch.tensor([0, 0, 4, 1], device=device),
        torch.randn(4, 3, device=device),
    )


@pytest.mark.parametrize("bad", [5, -6, -1])
def test_bad_indices_raise_eagers_errors(bad):
    programs = [
        lambda x, i: x.index_add(0, i, x[:2]),
        lambda x, i: x.index_add(0, i.int(), x[:2]),
        lambda x, i: x[:, 0].index_add(0, i, x[0, :2]),
        lambda x, i: x.scatter_add(0, i[:, None], x),
        lambda x, i: x.index_put((i,), x[:2], accumulate=True),
        lambda x, i: (x.index_add(0, i, x[:2]), x + 1)[1],
    ]
    x, index = torch.ones(5, 3), torch.tensor([1, bad])
    for fn in programs:
        compiled = strict(fn)
        compiled(x, torch.tensor([1, 2]))
        try:
            want = fn(x, index)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                compiled(x, index)
        else:
            assert_same(compiled(x, index), want)
    assert x.eq(1).all()


@NO_GPU
@pytest.mark.parametrize("width", [1, 24])
def test_deterministic_mode_gives_the_same_bits_in_every_run(width):
    def fn(x, source, target, each):
        return x.index_add(0, target, x[source].sin()).scatter_add(0, each, x.gather(0, each))

    x = torch.randn(10, width, device="cuda", requires_grad=True)
    indices = (*torch.randint(10, (2, 50_000), device="cuda"), torch.randint(10, (5000, width), device="cuda"))
    compiled = strict(fn)
    gradients(compiled(x, *indices), x)
    with deterministic():
        runs = [(result := compiled(x, *indices), *gradients(result, x)) for _ in range(5)]
        want = fn(x.double(), *indices)
        for trace in final_traces(compiled):
            assert not any("fm_atomic" in kernel.source for _, kernel in get_fusions(trace))
    for got, exact in zip(runs[0], (want, *gradients(want, x)), strict=True):
        assert (got - exact).abs().max() <= 1e-4 * exact.abs().max()
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))


@NO_GPU
def test_deterministic_mode_may_be_turned_on_for_backward_alone():
    x, index = torch.randn(3, 8, device="cuda", requires_grad=True), torch.randint(3, (90_000,), device="cuda")
    compiled = strict(lambda x, index: x[index])
    gradients(compiled(x, index), x)
    results = [compiled(x, index) for _ in range(3)]
    with deterministic():
        first, *others = (gradients(result, x)[0] for result in results)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")
def test_the_cuda_kernels_in_an_emulator(tmp_path):
    def fn(x, index, y):
        rows = index[:, 0]
        vectors = x.index_add(0, rows, y * 2), x[:, :6].index_add(0, rows, y[:, :6])
        narrow = x.short().scatter_add(0, index, y.short()), x.half().scatter_reduce(0, index, y.half(), "amin")
        return *vectors, *narrow, x.scatter_add(0, index, y), x.double().scatter_reduce(0, index, y.double(), "amax")

    args = whole(9, 8, device="cpu"), torch.randint(8, (51, 8)), whole(51, 8, device="cpu")
    compiled = strict(fn)
    want = compiled(*args)
    trace, named = before_fusion(fulmen.last_traces(compiled)), dict(zip(("x", "index", "y"), args, strict=True))
    launches = run_on_cpu(trace, [named[arg.name] for arg in trace.args], tmp_path)
    got = [results[0] for name, results in launches if name.startswith("scatter")]
    assert len(got) == len(want) and all(any(a.dtype == b.dtype and torch.equal(a, b) for a in got) for b in want)


def test_the_cpus_sums_do_not_depend_on_the_threads():
    x, source, target, weight = graph(100, 3000, 600, "cpu")
    compiled, threads = strict(pass_messages), torch.get_num_threads()
    try:
        results = []
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(compiled(x.detach() / 7, source, target, weight))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*results)
