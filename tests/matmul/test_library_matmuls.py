import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import NO_GPU, check, gradients, library_calls, names, strict
from examples.agreement import relative_error

pytestmark = [NO_GPU, pytest.mark.usefixtures("library_products")]


def calls(compiled):
    return library_calls(fulmen.last_traces(compiled)[-1])


def layer(dtype, rows=(3, 20), inner=64, outer=128):
    sizes = (*rows, inner), (outer, inner), (outer,)
    return [(torch.randn(size, device="cuda") / size[-1] ** 0.25).to(dtype) for size in sizes]


@pytest.mark.parametrize(
    ("dtype", "form", "is_folded"),
    [
        (torch.bfloat16, "none", False),
        (torch.bfloat16, "tanh", True),
        (torch.float16, "tanh", True),
        (torch.float16, "none", False),
        (torch.float32, "tanh", False),
    ],
)
def test_gelu_moves_into_the_epilogue_only_in_its_tanh_form(dtype, form, is_folded):
    x, weight, bias = layer(dtype, rows=(3, 100))
    x[0, 0, 0] = torch.nan
    compiled = check(lambda *args: F.gelu(F.linear(*args), approximate=form), x, weight, bias)
    assert ("mm_gelu" in names(fulmen.last_traces(compiled)[-1])) == is_folded
    assert calls(compiled) == ([] if is_folded else ["linear"])


def test_a_product_that_is_also_used_elsewhere_is_not_repeated():
    compiled = check(lambda *args: F.gelu(y := F.linear(*args), approximate="tanh") + y, *layer(torch.bfloat16))
    assert calls(compiled) == ["linear"]


@pytest.mark.parametrize("product", [F.linear, lambda x, w, b: x[0] @ w.T, lambda x, w, b: torch.addmm(b, x[0], w.T)])
def test_a_long_thin_product_is_split(product):
    operands = [tensor.requires_grad_() for tensor in layer(torch.float32, inner=2048, outer=24)]
    assert calls(check(product, *operands)) == ["bmm"]


def test_a_long_product_with_few_rows_adds_its_bias_in_the_next_kernel():
    operands = [tensor.requires_grad_() for tensor in layer(torch.float32, inner=1024, outer=512)]
    assert calls(check(lambda *args: F.linear(*args).sin(), *operands, kernels=1)) == ["mm"]


@pytest.mark.parametrize(("inner", "outer"), [(1024, 5003), (1021, 2048), (1023, 2049)])
def test_large_products_are_padded_to_aligned_sizes(inner, outer):
    operands = [x.div(2).requires_grad_() for x in layer(torch.bfloat16, (3, 1001), inner, outer)]
    compiled = strict(F.linear)
    got, want = compiled(*operands), F.linear(*operands)
    for mine, eagers in zip([got, *gradients(got, operands)], [want, *gradients(want, operands)], strict=True):
        assert relative_error(mine, eagers) < 0.01 and mine.stride() == eagers.stride()
    for trace in (fulmen.last_traces(compiled)[-1], fulmen.last_backward_traces(compiled)[-1]):
        products = [line.output for line in trace.bound_symbols if line.sym.name in ("mm", "addmm", "linear")]
        assert products and all(product.shape[-1] % 8 == 0 for product in products)


def test_a_chunked_loss_over_an_odd_vocabulary_is_padded():
    def fn(x, weight, bias, labels):
        return F.cross_entropy(F.linear(x, weight, bias).float(), labels)

    operands = [x.div(2).requires_grad_() for x in layer(torch.bfloat16, (4096,), 768, 10007)]
    labels, compiled = torch.randint(10007, (4096,), device="cuda"), strict(fn)
    got, want = compiled(*operands, labels), fn(*operands, labels)
    for mine, eagers in zip([got, *gradients(got, operands)], [want, *gradients(want, operands)], strict=True):
        assert relative_error(mine, eagers) < 0.02
    assert "10008" in str(fulmen.last_traces(compiled)[-1]) and "linear" not in calls(compiled)


def test_a_product_with_few_rows_is_not_worth_padding():
    assert calls(check(F.linear, *layer(torch.bfloat16, (32,), 64, 5003))) == ["linear"]


@pytest.mark.parametrize(
    "repeat", [lambda x: x.repeat_interleave(4, 1), lambda x: x[:, :, None].expand(2, 2, 4, 256, 64).flatten(1, 2)]
)
def test_repeated_keys_and_values_are_read_from_their_originals(repeat):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v), is_causal=True)

    operands = [torch.randn(2, heads, 256, 64, device="cuda").half().requires_grad_() for heads in (8, 2, 2)]
    compiled = strict(fn)
    got, want = compiled(*operands), fn(*operands)
    for mine, eagers in zip([got, *gradients(got, operands)], [want, *gradients(want, operands)], strict=True):
        assert relative_error(mine, eagers) < 0.003
    (attention,) = [line for line in fulmen.last_traces(compiled)[-1].bound_symbols if "attention" in line.sym.name]
    assert attention.args[1].shape[1] == 2


def test_queries_are_stored_so_that_the_result_of_attention_needs_no_copy():
    def attend(q, k, v, weight):
        turned = torch.cat((-q[..., 32:], q[..., :32]), -1)
        mixed = F.scaled_dot_product_attention(turned, k, v, is_causal=True)
        return F.linear(mixed.transpose(1, 2).flatten(2), weight)

    heads = [torch.randn(2, 4, 96, 64, device="cuda").bfloat16().requires_grad_() for _ in range(3)]
    check(attend, *heads, layer(torch.bfloat16, inner=256)[1] / 4, kernels=1)
