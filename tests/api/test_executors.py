import pickle

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import nn

import fulmen
import fulmen.torch as ltorch
from checks import assert_same, check, gradients, kernel_count, names, strict
from fulmen import TensorProxy, extend
from fulmen.core import prims
from fulmen.core.transforms import get_grad, put_grads, register_grad
from fulmen.extend import FusionExecutor, OperatorExecutor, OpTags


def opaque(fn, calls=None):
    """As a kernel is: without a history for autograd."""

    def kernel(*args, **kwargs):
        if calls is not None:
            calls.append(fn)
        with torch.no_grad():
            return fn(*args, **kwargs)

    return kernel


def like_first(x, *rest):
    return TensorProxy(like=x)


def last_names(compiled):
    return names(fulmen.last_traces(compiled)[-1])


def first(executor):
    return (executor, *fulmen.get_default_executors())


@pytest.fixture(autouse=True)
def executors_restored():
    before = extend.get_all_executors(), extend.get_default_executors(), extend.get_always_executors()
    yield
    for executor in {*extend.get_all_executors()} - {*before[0]}:
        extend.deregister_executor(executor)
    extend.set_default_executors(before[1])
    extend.set_always_executors(before[2])


def randn(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


@pytest.mark.parametrize("cache", [None, "symbolic values"])
def test_without_a_rule_the_gradient_is_that_of_the_claimed_op(cache, device):
    ex = OperatorExecutor("mine")
    ex.register_implementation(
        ltorch.matmul, ex.register_operator("product", like=torch.matmul, fn=opaque(torch.matmul))
    )
    x, w = randn(2, 3, 4, device=device), randn(4, 4, device=device)
    compiled = check(lambda x, w: (x.sin() @ w).cos() @ w, x, w, executors=first(ex), cache=cache)
    assert last_names(compiled).count("product") == 2 and "mm" not in last_names(compiled)


@pytest.mark.parametrize("cache", [None, "symbolic values"])
def test_a_gradient_rule_runs_its_forward_once_and_saves_what_it_made(cache, device):
    calls, ex = [], OperatorExecutor("mine")
    gated = opaque(lambda x: (F.silu(x), x.sigmoid()), calls)
    forward = ex.register_operator("silu_and_gate", meta=lambda x: (like_first(x), like_first(x)), fn=gated)
    backward = ex.register_operator("silu_back", meta=like_first, fn=opaque(lambda g, y, s: g * (s + y * (1 - s))))

    def rule(x):
        y, gate = forward(x)
        put_grads([x], [backward(get_grad(y), y, gate)])
        return y

    ex.register_implementation(ltorch.silu, execution_transform=lambda x: forward(x)[0], grad_transform=rule)
    x = randn(3, 4, device=device)
    compiled = check(lambda x: F.silu(x * 2).t() + 1, x, executors=first(ex), cache=cache)
    assert len(calls) == 2 and "silu_back" in names(fulmen.last_backward_traces(compiled)[-1])
    for trace in fulmen.last_traces(compiled):
        assert_same(
            trace.python_callable()(x.detach())[0].flatten().sort()[0], (F.silu(x * 2) + 1).detach().flatten().sort()[0]
        )
    (grad,) = torch.autograd.grad(compiled(x).sum(), x, create_graph=True)
    (want,) = torch.autograd.grad(F.silu(x * 2).sum(), x, create_graph=True)
    assert_same(gradients(grad, x), gradients(want, x))
    check(F.silu, x.detach(), executors=first(ex))


def test_a_checker_and_the_order_of_executors_decide():
    def executor(name, checker=None):
        ex = OperatorExecutor(name)
        ex.register_implementation(ltorch.relu, ex.register_operator(name, like=F.relu, fn=F.relu), checker=checker)
        return extend.register_executor(ex)

    executor("wide", lambda x: x.shape[-1] > 4 and x.dtype == fulmen.float32)
    executor("any")

    def fn(x):
        return x.relu().sum() + x[:2].relu().sum()

    for order, used in [
        (["wide", "any"], ["wide", "any"]),
        (["any", "wide"], ["any", "any"]),
        (["wide", "cpu_fusion", "any"], ["wide"]),
        (["torch", "any"], []),
    ]:
        assert [n for n in last_names(check(fn, torch.randn(8), executors=order)) if n in ("wide", "any")] == used
    extend.add_default_executor("any")
    assert "any" in last_names(check(fn, torch.randn(8)))
    assert "any" in pickle.loads(pickle.dumps(strict(nn.ReLU())))._compiled._options.executors[0].name
    extend.deregister_executor("any")
    assert "any" not in last_names(check(fn, torch.randn(8)))


def test_callbacks_get_the_arguments_that_they_have_parameters_for():
    seen, ex = [], OperatorExecutor("mine")

    def loss(
        a, /, target, weight=None, size_average=None, ignore_index=-100, reduce=None, reduction="mean", smooth=0.0
    ):
        seen.append((ignore_index, reduction, smooth))

    ex.register_implementation(ltorch.cross_entropy, execution_transform=abs, checker=loss)
    ex.register_implementation(prims.linear, execution_transform=abs, checker=lambda a, w, bias: seen.append(bias))
    ex.register_implementation("torch.softmax", execution_transform=abs, checker=lambda a, dim: seen.append(dim))

    def fn(x, w, target):
        return F.cross_entropy(F.linear(x, w).softmax(1), target, reduction="sum", ignore_index=1)

    check(fn, torch.randn(2, 3), torch.randn(3, 3), torch.tensor([0, 1]), executors=first(ex))
    assert seen == [None, 1, (1, "sum", 0.0), (1, "none", 0.0)]  # The last is the loss of each row, inside it.


def test_a_primitive_is_claimed_inside_an_op_and_in_backward():
    ex = OperatorExecutor("mine")
    for name in ("exp", "cos"):
        op = ex.register_operator(f"my_{name}", meta=like_first, fn=opaque(getattr(torch, name)))
        ex.register_implementation(getattr(prims, name), op)
    compiled = check(lambda x: x.softmax(1).sin(), randn(3, 4), executors=first(ex))
    assert "my_exp" in last_names(compiled) and "my_cos" in names(fulmen.last_backward_traces(compiled)[-1])


def scale_rows(x, *, by=2.0):
    return torch.from_numpy(x.detach().numpy() * by)


def test_an_operator_replaces_a_python_function_and_takes_a_rule():
    ex = OperatorExecutor("mine")
    op = ex.register_operator("scaled", meta=lambda x, by=2.0: like_first(x), fn=scale_rows, replaces=scale_rows)
    x = randn(3)
    with pytest.raises(RuntimeError, match="cannot differentiate the operator 'scaled'"):
        strict(lambda x: scale_rows(x) + 1, executors=[ex])(x).sum().backward()

    def rule(x, by=2.0):
        y = op(x, by=by)
        put_grads([x], [op(get_grad(y), by=by)])
        return y

    ex.register_implementation(op, grad_transform=rule)
    for fn, executors in ((lambda x: scale_rows(x, by=3.0).sin(), first(ex)), (lambda x: op(x, by=3.0).sin(), None)):
        compiled = strict(fn, executors=executors)
        got, want = compiled(x), (x * 3).sin()
        assert_same((got, gradients(got, x)), (want, gradients(want, x)))
        assert last_names(compiled).count("scaled") == 1


def test_an_operator_is_differentiated_through_like_or_by_autograd():
    ex = OperatorExecutor("mine")
    for op in (
        ex.register_operator("by_like", like=lambda a, b: a * b.exp(), fn=opaque(lambda a, b: a * b.exp())),
        ex.register_operator("by_autograd", meta=like_first, fn=lambda a, b: a * b.exp()),
    ):
        assert op.name in last_names(check(lambda a, b, op=op: op(a, b) + op(a, a), randn(3), randn(3)))


def test_a_random_operator_draws_once():
    ex = OperatorExecutor("mine")
    mask = ex.register_operator(
        "mask", meta=like_first, fn=lambda x: torch.rand_like(x).round(), tags=[OpTags.RANDOM_OP]
    )

    def rule(x):
        kept = mask(x)
        put_grads([x], [get_grad(y := x * kept) * kept])
        return y

    ex.register_implementation(ltorch.relu, grad_transform=rule)
    x = torch.ones(64, requires_grad=True)
    y = strict(lambda x: x.relu() + x.relu(), executors=first(ex))(x)
    assert y.unique().tolist() == [0, 1, 2]
    assert_same(torch.autograd.grad(y.sum(), x), y.detach(), strides=False)


def test_an_operator_without_results_runs_on_every_call():
    seen, ex = [], OperatorExecutor("mine")
    log = ex.register_operator(
        "log it\n", meta=lambda x, note: None, fn=lambda x, note: seen.append((x.sum().item(), note))
    )
    compiled = strict(lambda x: log(x + 1, "a'\nb") or x * 2)
    for number in (1.0, 2.0):
        compiled(torch.tensor([number]))
    fulmen.last_traces(compiled)[-1].python_callable()(torch.zeros(1))
    assert seen == [(2, "a'\nb"), (3, "a'\nb"), (1, "a'\nb")]


def test_a_result_may_be_the_operand_or_have_another_layout():
    ex = OperatorExecutor("mine")
    same = ex.register_operator("same", meta=like_first, fn=lambda x: x)
    turned = ex.register_operator("turned", meta=like_first, fn=lambda x: x.t().contiguous().t())
    x = torch.randn(2, 3)
    a, b = strict(lambda x: (same(x), turned(x).view(-1) + 1))(x)
    assert_same((a, b), (x, x.view(-1) + 1))
    assert a.data_ptr() != x.data_ptr()


def test_mistakes_are_named_and_do_not_fall_back():
    ex = OperatorExecutor("mine")
    liar = ex.register_operator("liar", meta=like_first, fn=lambda x: x[:1] + 1)
    ex.register_implementation(ltorch.relu, execution_transform=lambda x: x.double())
    ex.register_implementation(ltorch.sin, execution_transform=torch.sin, checker=lambda x: 1 / 0)
    x = torch.ones(3)
    with pytest.raises(fulmen.TransformError, match=r"liar returned .*\[1\].* where its meta function gave .*\[3\]"):
        fulmen.jit(lambda x: liar(x) + x)(x)
    with pytest.raises(fulmen.TransformError, match="executor 'mine' gives cpu f64"):
        fulmen.jit(torch.relu, executors=[ex])(x)
    with pytest.raises(ZeroDivisionError):
        fulmen.jit(torch.sin, executors=[ex])(x)
    with pytest.raises(TypeError, match="one of `like` and `meta`"):
        ex.register_operator("incomplete", fn=abs)
    with pytest.raises(TypeError, match="expected a symbol"):
        ex.register_implementation(torch.relu, liar)


def test_a_registered_gradient_applies_everywhere():
    def straight_through(x):
        put_grads([x], [get_grad(y := x.round())])
        return y

    register_grad(ltorch.round, straight_through)
    x = randn(4)
    compiled = strict(lambda x: x.round() * 3)
    assert_same(torch.autograd.grad(compiled(x).sum(), x), torch.full((4,), 3.0), strides=False)
    assert kernel_count(compiled) == 1


class Interpreted(FusionExecutor):
    def __init__(self, *symbols):
        super().__init__("interpreted")
        self.regions = []
        for symbol in symbols:
            self.register_supported(symbol)

    def fuse(self, region, fusion_counter):
        self.regions.append(names(region))
        return region.python_callable()


@pytest.mark.parametrize("cache", [None, "symbolic values"])
def test_a_fusion_executor_gets_regions_of_forward_and_backward(cache):
    ex = Interpreted(ltorch.gelu, prims.mul, prims.add, prims.expand, prims.reshape)

    def fn(x, bias):
        return (F.gelu(x * x) + bias).sin() * x.shape[0]

    compiled = check(fn, randn(3, 4), randn(4), executors=first(ex), cache=cache)
    assert ex.regions[0] == ["mul", "gelu", "reshape", "expand", "add"]
    assert "interpreted0" in names(fulmen.last_backward_traces(compiled)[-1]) and kernel_count(compiled) == 1


def test_torchcompile_hands_regions_to_inductor():
    def fn(x, w):
        return (x @ w).softmax(-1) + 1

    # Inductor would spend a minute on probing the processor and precompiling its headers.
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        compiled = check(fn, torch.randn(3, 4), torch.randn(4, 4), executors=["torchcompile"], kernels=0)
    assert last_names(compiled) == ["mm", "torchcompile0"]


def test_thunders_names_stand_for_built_in_executors():
    assert extend.get_executor("nvfuser") is extend.get_executor("apex") is fulmen.nvfuser_executor
    assert fulmen.nvfuser_executor.name == "cuda_fusion" and extend.get_executor("none") is None
    assert [ex.name for ex in fulmen.get_always_executors()] == ["torch", "python"]
