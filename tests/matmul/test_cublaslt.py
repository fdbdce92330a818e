"""Large half-precision products, which go to cuBLASLt without PyTorch."""

import math
import os
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import fulmen
from checks import gradients, layout, names, on_hopper, profiled, strict
from examples.agreement import relative_error
from fulmen._ops import primitives
from processes import PATIENCE, context

pytestmark = pytest.mark.usefixtures("library_products")

ROWS, INNER, OUTER = 4096, 1024, 1536


def randn(*sizes, dtype=torch.bfloat16):
    return (torch.randn(sizes, device="cuda") / sizes[-1] ** 0.25).to(dtype).requires_grad_()


def layer(dtype=torch.bfloat16):
    return [randn(*sizes, dtype=dtype) for sizes in ((4, ROWS // 4, INNER), (OUTER, INNER), (OUTER,))]


def agree(fn, *args, compiled=None):
    """Results and gradients are as near to float32's as eager's are, and are laid out alike."""
    compiled = compiled or strict(fn)

    def outcome(function, operands):
        results = tree_leaves(function(*operands))
        return [*results, *gradients(results, operands)]

    exact = outcome(fn, tree_map_only(torch.Tensor, lambda x: x.detach().float().requires_grad_(x.requires_grad), args))
    want = outcome(fn, args)
    for _ in range(2):
        for mine, eagers, right in zip(outcome(compiled, args), want, exact, strict=True):
            assert relative_error(mine, right) <= 1.2 * relative_error(eagers, right) + 1e-5
            assert (mine.dtype, layout(mine)) == (eagers.dtype, layout(eagers))
    return compiled


def forward_names(compiled):
    return names(fulmen.last_traces(compiled)[-1])


def written_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_primitives_run_on_pytorch_too(has_bias, device):
    left, right, addend = (torch.randn(sizes, device=device) for sizes in ((6, 5), (5, 4), (2, 3, 4)))
    bias = torch.randn(4, device=device) if has_bias else None
    product = F.linear(left, right.T, bias)
    gelu = F.gelu(product, approximate="tanh").view(2, 3, 4)
    got = [primitives.mm_add(left, right, bias, addend), primitives.mm_gelu(left, right, bias, (2, 3, 4), None)]
    got += primitives.mm_gelu(left, right, bias, (2, 3, 4), (6, 4))
    torch.testing.assert_close(got, [product.view(2, 3, 4) + addend, gelu, gelu, product], atol=1e-3, rtol=1e-3)
    assert all(result._base is None for result in got)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("gelu", [written_gelu, lambda x: F.gelu(x, approximate="tanh")])
def test_a_gelu_in_training_keeps_its_input(gelu, has_bias, dtype):
    def fn(x, up, bias, down):
        return F.linear(gelu(F.linear(x, up, bias if has_bias else None)), down) + bias[0]

    operands = [*layer(dtype), randn(INNER, OUTER, dtype=dtype)]
    compiled = agree(fn, *operands)
    (line,) = [line for line in fulmen.last_traces(compiled)[-1].bound_symbols if line.sym.name == "mm_gelu"]
    assert len(line.output) == 2
    assert not {"aten::addmm", "aten::mm", "aten::gelu"} & profiled(lambda: compiled(*operands))


@on_hopper
@pytest.mark.parametrize(
    "activation", [F.gelu, lambda x: written_gelu(x).clamp(-10, 10), lambda x: written_gelu(x) * x]
)
def test_other_activations_in_training_stay_in_kernels(activation):
    assert "mm_gelu" not in forward_names(agree(lambda *args: activation(F.linear(*args)), *layer()))


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_residual_is_added_by_the_product(has_bias, dtype):
    def fn(x, weight, bias, residual):
        return F.rms_norm(residual + F.linear(x, weight, bias if has_bias else None), (OUTER,)) * bias

    operands = [*layer(dtype), randn(4, ROWS // 4, OUTER, dtype=dtype)]
    before = operands[-1].detach().clone()
    compiled = agree(fn, *operands)
    assert "mm_add" in forward_names(compiled) and torch.equal(operands[-1], before)
    assert "fulmen::mm_add" in (events := profiled(lambda: compiled(*operands))) and "aten::add_" not in events


@on_hopper
def test_the_gradients_from_sibling_products_are_added_by_them():
    weights = [randn(OUTER, INNER) for _ in range(3)]
    compiled = agree(lambda x, *weights: [F.linear(x, weight) for weight in weights], layer()[0], *weights)
    backward = fulmen.last_backward_traces(compiled)[-1]
    assert names(backward).count("mm_add") == 2 and not fulmen.examine.get_fusions(backward)


@on_hopper
@pytest.mark.parametrize("has_bias", [False, True])
def test_an_unused_sibling_gives_its_weight_no_gradient(has_bias):
    def fn(x, weights, biases):
        parts = [F.linear(x, weight, bias if has_bias else None) for weight, bias in zip(weights, biases, strict=True)]
        return [part * 3 for part in parts]

    widths = (896, 128, 128)
    operands = randn(4, 4096, 896), [randn(width, 896) for width in widths], [randn(width) for width in widths]
    compiled = agree(fn, *(operands if has_bias else (*operands[:2], [None] * 3)))
    _, keys, _ = compiled(*operands)
    assert [grad is None for grad in gradients(keys, operands[1])] == [True, False, True]


@on_hopper
def test_a_result_of_an_epilogue_may_be_changed_in_place():
    def fn(x, weight, bias, residual):
        return F.linear(x, weight, bias) + residual

    compiled = strict(fn)
    agree(lambda *args: fn(*args).mul_(2), *layer(), randn(4, 1024, OUTER), compiled=lambda *a: compiled(*a).mul_(2))
    assert "mm_add" in forward_names(compiled)


@on_hopper
@pytest.mark.parametrize("budget", [None, 0])
def test_epilogues_in_checkpointed_regions(budget):
    def block(x, up, bias):
        return x + written_gelu(F.linear(x, up, bias)) @ up / 8

    def fn(x, up, bias):
        return checkpoint(block, checkpoint(block, x, up, bias, use_reentrant=False), up, bias, use_reentrant=False)

    assert "mm_gelu" in forward_names(agree(fn, *layer(), compiled=strict(fn, memory_budget=budget)))


ARRANGEMENTS = {
    "rows": lambda rows, columns: randn(rows, columns),
    "columns": lambda rows, columns: randn(columns, rows).T,
    "spaced": lambda rows, columns: randn(rows, columns + 64)[:, 8 : 8 + columns],
    "misaligned": lambda rows, columns: randn(rows, columns + 8)[:, 1 : 1 + columns],
    "odd stride": lambda rows, columns: randn(rows, columns + 1)[:, :columns],
    "stepped": lambda rows, columns: randn(rows, 2 * columns)[:, ::2],
    "repeated": lambda rows, columns: randn(1, columns).expand(rows, columns),
}


@on_hopper
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_every_layout_of_an_operand(arrangement, position):
    sizes = (ROWS, OUTER), (ROWS, INNER), (INNER, OUTER)
    operands = [ARRANGEMENTS[arrangement if i == position else "rows"](*sizes[i]).detach() for i in range(3)]
    agree(lambda addend, left, right: [torch.addmm(addend, left, right), left @ (right * 2) + addend], *operands)


@on_hopper
def test_epilogues_for_symbolic_rows():
    def fn(x, up, bias):
        return x + F.gelu(F.linear(x, up, bias), approximate="tanh") @ up

    weight, bias = map(torch.nn.Parameter, layer()[1:])
    compiled = strict(fn, cache="symbolic values", cuda_graphs=False)
    for rows in (4096, 5001, 40, 3000, 2):
        agree(fn, x := randn(rows, INNER), weight, bias, compiled=compiled)
    assert {"fulmen::mm_add", "fulmen::mm_gelu"} <= profiled(lambda: compiled(x, weight, bias))
    assert fulmen.cache_misses(compiled) == 1


@on_hopper
@pytest.mark.parametrize("sizes", [(4104, 1024, 1536), (768, 16384, 768), (512, 8192, 2048), (2056, 2048, 8192)])
@pytest.mark.parametrize("product", [torch.mm, lambda left, right: F.linear(left, right.T.contiguous())])
def test_trying_algorithms_changes_no_bit(product, sizes):
    left, right = randn(*sizes[:2]).detach(), randn(*sizes[1:]).detach()
    compiled = strict(product, cuda_graphs=False)
    first = compiled(left, right)
    assert relative_error(first, left.float() @ right.float()) < 0.003
    assert all(torch.equal(compiled(left, right), first) for _ in range(200))


@on_hopper
def test_trying_algorithms_adds_a_term_that_is_overwritten_only_once():
    def fn(left, right, other):
        return left @ right + other @ right

    operands = [randn(*sizes).detach() for sizes in ((4120, INNER), (INNER, OUTER), (4120, INNER))]
    compiled = strict(fn, cuda_graphs=False)
    first = compiled(*operands)
    assert all(torch.equal(compiled(*operands), first) for _ in range(40))


def kernels_of_a_product(cache):
    """Those of the second call, of the calls in which algorithms may still be tried, and of those afterwards."""
    os.environ["FULMEN_CACHE_DIR"] = str(cache)
    left, right = randn(4112, INNER).detach(), randn(INNER, OUTER).detach()
    compiled = strict(torch.mm, cuda_graphs=False)

    def kernels(launches):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(launches):
                compiled(left, right)
                torch.cuda.synchronize()
        on_gpu = {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA}
        return {name for name in on_gpu if not name.startswith("Memset")}

    return [kernels(launches) for launches in (1, 1, 200, 10)][1:]


@on_hopper
def test_a_second_process_takes_the_fastest_algorithm_from_the_cache(tmp_path):
    def in_a_new_process():
        with context.Pool(1) as pool:
            return pool.apply_async(kernels_of_a_product, [tmp_path]).get(PATIENCE)

    second_call, later_calls, chosen = in_a_new_process()
    assert len(second_call) > len(chosen) == 1
    assert second_call >= later_calls >= chosen
    (entry,) = (tmp_path / "kernels").iterdir()
    assert "4112 x 1536 x 1024" in entry.read_text()
    assert in_a_new_process() == [chosen] * 3


@on_hopper
def test_threads_and_streams_share_a_product():
    x, weight, bias = (tensor.detach() for tensor in layer())
    compiled, agreements = strict(F.linear, cuda_graphs=False), []
    wanted = [compiled(x[:3], weight, bias + shift) for shift in range(4)]
    torch.cuda.synchronize()

    def work(shift):
        with torch.cuda.stream(torch.cuda.Stream()):
            agreements.extend(torch.equal(compiled(x[:3], weight, bias + shift), wanted[shift]) for _ in range(60))

    threads = [threading.Thread(target=work, args=(shift,)) for shift in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreements == [True] * 240


@on_hopper
def test_epilogues_in_a_cuda_graph():
    def fn(x, up, bias):
        return x + written_gelu(F.linear(x, up, bias)) @ up

    compiled, operands = strict(fn, cuda_graphs=True), layer()
    for _ in range(4):
        agree(fn, *operands, compiled=compiled)
    assert fulmen.explain(compiled).cuda_graph_replays > 0


@on_hopper
def test_the_variable_leaves_products_to_pytorch(monkeypatch):
    def fn(x, weight, bias):
        return x + written_gelu(F.linear(x, weight, bias)) @ weight

    monkeypatch.setenv("FULMEN_GPU_PRODUCTS", "torch")
    compiled = agree(fn, *(operands := layer()))
    assert not {"mm_add", "mm_gelu"} & set(forward_names(compiled))
    assert "aten::mm" in profiled(lambda: compiled(*operands))


def test_the_variable_is_checked(monkeypatch):
    monkeypatch.setenv("FULMEN_GPU_PRODUCTS", "fast")
    with pytest.raises(ValueError, match=r"FULMEN_GPU_PRODUCTS must be 'fulmen' or 'torch', not .fast"):
        strict(torch.mm)
