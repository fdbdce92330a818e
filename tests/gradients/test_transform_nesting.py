"""Function transforms called from ordinary Python, the objects that they hand back, and PyTorch's own forward rules."""

import gc
import itertools
import weakref

import pytest
import torch
from test_function_transforms import agree
from torch import func, nn

import fulmen
from checks import assert_same, strict

pytestmark = pytest.mark.filterwarnings("error::fulmen.FallbackWarning")

# Each keeps the shape of its function's argument.
TRANSFORMS = {
    "grad": lambda T, f: T.grad(lambda x: f(x).sum()),
    "vmap": lambda T, f: T.vmap(f),
    "jvp": lambda T, f: lambda x: T.jvp(f, (x,), (x.cos(),))[1],
    "vjp": lambda T, f: lambda x: T.vjp(f, x)[1](x.cos())[0],
    "jit": lambda T, f: strict(f) if T is fulmen else f,
}


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(TRANSFORMS, repeat=2)))
def test_every_pair(outer, inner):
    def nested(T):
        return TRANSFORMS[outer](T, TRANSFORMS[inner](T, lambda x: x.sin() * x.sum()))

    x = torch.randn(2, 3, 4, dtype=torch.float64)
    assert_same(nested(fulmen)(x), nested(func)(x), strides=False)


class Unhashable(fulmen.Transform):
    __hash__ = None
    changes_results = False
    traces = 0

    def transform_traces_pre_prologue(self, *traces, **kwargs):
        self.traces += 1
        return traces


@pytest.mark.parametrize("name", ["jvp", "vjp"])
@pytest.mark.parametrize("make", [lambda: nn.Linear(3, 3), lambda: lambda x: x.tanh()], ids=["module", "function"])
def test_the_options_of_a_compiled_function_carry_over_and_its_code_is_kept(name, make):
    original, transform, x = make(), Unhashable(), torch.randn(3)
    compiled, seen = strict(original, transforms=[transform]), []
    for _ in range(3):
        assert_same(TRANSFORMS[name](fulmen, compiled)(x), TRANSFORMS[name](func, original)(x))
        seen.append(transform.traces)
    assert 0 < seen[0] == seen[-1]


def test_the_kept_code_does_not_keep_a_module_alive():
    model, x = nn.Linear(3, 3), torch.randn(3)
    fulmen.jvp(model, (x,), (x,))
    fulmen.vjp(strict(model), x)
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None


def twice(x):
    y = x * 2
    return y, y


RETURNED = {
    "in place": lambda T, x, y: [T.vmap(torch.Tensor.neg_)(x)],
    "by columns": lambda T, x, y: [T.vmap(lambda a: a, 1, -1)(x)],
    "moved": lambda T, x, y: [T.vmap(lambda a: a, 0, 1)(x)],
    "swapped": lambda T, x, y: T.vmap(lambda a, b: (b, a))(x, y),
    "unmapped": lambda T, x, y: T.vmap(lambda a, b: (b, y, b), (0, None), (None, None, 0))(x, y),
    "twice": lambda T, x, y: T.vmap(twice)(x),
    "nested": lambda T, x, y: [T.vmap(T.vmap(lambda a: a.mul_(2)))(x)],
    "grad": lambda T, x, y: T.grad(lambda a, b: (a.sum(), (a, b, y, *twice(a))), has_aux=True)(x, y)[1],
    "vjp": lambda T, x, y: T.vjp(lambda a: (a, y, *twice(a)), x)[0],
    "aux of vjp": lambda T, x, y: T.vjp(lambda a: (a.sin(), (a, y)), x, has_aux=True)[2],
    "jvp": lambda T, x, y: T.jvp(lambda a: (a, y, *twice(a)), (x,), (y,))[0],
    "aux of jvp": lambda T, x, y: T.jvp(lambda a: (a.sin(), (a, y, *twice(a))), (x,), (y,), has_aux=True)[2],
}


@pytest.mark.parametrize("name", RETURNED)
def test_results_are_the_objects_that_they_are_in_eager(name):
    def program(T, x, y):
        tensors = [x, y, *RETURNED[name](T, x, y)]
        return tensors, [a is b for a, b in itertools.combinations(tensors, 2)]

    agree(program, torch.randn(3, 3), torch.randn(3, 3))


FORWARD_RULES = {
    "cholesky": torch.linalg.cholesky,
    "upper": lambda a: torch.linalg.cholesky(a, upper=True),
    "eigh": lambda a: torch.linalg.eigh(a)[1].square() * torch.linalg.eigh(a, "U")[0][..., None],
    "cholesky_solve": lambda a: torch.cholesky_solve(a, a),
    "cholesky_inverse": torch.cholesky_inverse,
    "logcumsumexp": lambda a: a.logcumsumexp(-1),
    "triangular_solve": lambda a: torch.triangular_solve(a.sin(), a)[0],
}
AROUND_JVP = {
    "alone": lambda T, f, a, t: T.jvp(f, (a,), (t,)),
    "mapped inside": lambda T, f, a, t: T.jvp(T.vmap(f), (a,), (t,)),
    "mapped outside": lambda T, f, a, t: T.vmap(lambda t: T.jvp(f, (a,), (t,))[1])(torch.stack([t, t.cos()])),
    "grad": lambda T, f, a, t: T.grad(lambda a: T.jvp(f, (a,), (t,))[1].sin().sum())(a),
    "twice": lambda T, f, a, t: T.jvp(lambda a: T.jvp(f, (a,), (t,))[1], (a,), (t.cos(),)),
}


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated", "ignore:There is a performance drop")
@pytest.mark.parametrize(("op", "around"), [(a, b) for a in FORWARD_RULES for b in AROUND_JVP])
def test_tangents_that_are_not_symmetric(op, around, device):
    root, tangent = torch.randn(2, 2, 3, 3, dtype=torch.float64, device=device)
    matrix = (root @ root.mT + torch.eye(3, device=device)).requires_grad_(around == "alone")
    agree(lambda T, a, t: AROUND_JVP[around](T, FORWARD_RULES[op], a, t), matrix, tangent)
