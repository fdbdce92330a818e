"""`grad`, `vjp`, `jvp` and `vmap`, against `torch.func`."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn

import fulmen
from checks import assert_same, duplicate, gradients, kernel_count, library_calls, names, strict
from fulmen.core import transforms as thunder

pytestmark = pytest.mark.filterwarnings("error::fulmen.FallbackWarning")


def agree(program, *args, kernels=None, differentiate=True, **options):
    """`program(T, *args)` takes its transforms from `T`. It is compared cold and warm, with gradients and inputs."""
    compiled = strict(functools.partial(program, fulmen), **options)
    for _ in range(2):
        mine, theirs = duplicate(args), duplicate(args)
        torch.manual_seed(2)
        got = compiled(*mine)
        torch.manual_seed(2)
        want = program(func, *theirs)
        assert_same(got, want, strides=False)
        assert_same(mine, theirs)
        if differentiate:
            for a, b in zip(gradients(got, mine), gradients(want, theirs), strict=True):
                assert_same(
                    0 * b if a is None and b is not None else a, 0 * a if b is None and a is not None else b, False
                )
    assert (fulmen.cache_misses(compiled), fulmen.cache_hits(compiled)) == (1, 1)
    assert kernels is None or kernel_count(compiled) == kernels
    return compiled


def energy(x, w):
    return (torch.tanh(x @ w).softmax(-1) * x.sin().sum()).square().sum()


def wave(x):
    return x.sin() * x.sum()


COMPOSITIONS = {
    "grad": lambda T, x, w: T.grad(energy, (0, -1))(x, w),
    "grad of grad": lambda T, x, w: T.grad(lambda x: T.grad(energy, 1)(x, w).square().sum())(x),
    "jvp": lambda T, x, w: T.jvp(energy, (x, w), (x.cos(), w * 2)),
    "jvp of jvp": lambda T, x, w: T.jvp(lambda x: T.jvp(wave, (x,), (x * x,)), (x,), (x.cos(),)),
    "Hessian times a vector": lambda T, x, w: T.jvp(T.grad(lambda w: energy(x, w)), (w,), (w.cos(),)),
    "grad of jvp": lambda T, x, w: T.grad(lambda w: T.jvp(lambda x: energy(x, w), (x,), (x,))[1])(w),
    "vjp": lambda T, x, w: T.vjp(lambda x, w: {"a": wave(x) @ w, "b": w}, x, w)[1]({"a": x @ w, "b": w.cos()}),
    "grad of vjp": lambda T, x, w: T.grad(lambda x: T.vjp(wave, x)[1](x.cos())[0].square().sum())(x),
    "vmap of a pullback": lambda T, x, w: T.vmap(T.vjp(wave, x[0])[1])(w.T),
    "vmap of vmap": lambda T, x, w: T.vmap(T.vmap(lambda a, b: wave(a * b), (0, None)), (None, 1), -1)(x, w),
    "vmap of grad": lambda T, x, w: T.vmap(T.grad(energy, 1), (0, None))(x, w),
    "grad of vmap": lambda T, x, w: T.grad(lambda w: T.vmap(energy, (0, None))(x, w).square().sum())(w),
    "jvp of vmap of grad": lambda T, x, w: T.jvp(T.vmap(T.grad(energy, 1), (0, None)), (x, w), (x * x, w.cos())),
    "a closure over an example": lambda T, x, w: T.vmap(lambda a: T.grad(lambda b: wave(a * b).sum())(a))(x),
    "one tensor twice": lambda T, x, w: T.grad(lambda a, b: (a * b * x).sum())(x, x),
    "jacrev": lambda T, x, w: func.jacrev(lambda w: (x @ w).tanh())(w),
    "jacfwd": lambda T, x, w: func.jacfwd(lambda w: (x @ w).tanh())(w),
    "hessian": lambda T, x, w: func.hessian(energy, 1)(x, w),
}


@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(device, name):
    x, w = (torch.randn(size, device=device, dtype=torch.float64, requires_grad=True) for size in ((3, 4), (4, 2)))
    agree(COMPOSITIONS[name], x, w)


@pytest.mark.parametrize("name", [name for name in COMPOSITIONS if name not in ("jacrev", "jacfwd", "hessian")])
def test_compositions_with_symbolic_sizes(device, name):
    compiled = strict(functools.partial(COMPOSITIONS[name], fulmen), cache="symbolic values")
    for rows, inner, columns in ((3, 4, 2), (6, 7, 5), (9, 11, 8)):
        x, w = (torch.randn(size, device=device, dtype=torch.float64) for size in ((rows, inner), (inner, columns)))
        assert_same(compiled(x, w), COMPOSITIONS[name](func, x, w), strides=False)
    assert fulmen.cache_misses(compiled) == 1


def test_a_transformed_function_is_compiled(device):
    def loss(x, *, scale):
        return (x["a"].sin() * x["b"][0] * scale).sum(), {"twice": x["a"] * 2}

    x = {"a": torch.randn(5, device=device), "b": [torch.randn(5, device=device)]}
    gradient, value = func.grad_and_value(loss, has_aux=True)(x, scale=2)
    for transform, want in (
        (fulmen.grad, (gradient, value[1])),
        (fulmen.grad_and_value, (gradient, value)),
        (fulmen.value_and_grad, (value, gradient)),
    ):
        compiled = transform(loss, has_aux=True)
        for _ in range(2):
            torch.testing.assert_close(compiled(x, scale=2), want)
        assert (fulmen.cache_misses(compiled), fulmen.cache_hits(compiled), kernel_count(compiled)) == (1, 1, 1)
        assert not fulmen.explain(compiled).fallbacks


def test_the_options_of_a_compiled_function_carry_over():
    x = torch.randn(3)
    unfused = fulmen.grad(fulmen.jit(lambda x: x.sin().sum(), executors=["torch"]))
    assert_same(unfused(x), x.cos())
    assert kernel_count(unfused) == 0
    with pytest.raises(fulmen.CaptureError):
        fulmen.grad(strict(lambda x: x[x > 0].sum()))(x)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8, padding_idx=0)
        self.convolution = nn.Conv1d(8, 8, 3, padding=1)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 5)

    def forward(self, tokens):
        x = self.convolution(self.embedding(tokens).mT).relu().mT
        return self.head(self.norm(x + (x @ x.mT).softmax(-1) @ x).mean(1))


@pytest.mark.parametrize("cache", [None, "symbolic values"])
def test_per_sample_gradients(device, cache):
    model = Classifier().to(device)

    def loss(parameters, tokens, label):
        return F.cross_entropy(func.functional_call(model, parameters, (tokens[None],)), label[None])

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
    compiled = strict(fulmen.vmap(fulmen.grad(loss), (None, 0, 0)), cache=cache)
    for size in (4, 7) if cache else (4, 4):
        tokens, labels = torch.randint(11, (size, 6), device=device), torch.randint(5, (size,), device=device)
        want = func.vmap(func.grad(loss), (None, 0, 0))(parameters, tokens, labels)
        assert_same(compiled(parameters, tokens, labels), want, strides=False)
    assert fulmen.cache_misses(compiled) == 1
    assert all(isinstance(parameter, nn.Parameter) for parameter in model.parameters())


def test_norms_of_per_sample_gradients_need_no_gradient_in_memory(device):
    def program(T, w, x):
        each = T.vmap(T.grad(lambda w, x: F.linear(x, w).tanh().sum()), (None, 0))(w, x)
        return each.square().sum((1, 2))

    compiled = agree(program, torch.randn(32, 48, device=device), torch.randn(40, 48, device=device))
    final = fulmen.last_traces(compiled)[-1]
    assert library_calls(final) == ["linear"]
    assert not any("[40, 32, 48]" in str(op) for op in final.bound_symbols)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("mask_sizes", [None, (5, 5), (1, 2, 5, 5)])
def test_attention_on_the_cpu_takes_one_call_for_all_examples(mask_sizes):
    def program(T, query, keys, mask):
        def loss(query, keys):
            return F.scaled_dot_product_attention(query, keys, keys * 2, mask).square().sum()

        return T.vmap(T.grad(loss, (0, 1)), (0, None))(query, keys)

    compiled = agree(
        program, torch.randn(3, 4, 2, 5, 8), torch.randn(4, 2, 5, 8), mask_sizes and torch.randn(mask_sizes)
    )
    calls = [name for name in names(fulmen.last_traces(compiled)[-1]) if "attention" in name or name == "vmap"]
    assert ["backward" in name for name in calls] == [False, True]


def test_an_ensemble_trains(device):
    models = [Classifier().to(device) for _ in range(3)]
    stacked, _ = func.stack_module_state(models)

    def program(T, parameters, tokens):
        def loss(each):
            return F.cross_entropy(func.functional_call(models[0], each, (tokens,)), tokens[:, 0] % 5)

        return T.vmap(loss)(parameters)

    agree(program, stacked, torch.randint(11, (2, 6), device=device))


def test_vmap_keeps_the_derivative_at_a_kink(device):
    def program(T, x):
        return T.vmap(lambda row: (row.relu(), row.clamp(min=0), row[0].relu(), torch.linalg.vector_norm(row)))(x)

    agree(program, torch.zeros(2, 3, device=device, requires_grad=True))


def test_second_derivative_of_a_variance(device):
    agree(lambda T, x: T.grad(torch.var)(x), torch.randn(5, device=device, requires_grad=True))


def test_a_pullback_outlives_its_call(device):
    def fn(x, scale):
        return (x * scale).exp()[1:].T, x.cumsum(0)

    for rows, scale in ((3, 0.5), (4, 0.25), (6, 0.75), (7, 1.5)):
        x = torch.randn(rows, 5, device=device, requires_grad=True)
        (got, pullback), (want, reference) = (T.vjp(lambda x: fn(x, scale), x) for T in (fulmen, func))  # noqa: B023
        assert_same(got, want)
        cotangents = tuple(map(torch.randn_like, want))
        assert_same(pullback(cotangents), reference(cotangents), strides=False)
        assert_same(gradients(pullback(cotangents), x), gradients(reference(cotangents), x), strides=False)
        assert not pullback(cotangents, create_graph=False)[0].requires_grad
        many = tuple(torch.stack([each, each.cos()]) for each in cotangents)
        assert_same(fulmen.vmap(pullback)(many), func.vmap(reference)(many), strides=False)
    with pytest.warns(fulmen.FallbackWarning, match="torch.func"):
        assert_same(func.vmap(pullback)(many), func.vmap(reference)(many), strides=False)
    with pytest.raises(RuntimeError, match="shape"):
        pullback(cotangents[::-1])


def test_a_pullback_is_unaffected_by_later_writes_and_draws(device):
    x = torch.randn(64, device=device)
    out, pullback = fulmen.vjp(lambda x: F.dropout(x.exp()) + x.sin(), x)
    want = out - x.sin() + x.cos()
    x.zero_(), out.zero_()
    assert_same(pullback(torch.ones_like(x))[0], want)


def test_vjp_and_jvp_compile_once_and_keep_no_module():
    seen = []
    for scale in torch.randn(3, 2):
        seen.append(fulmen.jvp(lambda x: x * scale, (scale,), (scale,))[1] - scale * scale)  # noqa: B023
    assert not torch.stack(seen).any()
    model = nn.Linear(2, 2)
    fulmen.vjp(model, scale)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("name", ["grad", "vjp", "jvp of vmap of grad", "grad of vmap"])
def test_under_no_grad(device, name):
    x, w = (torch.randn(size, device=device, requires_grad=True) for size in ((3, 4), (4, 2)))
    with torch.no_grad():
        agree(COMPOSITIONS[name], x, w)


def test_no_grad_and_detach_inside(device):
    def fn(x):
        with torch.no_grad():
            scale = x.cos()
        y = x * scale * x.detach()
        with torch.no_grad():
            y[0] = 1
        return (y * x).sum()

    agree(lambda T, x: T.grad(lambda x: T.grad(fn)(x).sum())(x), torch.randn(3, device=device, requires_grad=True))


def test_forward_mode_passes_through_no_grad(device):
    x = torch.randn(2, 3, device=device)
    agree(lambda T, x: T.jvp(lambda x: F.cosine_similarity(x, through_no_grad(x)), (x,), (x.cos(),)), x)


def test_forward_mode_where_the_gradient_is_not_the_transpose(device):
    def fn(x):
        tokens = torch.tensor([0, 1, 1], device=x.device)
        pooled, places = F.max_pool2d(x[None], 2, 1, return_indices=True)
        written = x.clone()
        written[tokens] = x[0].sin()
        return F.embedding(tokens, x, 0, scale_grad_by_freq=True), F.max_unpool2d(pooled, places, 2, 1), written

    agree(lambda T, x: T.jvp(fn, (x,), (x.cos(),)), torch.randn(3, 4, device=device))


def test_results_that_are_only_handed_through(device):
    def program(T, x, unused):
        output, pullback, aux = T.vjp(lambda x: ((x, unused), unused), x, has_aux=True)
        return output, aux, pullback((x, x)), T.vmap(lambda row: unused, out_dims=None)(x)

    agree(program, torch.randn(3, device=device, requires_grad=True), torch.randn(3, device=device))


def test_forward_mode_of_symmetric_factorizations(device):
    def fn(x):
        return torch.linalg.cholesky(x @ x.T), torch.linalg.eigh(x @ x.T)[1].square()

    agree(lambda T, x: T.jvp(fn, (x,), (x.cos(),)), torch.randn(3, 5, device=device, dtype=torch.float64))


def test_backward_through_an_inner_gradient_step(device):
    def step(T, w, x):
        adapted = w - 0.1 * T.grad(lambda w: energy(x, w) * x.sum().item())(w)
        energy(x, adapted).backward()
        return w.grad

    agree(step, torch.randn(4, 2, device=device, requires_grad=True), torch.randn(3, 4, device=device))


def test_writes_inside(device):
    def fn(x):
        y = x * 2
        first = y[:2]
        y.add_(1)[1:] *= x[:-1]
        return first

    def program(T, x, total):
        T.vmap(lambda row, total: total.add_(row.sum()))(x.detach(), total)
        with torch.no_grad():
            hidden = T.jvp(T.vmap(fn), (x,), (x,))
        return hidden, T.vmap(T.grad(lambda x: fn(x).sum()))(x), T.vmap(torch.zeros_like)(x).add_(x)

    agree(program, torch.randn(3, 4, device=device, requires_grad=True), torch.randn(3, device=device))


def test_running_statistics_that_are_arguments(device):
    norm = nn.BatchNorm1d(3, device=device)

    def program(T, x, buffers):
        return T.grad(lambda x, buffers: func.functional_call(norm, buffers, (x,)).sin().sum())(x, buffers)

    agree(program, torch.randn(4, 3, device=device), dict(norm.named_buffers()))


def test_values_can_be_read_inside(device):
    def fn(x, scale):
        y = x.exp() * torch.tensor([1.0, 2.0], device=x.device)
        y *= scale.item()
        return (y.sin() if y.sum() > 4 else y * y)[torch.nonzero(y > 0)].sum()

    def program(T, x, scale):
        first = T.grad(lambda x: T.grad(fn)(x * 1, scale).square().sum())(x)
        return first, T.jvp(lambda x: fn(x, scale), (x,), (x,)), T.vmap(lambda a: a * scale.item())(x)

    compiled = strict(functools.partial(program, fulmen))
    for scale in torch.tensor([0.01, 50, 0.02, 60], device=device):
        x = torch.randn(2, device=device, dtype=torch.float64, requires_grad=True)
        got, want = compiled(x, scale), program(func, x, scale)
        assert_same((got, gradients(got, x)), (want, gradients(want, x)), strides=False)
    assert fulmen.cache_misses(compiled) == 2


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_randomness(device, randomness):
    def program(T, x):
        return T.vmap(lambda row: (row + torch.randn(8, device=device), F.dropout(row)), randomness=randomness)(x)

    agree(program, torch.ones(3, 8, device=device, requires_grad=True))


def test_dimensions_and_chunks(device):
    def program(T, x, y):
        def fn(tree, number, *, shift):
            return {"sum": tree["x"] * number + tree["y"] + shift, "shared": tree["y"]}

        in_dims = ({"x": -1, "y": None}, None)
        tree = {"x": x, "y": y}
        chunked = T.vmap(fn, in_dims, 0, chunk_size=2)(tree, 3, shift=y)
        return chunked, T.vmap(fn, in_dims, {"sum": -1, "shared": None})(tree, 3, shift=y), T.vmap(torch.sin)(x[:0])

    agree(program, torch.randn(3, 5, device=device, requires_grad=True), torch.randn(3, device=device))


def test_autocast(device):
    x, w = torch.randn(3, 4, device=device), torch.randn(4, 2, device=device)
    with torch.autocast(device, torch.bfloat16):
        got = strict(COMPOSITIONS["vmap of grad"])(fulmen, x, w)
        assert_same(got, COMPOSITIONS["vmap of grad"](func, x, w), strides=False, dtype=torch.bfloat16)


captured = torch.zeros(3)

MISUSES = {
    "a result that is no scalar": lambda T, x: T.grad(torch.sin)(x),
    "a result that is no tensor": lambda T, x: T.grad(lambda x: 1.0)(x),
    "an integer primal": lambda T, x: T.grad(torch.sum)(x.long()),
    "a primal that is no tensor": lambda T, x: T.grad(torch.sum)(1.0),
    "argnums out of range": lambda T, x: T.grad(torch.sum, 1)(x),
    "repeated argnums": lambda T, x: T.grad(torch.sum, (0, -1))(x),
    "no aux": lambda T, x: T.grad(torch.sum, has_aux=True)(x),
    "a write to the primal": lambda T, x: T.grad(lambda x: x.mul_(2).sum())(x * 1),
    "a write to a captured tensor": lambda T, x: T.grad(lambda x: (captured.add_(1) * x).sum())(x),
    "shapes that do not fit": lambda T, x: T.grad(lambda x: (x @ x).sum())(x),
    "an integer output": lambda T, x: T.vjp(torch.argmax, x),
    "tangents of another structure": lambda T, x: T.jvp(torch.sin, (x,), x),
    "a tangent of another shape": lambda T, x: T.jvp(torch.sin, (x,), (x[0],)),
    "an independent output": lambda T, x: T.jvp(lambda x: captured * 2, (x,), (x,), strict=True),
    "unequal batches": lambda T, x: T.vmap(torch.add)(x, x.T),
    "in_dims out of range": lambda T, x: T.vmap(torch.sin, 2)(x),
    "out_dims out of range": lambda T, x: T.vmap(torch.sin, 0, 2)(x),
    "out_dims of None": lambda T, x: T.vmap(torch.sin, 0, None)(x),
    "an unknown randomness": lambda T, x: T.vmap(torch.sin, randomness="some")(x),
    "random numbers": lambda T, x: T.vmap(torch.rand_like)(x),
    "a branch on an example": lambda T, x: T.vmap(lambda row: row if row.sum() > 0 else -row)(x),
    "a write of an example to a shared tensor": lambda T, x: T.vmap(captured.add_)(x),
}


@pytest.mark.parametrize("name", MISUSES)
def test_errors_are_those_of_torch_func(name):
    x = torch.randn(2, 3)
    with pytest.raises(Exception) as want:
        MISUSES[name](func, x)
    for run in (MISUSES[name], strict(MISUSES[name])):
        with pytest.raises(want.type) as got:
            run(fulmen, x)
        assert str(got.value) == str(want.value)
    assert not captured.any()


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient

    @staticmethod
    def jvp(ctx, tangent):
        return -tangent


def through_no_grad(x):
    with torch.no_grad():
        return x.sin()


def leaking(T, x):
    leaked = []
    T.vmap(lambda row: leaked.append(row * 2) or row)(x)
    return len(leaked), leaked[0].shape, leaked


def caught(T, x):
    def fail(x):
        raise KeyError(x.sin())

    try:
        return T.grad(fail)(x)
    except KeyError:
        return x.cos()


UNCOMPILED = {
    "autograd_function": lambda T, x: T.vmap(T.grad(lambda x: Reversed.apply(x).sum()))(x),
    "autograd_function ": lambda T, x: T.jvp(Reversed.apply, (x,), (x,)),
    "hides": lambda T, x: T.grad(lambda x: T.jvp(through_no_grad, (x,), (x,))[1].sum())(x),
    "needs real tensors": lambda T, x: T.grad(lambda x: x[x > 0].sum())(x),
    "catches": caught,
}


@pytest.mark.parametrize("cause", UNCOMPILED)
def test_what_cannot_be_compiled_falls_back(cause):
    x = torch.randn(2, 3)
    with pytest.warns(fulmen.FallbackWarning, match=cause.strip()):
        assert_same(fulmen.jit(UNCOMPILED[cause])(func, x), UNCOMPILED[cause](func, x))


def test_an_example_cannot_escape():
    with pytest.raises(fulmen.CaptureError, match="escapes"):
        strict(leaking)(fulmen, torch.randn(2, 3))


def test_as_thunder_spells_them(device):
    def fn(x, index, scale, *, shift):
        return (x[index] * scale + shift).sin(), index + 1, "label"

    x, shift, index = torch.randn(3, device=device), torch.randn(2, device=device), torch.tensor([2, 2], device=device)
    output, pullback = func.vjp(lambda x, shift: fn(x, index, 3, shift=shift)[0], x, shift)
    result = output, index + 1, "label"

    def structured(cotangent):
        of_x, of_shift = pullback(cotangent)
        return of_x, None, None, {"shift": of_shift}

    ones = torch.ones_like(output)
    assert_same(thunder.vjp(strict(fn))((x, index, 3), (shift, None, None), shift=shift), (result, structured(shift)))
    assert_same(thunder.value_and_grad(strict(fn))(x, index, 3, shift=shift), (result, structured(ones)))
    assert_same(thunder.grad(strict(fn))(x, index, 3, shift=shift), pullback(ones))
    with pytest.raises(RuntimeError, match="3 cotangents"):
        thunder.vjp(fn)((x, index, 3), shift, shift=shift)
    model = nn.Linear(3, 2, device=device)
    want = torch.autograd.grad(model(x.requires_grad_()).sum(), (x, *model.parameters()))
    assert_same(thunder.grad(strict(model))(x), want, strides=False)
