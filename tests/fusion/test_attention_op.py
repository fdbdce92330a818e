"""The attention op that PyTorch's calls become, whoever then runs it."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fulmen
from attentions import attention_ops, causal, left_to_library, masked, repeating, trace_after
from checks import assert_same, check, gradients, kernel_count, strict
from fulmen.extend import OperatorExecutor

pytest.importorskip("torch", "2.6", "PyTorch runs attention itself in earlier versions")


@pytest.fixture(params=["cpu_attention", "pytorch_attention"])
def runner(request, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", request.param)
    return request.param


@pytest.fixture
def own_kernel(monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "cpu_attention")


def heads(queries=20, keys=24, groups=2, requires_grad=False):
    shapes = [(2, 4, queries, 32), *2 * [(2, groups, keys, 32)]]
    return [torch.randn(shape, requires_grad=requires_grad) for shape in shapes]


def run_trace(trace, **tensors):
    (result,) = trace.python_callable()(*(tensors[x.name] for x in trace.args))
    return result


CALLS = {
    "open": lambda q, k, v, m: masked(q, k, v),
    "causal": lambda q, k, v, m: causal(q, k, v, scale=0.3),
    "boolean": lambda q, k, v, m: masked(q, k, v, m > -0.5),
    "additive": masked,
    "matrix": lambda q, k, v, m: masked(q, k, v, m[0, 0]),
    "blind": lambda q, k, v, m: masked(q, k, v, m[..., :1] > 0),
    "repeated": repeating,
}


@pytest.mark.parametrize("name", CALLS)
def test_each_form_becomes_one_op_that_runs_as_python(name):
    def fn(q, k, v, m):
        return CALLS[name](q, k, v, m)

    q, k, v, m = *heads(), torch.randn(2, 1, 20, 24)
    trace = trace_after(check(fn, q, k, v, m), "canonical attention")
    (op,) = attention_ops(trace)
    assert op.args[1].shape[1] == 2
    assert_same(run_trace(trace, q=q, k=k, v=v, m=m), fn(q, k, v, m), strides=False)


@pytest.mark.parametrize("name", CALLS)
def test_each_form_has_eagers_gradients(name, runner):
    compiled = check(CALLS[name], *heads(requires_grad=True), torch.randn(2, 1, 20, 24))
    assert len(left_to_library(compiled)) == (0 if runner == "cpu_attention" else 2)


@pytest.mark.usefixtures("own_kernel")
def test_the_backward_op_runs_as_python():
    operands, mask = heads(requires_grad=True), torch.rand(20, 24) < 0.7
    compiled = strict(masked)
    result = compiled(*operands, mask)
    want = torch.autograd.grad(result, operands, cotangent := torch.randn_like(result))
    (forward,) = attention_ops(trace_after(compiled, "choice of attention"))
    options = (forward.args[3], None, [forward.args[5][0], mask])
    output, lse = fulmen.prims.attention(*operands, *options, gives_lse=True)
    got = fulmen.prims.attention_backward(*operands, *options, output, lse, cotangent, None)
    assert_same([x.detach() for x in got], want, strides=False)


@pytest.mark.usefixtures("own_kernel")
def test_equal_calls_are_merged_and_others_are_not():
    def fn(q, k, v, first, second):
        return masked(q, k, v, first), masked(q, k, v, first) * 2, masked(q, k, v, second), causal(q, k, v)

    check(fn, *heads(), *(torch.rand(2, 20, 24) < 0.7), kernels=4)


def test_the_math_kernel_stays_as_pytorch_wrote_it():
    with sdpa_kernel(SDPBackend.MATH):
        compiled = check(masked, *heads())
    assert not any(attention_ops(trace) for trace in fulmen.last_traces(compiled))


@pytest.mark.usefixtures("own_kernel")
def test_a_users_executor_still_claims_attention():
    calls = []

    def halved(q, k, v, *args, **kwargs):
        calls.append(q.shape)
        return F.scaled_dot_product_attention(q, k, v, *args, **kwargs) / 2

    executor = OperatorExecutor("halving")
    op = executor.register_operator("halved", fn=halved, like=fulmen.torch.scaled_dot_product_attention)
    executor.register_implementation(fulmen.torch.scaled_dot_product_attention, op, checker=lambda *a, **k: True)
    operands = heads(groups=4)
    assert_same(strict(masked, executors=[executor, "cpu_fusion"])(*operands), masked(*operands) / 2, strides=False)
    assert calls


def test_a_mask_that_requires_a_gradient_gets_it(runner):
    check(masked, *heads(requires_grad=True), torch.randn(20, 24, requires_grad=True))


def test_dropout_draws_eagers_numbers(runner):
    check(lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.4), *heads(groups=4, requires_grad=True))


def test_a_fused_kernel_with_dropout_stays_with_pytorch(runner):
    def fn(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.4)[0]

    with pytest.raises(RuntimeError, match="support dropout"):
        strict(fn)(*heads(groups=4, requires_grad=True))


def test_repeated_keys_that_are_returned_keep_their_gradient(runner):
    def fn(q, k, v):
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return masked(q, k, v), k

    def by_keys(fn):
        result, keys = fn(*operands)
        return torch.autograd.grad(result.square().sum(), keys)

    operands = heads(requires_grad=True)
    assert_same(by_keys(strict(fn)), by_keys(fn), strides=False)


def test_a_boolean_mask_may_be_overwritten_before_backward(runner):
    def step(fn):
        mask = torch.ones(20, 24, dtype=torch.bool).tril()
        result = fn(*operands, mask)
        mask.fill_(True)
        return gradients(result, operands)

    operands = heads(requires_grad=True)
    assert_same(step(strict(masked)), step(masked), strides=False)


def test_attention_in_a_checkpoint_and_in_a_whole_step(runner):
    def step(q, k, v):
        loss = checkpoint(causal, q * 2, k, v, use_reentrant=False).square().sum()
        return torch.autograd.grad(loss, (q, k, v))

    operands = heads(requires_grad=True)
    assert_same(strict(step)(*operands), step(*operands), strides=False)
    check(lambda *qkv: checkpoint(causal, *qkv, use_reentrant=False), *operands)


@pytest.mark.usefixtures("own_kernel")
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_result_whose_heads_are_then_merged_needs_no_copy(requires_grad):
    def fn(q, k, v, weight):
        return F.linear(causal(q, k, v).transpose(1, 2).flatten(2), weight)

    check(fn, *heads(requires_grad=requires_grad), torch.randn(8, 128) / 8, kernels=1)


@pytest.mark.usefixtures("own_kernel")
@pytest.mark.parametrize(("lowest", "dtype"), [(torch.finfo().min, torch.float32), (-1e300, torch.float64)], ids=str)
def test_a_mask_that_only_broadcasts_or_fills_is_read_from_its_source(lowest, dtype):
    def fn(q, k, v, is_open):
        bias = torch.where(is_open[:, None, None].expand(2, 1, 20, 24), torch.zeros((), dtype=dtype), lowest)
        return masked(q, k, v, bias.float())

    is_open = torch.arange(24) < torch.tensor([[0], [17]])
    assert kernel_count(check(fn, *heads(), is_open)) == 1
