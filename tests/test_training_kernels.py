"""How many kernels the bandwidth-bound parts of a training step become."""

import pytest
import torch
from torch import nn

import fulmen
from allocations import peak_bytes
from benchmarks import kernels
from checks import assert_same, check, gradients, kernel_count, library_calls, strict
from fulmen.examine import get_fusions

# The most kernels in forward and in backward, and what backward leaves to PyTorch.
EXPECTED = {
    "rms-norm": (1, 2, []),  # The second adds up the weight's gradient.
    "layer-norm": (1, 3, []),
    "rotary": (2, 2, []),  # One for queries and one for keys.
    "swiglu": (1, 1, []),
    "geglu": (1, 1, []),
    "softmax": (1, 1, []),
    "dropout": (2, 1, []),
    "embedding": (1, 0, ["embedding_dense_backward"]),
    "cross-entropy": (2, 2, []),  # One of each pair has a number for each row.
    "gather-labels": (1, 1, []),
    "gather-many": (1, 1, ["scatter_add"]),
}


@pytest.mark.parametrize("name", kernels.KERNELS)
def test_kernel_counts(name, device):
    kernel, (forward, backward, library) = kernels.KERNELS[name], EXPECTED[name]
    compiled = strict(kernel.function)
    compiled(*kernel.operands(kernels.Maker(kernels.ROWS[device] // 16, device, torch.bfloat16)))
    traces = fulmen.last_traces(compiled), fulmen.last_backward_traces(compiled)
    assert kernel_count(compiled) <= forward and len(get_fusions(traces[1][-1])) <= backward
    assert library_calls(traces[1][-1]) == library
    if name == "cross-entropy" and fulmen._C.cuda_compiler_available():
        sources = [source for each in traces for source in each[-2]._segments[0].compile_for_cuda("sm_90")]
        assert any("exp_sum" in source for source in sources)  # The maximum and the sum in one pass.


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
    assert kernel_count(compiled) == 2


def test_an_input_that_no_derivative_reads_is_not_saved(device):
    x = torch.ones(4, device=device, requires_grad=True) * 2
    out = strict(lambda x: -x)(x)
    x.detach().zero_()
    assert torch.autograd.grad(out.sum(), x)[0].tolist() == [-1] * 4
