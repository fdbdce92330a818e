"""`flex_attention`, and masks that are computed in the trace, as functions of the attention op."""

import pytest
import torch

import fulmen
from attentions import attention_ops, trace_after
from checks import NO_GPU, assert_same, check, gradients, library_calls, strict

pytest.importorskip("torch", "2.6", "its flex_attention runs only on a GPU")
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")

LENGTH = 24


def heads(device="cpu", dtype=torch.float32, groups=4, length=LENGTH, features=32):
    return [torch.randn(2, length, n, features, device=device).to(dtype).transpose(1, 2) for n in (4, groups, groups)]


def block_mask(function, device="cpu", length=LENGTH):
    return None if function is None else create_block_mask(function, 2, None, length, length, device=device)


def variants(slopes, documents):
    """A score function and a mask function."""
    return {
        "plain": (None, None),
        "causal": (None, lambda b, h, i, j: i >= j),
        "window and bias": (
            lambda s, b, h, i, j: s - (i - j) * 0.01 * (h + 1),
            lambda b, h, i, j: (i >= j) & (i - j < 7),
        ),
        "slopes": (lambda s, b, h, i, j: s + slopes[h] * (j - i), None),
        "cap": (lambda s, b, h, i, j: torch.tanh(s / 3) * 3, None),
        "documents": (None, lambda b, h, i, j: documents[b, i] == documents[b, j]),
        "blind rows": (None, lambda b, h, i, j: i > j + b),
    }


def tables(device="cpu", length=LENGTH):
    return torch.rand(4, device=device) / 8, (torch.rand(2, length, device=device) < 6 / length).cumsum(1)


NAMES = list(variants(None, None))


@pytest.mark.parametrize("name", NAMES)
def test_it_becomes_one_op_that_stores_nothing_square(name):
    slopes, documents = tables()
    score_mod, mask_mod = variants(slopes, documents)[name]
    mask = block_mask(mask_mod)

    def fn(q, k, v):
        return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)

    q, k, v = heads(groups=2)
    trace = trace_after(check(fn, q, k, v), "softmax between matmuls")
    (op,) = attention_ops(trace)
    assert op.args[1].shape[1] == 2
    assert all(x.shape[-2:] != (LENGTH, LENGTH) for x in op.flat_proxy_args)
    by_shape = {(4,): slopes, (2, LENGTH): documents}
    given = [{"q": q, "k": k, "v": v}.get(x.name, by_shape.get(tuple(x.shape))) for x in trace.args]
    assert_same(trace.python_callable()(*given)[0], fn(q, k, v).transpose(1, 2), strides=False)


@pytest.mark.parametrize("is_contiguous", [False, True])
def test_the_cpu_kernel_takes_a_causal_one(is_contiguous, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "cpu_attention")
    mask = block_mask(lambda b, h, i, j: i >= j)
    operands = [x.contiguous() if is_contiguous else x for x in heads()]
    compiled = check(lambda *qkv: flex_attention(*qkv, block_mask=mask, scale=0.3), *operands)
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


def written_out(q, k, v, is_open):
    scores = torch.where(is_open, q @ k.mT * 0.2, -torch.inf)
    return (torch.ops.aten._safe_softmax(scores, -1) @ v).tanh()


@pytest.mark.parametrize("template", ["cpu_attention", "pytorch_attention"])
def test_gradients_by_a_kernel_and_by_the_body(template, monkeypatch):
    def fn(q, k, v):
        position = torch.arange(LENGTH)
        return written_out(q, k, v, position[:, None] >= position)

    monkeypatch.setenv("FULMEN_TEMPLATES", template)
    compiled = check(fn, *(x.requires_grad_() for x in heads()))
    assert (library_calls(fulmen.last_backward_traces(compiled)[-1]) == []) == (template == "cpu_attention")


def test_a_mask_is_inlined_through_slices_and_transposes():
    def fn(q, k, v, lengths):
        position = torch.arange(3 * LENGTH)
        band = ((position[:, None] - position) % 5 != 1).T[2 : 2 * LENGTH + 2 : 2, 7 : LENGTH + 7]
        return written_out(q, k, v, band & (position[:LENGTH] < lengths[:, None])[:, None, None])

    args = dict(zip(("q", "k", "v", "lengths"), (*heads(), torch.tensor([9, 20])), strict=True))
    trace = trace_after(check(fn, *args.values()), "softmax between matmuls")
    (op,) = attention_ops(trace)
    assert all(x.shape[-2:] != (LENGTH, LENGTH) for x in op.flat_proxy_args)
    assert_same(trace.python_callable()(*(args[x.name] for x in trace.args))[0], fn(**args))


def test_half_types_autocast_and_the_log_sum_exp():
    mask = block_mask(lambda b, h, i, j: i > j)
    check(lambda *qkv: flex_attention(*qkv, block_mask=mask), *heads(dtype=torch.bfloat16))
    check(lambda *qkv: flex_attention(*qkv, block_mask=mask, return_lse=True), *heads())
    if torch.__version__ >= "2.10":
        with torch.autocast("cpu", torch.bfloat16):
            check(lambda *qkv: flex_attention(*qkv, block_mask=mask), *heads())


def test_a_symbolic_length_and_offset():
    def fn(q, k, v, offset):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s - (i + offset - j).abs() / q.shape[2])

    compiled = strict(fn, cache="symbolic values")
    for length, offset in [(9, 3), (17, 5), (5, 11)]:
        args = [*heads(length=length), offset]
        assert_same(compiled(*args), fn(*args))
    assert fulmen.cache_misses(compiled) == 1
    assert len(attention_ops(trace_after(compiled, "softmax between matmuls"))) == 1


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_wrong_arguments_raise_pytorchs_errors():
    compiled = fulmen.jit(lambda q, k, v, mask=None: flex_attention(q, k, v, block_mask=mask))
    with pytest.raises(ValueError, match="same number of heads"):
        compiled(*heads(groups=2))
    with pytest.raises(ValueError, match="block_mask was created for"):
        compiled(*heads(), block_mask(lambda b, h, i, j: i >= j, length=8))
    with pytest.raises(NotImplementedError, match="backward on CPU"):
        compiled(*(x.requires_grad_() for x in heads()))


def test_pytorch_runs_what_only_its_compiled_kernel_would_mask():
    blocks = BlockMask.from_kv_blocks(torch.ones(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int(), BLOCK_SIZE=LENGTH)
    wrapper = torch.compile(flex_attention, backend="eager")
    for fn in (lambda *qkv: flex_attention(*qkv, block_mask=blocks), lambda *qkv: wrapper(*qkv)):
        with pytest.raises(fulmen.CaptureError):
            strict(fn)(*heads())


@NO_GPU
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("template", ["", "pytorch_attention"], ids=["chosen", "decomposed"])
def test_gradients_on_a_gpu(name, template, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", template)
    length = 700
    score_mod, mask_mod = variants(*tables("cuda", length))[name]
    mask = block_mask(mask_mod, "cuda", length)
    operands = [x.requires_grad_() for x in heads("cuda", torch.bfloat16, 2, length, 64)]
    check(lambda *qkv: flex_attention(*qkv, score_mod, mask, enable_gqa=True), *operands)


def test_a_tensor_that_the_score_function_reads_gets_its_gradient(device):
    def fn(q, k, v, bias):
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[h, j] * bias[0][i])

    def written(q, k, v, bias):
        return (q @ k.mT / 32**0.5 + bias[:, None] * bias[0][:, None]).softmax(-1) @ v

    args = [x.requires_grad_(device == "cuda") for x in heads(device)]
    args.append(torch.randn(4, LENGTH, device=device, requires_grad=True))
    got, want = strict(fn)(*args), written(*args)
    assert_same((got, gradients(got, args)), (want, gradients(want, args)), strides=False)
