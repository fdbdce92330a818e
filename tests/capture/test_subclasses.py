"""Subclasses of Tensor as weights, inputs and results."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

import fulmen
from checks import assert_same, kernel_count, segment_count, strict

aten = torch.ops.aten


class Tagged(torch.Tensor):
    """Passes its class on, as every subclass does by default."""


class Measured(torch.Tensor):
    """Has a unit, and an exponential of its own."""

    factor = 2

    def __new__(cls, data, unit):
        self = super().__new__(cls, data)
        self.unit = unit
        return self

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Measured):
            result.unit = next(leaf.unit for leaf in tree_leaves(args) if isinstance(leaf, Measured))
        return result * cls.factor if func in (torch.exp, torch.Tensor.add) else result


class Pair(torch.Tensor):
    """Does everything to two tensors."""

    def __new__(cls, left, right):
        options = {"dtype": left.dtype, "device": left.device, "strides": left.stride()}
        options["storage_offset"] = left.storage_offset()
        return torch.Tensor._make_wrapper_subclass(cls, left.shape, **options)

    def __init__(self, left, right):
        self.left, self.right = left, right

    def __repr__(self):
        return f"Pair({self.left}, {self.right})"

    def __tensor_flatten__(self):
        return ["left", "right"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, sizes, strides):
        return Pair(inner["left"], inner["right"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        def on(side):
            own_args, own_kwargs = tree_map_only(Pair, lambda pair: getattr(pair, side), (args, kwargs or {}))
            return func(*own_args, **own_kwargs)

        result = tree_map(lambda a, b: Pair(a, b) if isinstance(a, torch.Tensor) else a, on("left"), on("right"))
        return return_and_correct_aliasing(func, args, kwargs, result)


class Coded(torch.Tensor):
    """Int8 codes and a step. A product rounds its other operand too, which autograd does not see."""

    __slots__ = ("codes", "step")

    def __new__(cls, codes, step):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)
        self.codes, self.step = codes, step
        return self

    def __repr__(self):
        return "Coded()"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func in (aten.detach.default, aten.t.default):
            return Coded(func(args[0].codes), args[0].step)
        if func is aten.linear.default:  # In inference mode, it comes whole.
            return func.decompose(*args)
        if func not in (aten.mm.default, aten.addmm.default):
            raise NotImplementedError(f"Coded has no {func._schema.name}")
        return func(*(x.codes * x.step if isinstance(x, Coded) else (x * 4).round() / 4 for x in args))


def contents(tree):
    def open_up(tensor):
        if isinstance(tensor, Pair):
            return "Pair", tensor.requires_grad, contents([tensor.left, tensor.right])
        return type(tensor).__name__, getattr(tensor, "unit", None), tensor.as_subclass(torch.Tensor)

    return tree_map_only(torch.Tensor, open_up, tree)


def agrees(fn, make, misses=1):
    """Compares results, final arguments and gradients, for new arguments on each call."""
    compiled = strict(fn)
    for call in range(3):
        seen = []
        for function in (compiled, fn):
            torch.manual_seed(call)
            args = make()
            result = function(*args)
            outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.requires_grad]
            leaves = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf]
            for output in outputs:
                output.square().sum().backward(retain_graph=True)
            seen.append(contents([result, args, [leaf.grad for leaf in leaves]]))
        assert_same(*seen, strides=False)
    assert fulmen.cache_misses(compiled) == misses
    return compiled


def pair(*shape, device="cpu"):
    return Pair(torch.randn(shape, device=device), torch.randn(shape, device=device))


@pytest.mark.parametrize("grad", [False, True])
def test_a_subclass_passes_its_class_on(grad, device):
    def fn(x, y):
        z = nn.functional.softmax(x.sin() + y, -1)
        return z, z.T[1:], type(z).__name__, isinstance(y * 2, Tagged), z.shape, y.cos()

    def make():
        return (
            torch.randn(3, 4, device=device).as_subclass(Tagged).requires_grad_(grad),
            torch.randn(4, device=device),
        )

    assert segment_count(agrees(fn, make)) == 1


def test_overrides_are_obeyed_and_what_they_read_is_guarded(monkeypatch):
    def fn(x):
        y = torch.exp(x) + x.exp()
        return y, y.unit, Measured(x.as_subclass(torch.Tensor).cos(), "s") + 1

    compiled = agrees(fn, lambda: (Measured(torch.randn(5), "m"),))
    assert kernel_count(compiled) == 1
    monkeypatch.setattr(Measured, "factor", 3)
    x = Measured(torch.randn(5), "kg")
    assert_same(contents(compiled(x)), contents(fn(x)))
    with torch._C.DisableTorchFunctionSubclass():
        assert_same(contents(strict(torch.exp)(x)), contents(torch.exp(x)))


def test_a_write_to_a_subclass_gives_that_tensor_back():
    agrees(lambda x: (x.mul_(2) is x, x[0].zero_(), x.sum().item()), lambda: (torch.randn(3, 2).as_subclass(Tagged),))


@pytest.mark.parametrize("grad", [False, True])
def test_the_ops_beneath_a_wrapper_fuse(grad, device):
    def make():
        return (pair(3, 4, device=device).requires_grad_(grad), torch.randn(4, device=device, requires_grad=grad))

    compiled = agrees(lambda x, y: (x.sin() * y + 1).tanh(), make)
    assert (segment_count(compiled), kernel_count(compiled)) == (1, 1)


PROGRAMS = {
    "layers": lambda x, w: nn.functional.layer_norm(nn.functional.linear(x, w), (3,)).softmax(-1),
    "views": lambda x, w: [x.t()[1:], *x.chunk(2, 1), x.reshape(-1), x[[0, 2]]],
    "several results": lambda x, w: (x * w).max(0),
    "writes": lambda x, w: (x * 2).add_(w).relu_(),
    "a write to what was read": lambda x, w: (x + (y := w * 2), y.mul_(3)),
    "made inside": lambda x, w: Pair(x.left.cos(), w.detach()) * x,
    "a view of a tensor with a history": lambda x, w: Pair(w, w * 2).t(),
    "nested": lambda x, w: Pair(x.detach(), x.detach() * 2).exp(),
    "values": lambda x, w: x * x.sum().item() if x.abs().sum() > 0 else w,
    "metadata": lambda x, w: (len(x), x.size(1), x.dtype, (x * 1).is_leaf, x.t().is_contiguous(), x.data * 2),
    "a hook": lambda x, w: (y := x * 2, y.requires_grad and bool(y.register_hook(lambda grad: grad * 3))),
    "a checkpoint": lambda x, w: checkpoint(lambda x: (x * w).sin(), x, use_reentrant=False),
    "statistics": lambda x, w: nn.functional.batch_norm(x, torch.zeros(4), torch.ones(4), w[0]),
    "a parameter": lambda x, w: (p := nn.Parameter(x), isinstance(p, nn.Parameter), p * 2),
    "a leaf": lambda x, w: x.detach().requires_grad_() * 2,
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_on_wrappers(name, grad):
    def make():
        return (pair(3, 4).requires_grad_(grad), torch.randn(3, 4, requires_grad=grad))

    agrees(PROGRAMS[name], make)


def test_a_write_to_a_wrapper_reaches_its_tensors_and_its_version():
    def halve(x):
        with torch.no_grad():
            return x.t().mul_(0.5).t()

    agrees(halve, lambda: (pair(2, 3),))
    x = pair(3).requires_grad_()
    y = x.sin().sum()
    assert strict(halve)(x)._base is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        strict(lambda x: x.add_(1))(x)


def test_a_wrappers_sizes_become_symbolic():
    compiled = strict(lambda x: (x.sin() + x.shape[0]).sum(1))
    for rows in range(2, 8):
        x = pair(rows, 3)
        assert_same(contents(compiled(x)), contents((x.sin() + rows).sum(1)))
    assert fulmen.cache_misses(compiled) == 2


def coded_model(trains):
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    model[2].weight = nn.Parameter(Coded(torch.randint(-9, 9, (2, 8), dtype=torch.int8), 0.125), requires_grad=trains)
    return model


@pytest.mark.parametrize("trains", [False, True])
def test_autograd_differentiates_the_operator_and_not_what_is_beneath_it(trains):
    model = coded_model(trains)
    compiled, parameters = strict(model), [p for p in model.parameters() if p.requires_grad]
    for x in torch.randn(3, 5, 4):
        assert_same(*(torch.autograd.grad(f(x).square().sum(), parameters) for f in (compiled, model)), strides=False)
    assert "round" in str(fulmen.last_traces(compiled)[0]) and fulmen.cache_misses(compiled) == 1
    model[2].weight.step = 0.5
    model[2].weight.codes.add_(1)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(compiled(x), model(x))
        assert segment_count(compiled) == 1


@pytest.mark.parametrize("trains", [False, True])
def test_backward_inside_reaches_a_wrapper(trains):
    def step(model, x):
        model.zero_grad()
        model(x).square().sum().backward()
        return [p.grad for p in model.parameters()]

    model, compiled = coded_model(trains), strict(step)
    for x in torch.randn(3, 5, 4):
        assert_same(copy.deepcopy(compiled(model, x)), step(model, x))


def test_errors_are_eagers():
    weight = coded_model(False)[2].weight
    with pytest.raises(NotImplementedError, match="Coded has no aten::sin"):
        strict(torch.sin)(weight)
    with pytest.raises(RuntimeError, match="must match the size"):
        strict(lambda x: x + torch.ones(5))(pair(3))


def test_an_override_sees_the_calls_that_it_does_in_eager():
    calls = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            with torch._C.DisableTorchFunction():
                result = func(*args, **kwargs or {})
            return result.as_subclass(cls) if isinstance(result, torch.Tensor) else result

    def fn(x):
        calls.clear()
        nn.functional.relu(1 + x * x.shape[0]).T[0].sum().gt(0)
        return list(calls)

    x, compiled = torch.randn(2, 2).as_subclass(Logged), strict(fn)
    assert compiled(x) == compiled(x) == fn(x)


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_overrides_stay_off_around_a_real_call():
    def fn(x):
        off = torch._C.DisableTorchFunctionSubclass()
        y = x.sin() * eval("1")
        with off:
            z = y.cos() * eval("2")
        return y, z, z * y

    x, compiled = torch.randn(3).as_subclass(Tagged), fulmen.jit(fn)
    for _ in range(2):
        assert_same(contents(compiled(x)), contents(fn(x)))


def test_a_refusal_names_the_subclass():
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            eval("1")
            return super().__torch_function__(func, types, args, kwargs)

    x = torch.ones(3).as_subclass(Logged)
    with pytest.warns(fulmen.FallbackWarning, match=rf"(?s)eval.*subclass Logged.*{__file__}"):
        assert_same(contents(fulmen.jit(lambda x: x.sin())(x)), contents(x.sin()))


def test_parameters_made_in_forward(device):
    class Growing(nn.Module):
        def forward(self, x):
            if not hasattr(self, "head"):
                self.head = nn.Linear(x.shape[-1], 2, device=x.device)
                self.gain = nn.Parameter(torch.full((2,), 3.0, device=x.device))
            return self.head(x) * self.gain * nn.Parameter(x.sum())

    x, seen = torch.randn(3, 4, device=device), []
    for wrap in (strict, lambda model: model):
        torch.manual_seed(0)
        model = Growing()
        function = wrap(model)
        for _ in range(2):
            function(x).sum().backward()
        seen.append([(name, type(p).__name__, p.is_leaf, p.data, p.grad) for name, p in model.named_parameters()])
    assert_same(*seen)


def test_a_lazy_module_is_initialized_by_its_first_call():
    seen = []
    for wrap in (strict, lambda model: model):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Tanh(), nn.LazyLinear(3)))
        seen.append([model(torch.ones(2, 4)) for _ in range(2)])
    assert_same(*seen)
