"""Every way to write a matmul becomes `prims.matmul`, and the call that finally runs is still eager's."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import assert_same, before_fusion, check, gradients, library_calls, names, strict
from fulmen.core import prims
from fulmen.extend import FusionExecutor, OperatorExecutor

pytestmark = pytest.mark.usefixtures("library_products")

# For each: a function, the sizes of its operands, and the library call that it comes down to.
SPELLINGS = {
    "linear": (F.linear, [(2, 5, 8), (6, 8), (6,)], "linear"),
    "mm": (torch.mm, [(5, 8), (8, 6)], "mm"),
    "bmm": (torch.bmm, [(2, 5, 8), (2, 8, 6)], "bmm"),
    "addmm": (torch.addmm, [(5, 1), (5, 8), (8, 6)], "addmm"),
    "addmm with factors": (lambda *x: torch.addmm(*x, beta=0.5, alpha=3), [(6,), (5, 8), (8, 6)], "addmm"),
    "baddbmm": (lambda *x: torch.baddbmm(*x, alpha=0.3), [(2, 1, 6), (2, 5, 8), (2, 8, 6)], "baddbmm"),
    "matmul": (torch.matmul, [(3, 2, 5, 8), (2, 8, 6)], "bmm"),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), [(2, 5, 8), (2, 6, 8)], "bmm"),
    "tensordot": (lambda a, b: torch.tensordot(a, b, 2), [(5, 2, 4), (2, 4, 6)], "mm"),
}


def assert_canonical(fn, operands, call):
    compiled = strict(lambda *args: fn(*args))
    got, want = compiled(*operands), fn(*operands)
    assert torch.equal(got, want)
    traces = fulmen.last_traces(compiled)
    flat = before_fusion(traces)
    (line,) = [line for line in flat.bound_symbols if line.sym is prims.matmul]
    assert [inner.sym.name for inner in line.subsymbols] == library_calls(traces[-1]) == [call]
    by_shape = {(x.shape, x.dtype): x for x in operands}
    printed = flat.python_callable()(*(by_shape[x.shape, x.dtype] for x in flat.args))[0]
    assert torch.equal(printed.view_as(want), want)
    return compiled, got, want


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_is_one_op_in_forward_and_two_in_backward(name):
    fn, sizes, call = SPELLINGS[name]
    operands = [torch.randn(each, requires_grad=True) for each in sizes]
    compiled, got, want = assert_canonical(fn, operands, call)
    assert_same(gradients(got, operands), gradients(want, operands), strides=False)
    backward = fulmen.last_backward_traces(compiled)
    assert names(before_fusion(backward)).count("matmul") == 2 and "matmul" not in names(backward[-1])


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64], ids=str)
def test_dtypes_that_no_kernel_takes(dtype, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "blocked_matmul,small_cpu_matmul")
    assert_canonical(torch.mm, [torch.randint(9, sizes).to(dtype) for sizes in ((5, 8), (8, 6))], "mm")


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs grouped and scaled matmuls on the CPU")
def test_grouped_and_scaled():
    x, experts = torch.randn(24, 16).bfloat16(), torch.randn(3, 16, 32).bfloat16()
    assert_canonical(torch._grouped_mm, [x, experts, torch.tensor([8, 8, 24], dtype=torch.int32)], "_grouped_mm")

    def scaled(a, b, scale):
        return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.float32)

    codes = [each.to(torch.float8_e4m3fn) for each in (x, experts[0].T.contiguous().T)]
    assert_canonical(scaled, [*codes, torch.tensor(0.5)], "_scaled_mm")


def test_a_users_pass_sees_the_calls_and_kernels_still_take_them(monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "blocked_matmul")
    seen = []

    class Watcher(FusionExecutor):
        def fusion_pass(self, trace):
            seen.extend(library_calls(trace))
            return trace

    operands = [torch.randn(sizes, requires_grad=True) for sizes in ((5, 8), (6, 8))]
    compiled = check(lambda x, w: F.linear(x, w), *operands, executors=[Watcher("watcher"), "cpu_fusion"])
    assert seen == ["linear", "mm", "mm"]
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


def test_an_executor_means_torch_matmul_by_the_primitive():
    executor = OperatorExecutor("mine")
    executor.register_implementation(prims.matmul, execution_transform=lambda a, b: (a[..., None] * b).sum(-2))
    compiled = check(lambda a, b: (a @ b, F.linear(a, b)), *torch.randn(2, 4, 4), executors=[executor, "cpu_fusion"])
    assert library_calls(fulmen.last_traces(compiled)[-1]) == ["linear"]
