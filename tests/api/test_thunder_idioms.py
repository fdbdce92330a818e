"""What programs for Lightning Thunder do with symbols, operators and traces."""

import enum

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
import fulmen.torch as ltorch
from checks import assert_same, check, gradients, names, strict
from fulmen import TensorProxy, TraceCtx, extend
from fulmen.core import prims
from fulmen.core.codeutils import SigInfo
from fulmen.core.proxies import variableify
from fulmen.core.symbol import Symbol
from fulmen.core.trace import TraceProvenance, TraceTag, from_trace, tracectx
from fulmen.core.transforms import get_grad, put_grads, value_and_grad
from fulmen.core.utils import producers_and_consumers
from fulmen.core.vjp_utils import get_saved_for_backward_tensors
from fulmen.extend import OperatorExecutor


def leaf(*shape, device="cpu"):
    return torch.randn(*shape, device=device, requires_grad=True)


def test_an_operator_returns_numbers_beside_its_tensors():
    ex = OperatorExecutor("numbers")
    shifted = ex.register_operator(
        "shifted", like=lambda n, x: (n + 1, x + n, "done"), fn=lambda n, x: (n + 1, x + n, "done")
    )
    compiled, x = strict(lambda n, x: shifted(n, x), executors=[ex]), leaf(3)
    for n in range(4):
        assert_same(result := compiled(n, x), (n + 1, x + n, "done"))
        assert_same(gradients(result, x), gradients(x + n, x))


def test_an_auxiliary_result_may_differ_from_its_meta_while_only_operators_read_it():
    ex = OperatorExecutor("loose")
    forward = ex.register_operator(
        "forward",
        meta=lambda x: (TensorProxy(like=x), TensorProxy(like=x, dtype=torch.int64), 7),
        fn=lambda x: (x.sin(), x.cos(), 7),
    )
    backward = ex.register_operator(
        "backward", meta=lambda grad, *rest: TensorProxy(like=grad), fn=lambda grad, kept, n: grad * kept
    )

    def rule(x):
        result, kept, number = forward(x)
        put_grads([x], [backward(get_grad(result), kept, number)])
        return result

    ex.register_implementation(ltorch.sin, grad_transform=rule)
    compiled = check(lambda x: x.sin() * 2, leaf(3), executors=[ex, *fulmen.get_default_executors()])
    assert "backward" in names(fulmen.last_backward_traces(compiled)[-1])
    with pytest.raises(fulmen.TransformError, match="where its meta function gave"):
        strict(lambda x: forward(x)[1] + 1)(torch.ones(3))


def test_a_rule_returns_only_the_result_that_has_a_gradient():
    ex = OperatorExecutor("with_slope")
    both = ex.register_operator(
        "both", meta=lambda x: (TensorProxy(like=x), TensorProxy(like=x)), fn=lambda x: (x.sin(), x.cos())
    )

    def rule(x):
        result, slope = both(x)
        put_grads([x], [get_grad(result) * slope])
        return result

    ex.register_implementation(both, execution_transform=both, grad_transform=rule)
    x = leaf(3)
    assert_same(gradients(strict(lambda x: both(x)[0], executors=[ex])(x), x), gradients(x.sin(), x))


def test_an_operator_replaces_several_functions():
    ex, first, second = OperatorExecutor("several"), lambda x: x + 1, lambda x: 1 + x
    ex.register_operator("successor", like=first, fn=first, replaces=(first, second))
    compiled = check(lambda x: second(first(x)), torch.ones(3), executors=[ex])
    assert names(fulmen.last_traces(compiled)[-1]) == ["successor"] * 2


def test_a_declared_primitive_runs_once_an_executor_implements_it():
    ids = enum.Enum("Ids", "PAIR")
    pair = Symbol(name="pair", id=ids.PAIR, meta=lambda x: (TensorProxy(like=x), TensorProxy(like=x)), is_prim=True)
    x, fn = torch.randn(3), lambda x: torch.sub(*pair(x))
    assert fulmen.trace()(fn, x).bound_symbols[0].sym.id is ids.PAIR and isinstance(pair, Symbol)
    with pytest.raises(RuntimeError, match="no executor implements 'pair'"):
        fulmen.jit(fn)(x)
    ex = OperatorExecutor("pairs")
    ex.register_implementation(
        pair, checker=lambda x: True, execution_transform=lambda x: (ltorch.sin(x), ltorch.cos(x))
    )
    assert_same(strict(fn, executors=[ex])(x), x.sin() - x.cos())


def test_a_torchsymbol_stands_for_a_function():
    def softer(x):
        return x.tanh() / 2

    always = extend.get_always_executors()
    try:
        symbol = ltorch.torchsymbol(softer, id="mine.softer")(lambda x: ltorch.tanh(x) / 2)
        compiled = check(lambda x: softer(x) + 1, leaf(3))
    finally:
        extend.set_always_executors(always)
    assert fulmen.last_traces(compiled)[0].bound_symbols[0].sym is symbol and symbol.id == "mine.softer"


@pytest.mark.parametrize(
    "fn",
    [torch.sin, lambda x: [x + 1], lambda x: {"a\n": (x * 2, None), "b": [3, -float("inf"), "'", x]}, lambda x: None],
)
def test_the_callable_of_a_trace_returns_what_its_function_does(fn):
    x = torch.randn(3)
    got, want = fulmen.trace()(fn, x).python_callable()(x), fn(x)
    assert torch.utils._pytree.tree_structure(got) == torch.utils._pytree.tree_structure(want)
    assert_same(got, want)


@pytest.mark.parametrize("transform", [value_and_grad, fulmen.grad, fulmen.vmap, fulmen.jit])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_compiled_function_can_be_traced(transform, requires_grad):
    compiled, args = (
        transform(lambda x, y: (x * y).sin().sum()),
        (torch.randn(3).requires_grad_(requires_grad), torch.randn(3)),
    )
    traced = fulmen.trace()(compiled, *args).python_callable()
    torch.testing.assert_close(traced(*args), compiled(*args))


def test_a_trace_put_together_by_hand_takes_its_signature_from_a_siginfo():
    trace = TraceCtx()
    with tracectx(trace):
        x, y = (
            TensorProxy(name, shape=(3,), device=fulmen.devices.Device("cpu"), dtype=fulmen.float32) for name in "xy"
        )
        result = ltorch.sub.meta(x, y)
    trace._siginfo = SigInfo("difference", [(y.name, None), (x.name, None)])
    trace.bound_symbols = [ltorch.sub.bind(x, y, output=result), prims.python_return.bind(result, output=None)]
    trace.set_provenance(TraceProvenance(SigInfo))
    assert trace.python_callable().__name__ == trace.siginfo().name == "difference"
    assert_same(trace.python_callable()(torch.ones(3), torch.zeros(3)), -torch.ones(3))


class Stowing(fulmen.Transform):
    """Keeps the activations on the CPU in float64, in the way in which Thunder's tutorial offloads them."""

    def __init__(self, restores=True):
        self.stowed, self.restores = {}, restores
        self.move = OperatorExecutor("stowing").register_operator(
            "move", meta=lambda x, device, dtype: TensorProxy(like=x, device=device, dtype=dtype), fn=torch.Tensor.to
        )

    def transform_trace_post_optimization(self, trace, **kwargs):
        if TraceTag.AUGMENTED_FORWARD in trace.tags:
            return self.stow(trace)
        return self.restore(trace) if self.restores else trace

    def stow(self, trace):
        end = trace.bound_symbols.pop()
        results, (saved, others) = end.args
        assert trace.fn.__name__.startswith("augmented_forward") and saved == get_saved_for_backward_tensors(trace)
        with tracectx(trace):
            for x in {*saved} - {*results["flat_args"]}:
                self.stowed[variableify(x)] = self.move(x, "cpu", torch.float64)
                prims.python_del(x)
        saved = tuple(self.stowed.get(variableify(x), x) for x in saved)
        trace.add_bound_symbol(end.from_bsym(args=({**results}, (saved, others))))
        return trace

    def restore(self, trace):
        makers, readers = producers_and_consumers(trace)
        unpack = makers[next(iter(self.stowed)).proxy]
        changed = from_trace(trace)
        changed.add_bound_symbol(unpack.from_bsym_swap_proxies(self.stowed))
        for line in trace.bound_symbols[1:]:
            for variable in set(line.flat_variableified_proxy_args) & self.stowed.keys():
                if readers[x := variable.proxy][0] is line:
                    changed.add_bound_symbol(
                        self.move.bind(self.stowed[variable], x.device.device_str(), x.dtype, output=x)
                    )
            changed.add_bound_symbol(line)
        return changed


def test_a_transform_keeps_saved_tensors_in_another_form(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.ReLU()).to(device)
    fn, x = lambda x: model(F.pad(x, (0, 1)) + 1) * (x.sum() + 1), leaf(5, 3, device=device)
    compiled = check(fn, x, transforms=[Stowing()])
    assert torch.float64 in [saved.dtype for saved in get_saved_for_backward_tensors(fulmen.last_traces(compiled)[-1])]
    assert_same(*[gradients(function(x), list(model.parameters())) for function in (compiled, fn)])
    with pytest.raises(RuntimeError, match="changed the types of the saved tensors"):
        torch.autograd.grad(compiled(x).sum(), x, create_graph=True)
    with pytest.raises(fulmen.TransformError, match=r"forward save cpu f64.* where backward takes"):
        strict(fn, transforms=[Stowing(restores=False)])(x).sum().backward()
