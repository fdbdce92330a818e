"""How many kernels the bandwidth-bound parts of a training step become."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from allocations import peak_bytes
from benchmarks import kernels
from checks import NO_GPU, assert_same, before_fusion, check, gradients, kernel_count, library_calls, strict
from examples.agreement import relative_error
from fulmen._ops.philox import philox
from fulmen.examine import get_fusions

# The most kernels in forward and in backward, and what backward leaves to PyTorch.
EXPECTED = {
    "rms-norm": (1, 2, []),  # The second adds up the weight's gradient.
    "F.rms_norm": (1, 2, []),
    "layer-norm": (1, 3, []),
    "rotary": (2, 2, []),  # One for queries and one for keys.
    "swiglu": (1, 1, []),
    "geglu": (1, 1, []),
    "softmax": (1, 1, []),
    "dropout": (2, 1, []),
    "embedding": (1, 0, ["embedding_dense_backward"]),
    "cross-entropy": (2, 2, []),  # One of each pair has a number for each row.
    "gather-labels": (1, 1, []),
    "gather-many": (1, 3, []),
}


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_kernel_counts(name, device):
    kernel, (forward, backward, library) = kernels.KERNELS[name], EXPECTED[name]
    compiled = strict(kernel.function)
    compiled(*kernel.operands(kernels.Maker(kernels.ROWS[device] // 16, device, torch.bfloat16)))
    traces = fulmen.last_traces(compiled), fulmen.last_backward_traces(compiled)
    if name == "embedding" and device == "cuda":
        backward, library = 2, []
    assert kernel_count(compiled) <= forward and len(get_fusions(traces[1][-1])) <= backward
    assert library_calls(traces[1][-1]) == library
    if name == "cross-entropy" and fulmen._C.cuda_compiler_available():
        sources = [source for each in traces for source in before_fusion(each)._segments[0].compile_for_cuda("sm_90")]
        assert any("exp_sum" in source for source in sources)  # The maximum and the sum in one pass.


@NO_GPU
def test_the_casts_of_many_weights_share_launches():
    model = nn.Sequential(*(nn.Linear(64 + 8 * i, 72 + 8 * i) for i in range(12))).cuda()

    def fn(x):
        with torch.autocast("cuda", torch.bfloat16):
            return model(x)

    compiled, x, weights = strict(fn), torch.randn(4096, 64, device="cuda"), list(model.parameters())
    got, want = (torch.autograd.grad(each(x).float().square().sum(), weights) for each in (compiled, fn))
    assert all(relative_error(mine, eagers) < 2e-2 for mine, eagers in zip(got, want, strict=True))
    assert kernel_count(compiled) < len(weights)


def test_the_benchmark_reports_both_passes(device, capsys):
    arguments = f"--device {device} --rows 16 --duration 0 -k swiglu gather-many --limit 0"
    assert kernels.main(arguments.split()) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "%" in line]
    assert [row[1] for row in rows] == ["forward", "backward", "backward"]
    assert all("%" in row[2] and not row[3] and "%" in row[4] for row in rows)


@pytest.mark.parametrize(
    "select", [lambda x, i: x.gather(1, i), lambda x, i: x[i], lambda x, i: x.index_select(0, i[0])]
)
def test_a_selections_gradient_is_added_to_its_zeros_in_place(select, device):
    x, index = torch.randn(512, 512, device=device, requires_grad=True), torch.randint(512, (2, 9), device=device)
    compiled = check(select, x, index, cuda_graphs=False)
    assert peak_bytes(lambda: gradients(compiled(x, index), x), device) < 1.5 * x.nbytes


def test_small_inputs_that_eager_does_not_save_are_copied_by_one_kernel(device):
    def fn(x, weights):
        for weight in weights:
            x = (x * weight.float()).sin()
        return x

    def run(f):
        torch.manual_seed(0)
        x = torch.randn(4, 64, device=device, requires_grad=True)
        weights = [nn.Parameter(torch.randn(64, device=device).bfloat16()) for _ in range(3)]
        out = f(x, weights)
        for weight in weights:
            weight.detach().zero_()
        return gradients(out, [x, weights])

    compiled = strict(fn)
    assert_same(run(compiled), run(fn))
    assert kernel_count(compiled) <= 2


def test_an_input_that_no_derivative_reads_is_not_saved(device):
    x = torch.ones(4, device=device, requires_grad=True) * 2
    out = strict(lambda x: -x)(x)
    x.detach().zero_()
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("seed", "counter", "stream", "words"),
    [  # The known answers that come with Random123.
        (0, 0, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, -1, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_the_published_words(seed, counter, stream, words):
    assert philox(*map(torch.tensor, (seed, counter, stream, range(4)))).tolist() == words


def dropped_and_normed(x, residual):
    return F.layer_norm(F.dropout(x, 0.1) + residual, x.shape[-1:]), F.dropout(x.relu(), 0.7), torch.rand_like(x[0])


@NO_GPU
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{"cuda_graphs": False}, {"cuda_graphs": True}])
def test_a_large_dropout_draws_eagers_numbers_inside_its_kernel(dtype, options):
    def run(fn, rows):
        torch.manual_seed(2**63 + rows)
        x, residual = (torch.randn(rows, 1024, device="cuda", dtype=dtype, requires_grad=True) for _ in range(2))
        results = fn(x, residual)
        return results, results[1] == 0, gradients(results, [x, residual]), torch.cuda.get_rng_state()

    compiled = strict(dropped_and_normed, **options)
    for rows in (4099, 4099, 4099, 4099, 4099, 5000, 3):
        assert_same(run(compiled, rows), run(dropped_and_normed, rows))
        assert rows == 3 or "native_dropout" not in library_calls(fulmen.last_traces(compiled)[-1])
    assert not options.get("cuda_graphs") or fulmen.explain(compiled).cuda_graph_replays > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("padding", "is_tied"), [(None, False), (3, True)])
def test_an_embeddings_gradient_with_rare_and_frequent_tokens(dtype, padding, is_tied, device):
    def fn(table, tokens):
        x = F.embedding(tokens, table, padding)
        return F.linear(x[0, :4], table).mean() + x if is_tied else x

    table = torch.randn(3000, 520, device=device).div(20).to(dtype).requires_grad_()
    compiled = strict(fn)
    for length in (1700, 1801, 5):
        tokens = (torch.rand(3, length, device=device) ** 12 * 2999).long()
        exact = table.detach().double().requires_grad_()
        cotangent = torch.randn(3, length, 520, device=device).to(dtype)
        (got,) = torch.autograd.grad(compiled(table, tokens), table, cotangent)
        (want,) = torch.autograd.grad(fn(exact, tokens), exact, cotangent.double())
        assert relative_error(got, want) < (1e-5 if dtype == torch.float32 else 0.01 if device == "cuda" else 0.2)
        assert is_tied or torch.equal(got.any(1), want.any(1))
        backward = fulmen.last_backward_traces(compiled)
        if device == "cuda":
            assert "embedding_dense_backward" not in library_calls(backward[-1])
        elif fulmen._C.cuda_compiler_available():
            assert "fulmen_sum_rows" in "".join(backward[-2]._segments[0].compile_for_cuda("sm_90"))


@pytest.mark.parametrize("offset", [0, 300])
def test_a_large_batch_norm_reads_its_input_twice_each_way(offset, device):
    def fn(x, weight, bias, mean, variance):
        return F.batch_norm(x, mean, variance, weight, bias, training=True, momentum=1.0)

    x = (torch.randn(64, 32, 32, 64, device=device) + offset).half().permute(0, 3, 1, 2).requires_grad_()
    args = [x, *(torch.rand(64, device=device, requires_grad=i < 2) for i in range(4))]
    exact = [each.detach().double().requires_grad_(each.requires_grad) for each in args]
    compiled = strict(fn)
    got, want = compiled(*args), fn(*exact)
    pairs = zip([got, *args[3:], *gradients(got, args)], [want, *exact[3:], *gradients(want, exact)], strict=True)
    assert max(relative_error(*pair) for pair in pairs) < 1e-3
    for trace in (fulmen.last_traces(compiled)[-1], fulmen.last_backward_traces(compiled)[-1]):
        kernels = [line for line in trace.bound_symbols if line.sym.is_fusion]
        readers = [line for line in kernels if any(math.prod(each.shape) == x.numel() for each in line.args)]
        assert len(readers) <= 3  # The third samples it.
