import copy
import inspect
import io
import os
import pickle
import re
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
from torch import nn

import fulmen
from checks import check, kernel_count, library_calls, names, strict


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def test_counts_hits_and_misses():
    f = strict(lambda x: x.sin() + 1)
    for size in (3, 3, 4, 3, 4):
        f(torch.ones(size))
    assert (fulmen.cache_misses(f), fulmen.cache_hits(f)) == (2, 3)


def test_no_caching_compiles_every_call():
    f = strict(lambda x: x + 1, cache="no caching")
    assert [f(torch.ones(1)).item() for _ in range(3)] == [2, 2, 2]
    assert (fulmen.cache_misses(f), fulmen.cache_hits(f)) == (3, 0)


def test_first_trace_has_whole_ops_with_types():
    compiled = fulmen.compile(mlp(), fullgraph=True)
    compiled(torch.randn(3, 4))
    first, last = fulmen.last_traces(compiled)[0], fulmen.last_traces(compiled)[-1]
    assert re.search(r'(t\d+) = ltorch.linear\(input, t_0_weight, t_0_bias\)  # \1: "cpu f32\[3, 8\]"', str(first))
    assert names(first) == ["linear", "relu", "linear"]
    assert names(last) == ["linear", "cpu_fusion0", "linear"]
    assert "cpu f32[8, 4], requires grad" in str(fulmen.last_prologue_traces(compiled)[0])
    assert library_calls(fulmen.last_backward_traces(compiled)[-1]) == ["mm"] * 3


def test_every_printed_trace_runs():
    def fn(x, y):
        z = torch.softmax(x @ y, -1).cumsum(0)
        z[1:].mul_(2).index_fill_(1, torch.arange(1), 0)
        return torch.cat(z.split(2, 1), 0).sort().values * float("inf")

    args = torch.rand(3, 5), torch.rand(5, 4)
    compiled = check(fn, *args)
    for trace in fulmen.last_traces(compiled):
        torch.testing.assert_close(trace.python_callable()(*args), (fn(*args),), equal_nan=True)


def test_fusions_show_their_kernels():
    compiled = check(lambda x: (x * 2).tanh(), torch.randn(64))
    [(name, fusion)] = fulmen.examine.get_fusions(fulmen.last_traces(compiled)[-1])
    assert name == "cpu_fusion0"
    assert [symbol.sym.name for symbol in fusion.subsymbols] == ["mul", "tanh"]
    assert "tanh" in fusion.source


@pytest.mark.parametrize("executors", [[], ["torch"], ["torch", "cpu_fusion"], ["cuda_fusion"]])
@pytest.mark.parametrize("grad", [False, True])
def test_pytorch_runs_what_no_executor_claims(executors, grad):
    def fn(x, w):
        return nn.functional.layer_norm(nn.functional.gelu(x[:, 1:] @ w), [3]).log_softmax(-1)

    check(fn, torch.randn(2, 5, requires_grad=grad), torch.randn(4, 3), executors=executors, kernels=0)


@pytest.mark.parametrize(
    ("call", "error", "accepted"),
    [
        (lambda: fulmen.jit(3), TypeError, "a function or a torch.nn.Module"),
        (lambda: fulmen.jit(abs, full_graph=True), TypeError, "fullgraph"),
        (lambda: fulmen.jit(abs, fullgraph="yes"), TypeError, "True or False"),
        (lambda: fulmen.jit(abs, cache="forever"), ValueError, "'constant values'"),
        (lambda: fulmen.jit(abs, executors="cudnn"), TypeError, "list or tuple"),
        (lambda: fulmen.jit(abs, executors=["fast"]), ValueError, "'cuda_fusion'"),
        (lambda: fulmen.jit(abs, recompile_limit=0), ValueError, "positive integer"),
        (lambda: fulmen.compile(abs, recipe="best"), ValueError, "'auto'"),
        (lambda: fulmen.compile(abs, plugins="warp"), ValueError, "reduce-overhead"),
        (lambda: fulmen.compile(abs, modes="max-autotune"), TypeError, "dynamic, disable, mode"),
        (lambda: fulmen.last_traces(abs), TypeError, "fulmen.jit"),
        (lambda: fulmen.last_traces(fulmen.jit(abs)), TypeError, "no call"),
    ],
)
def test_bad_arguments_name_what_is_accepted(call, error, accepted):
    with pytest.raises(error, match=accepted):
        call()


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda x: x @ torch.ones(5, 5), RuntimeError),
        (lambda x: x.sum(7), IndexError),
        (lambda x: x.no_such_method(), AttributeError),
        (lambda x: x[torch.arange(2) + 9] * 2, IndexError),
        (lambda x: torch.linalg.cholesky(-x @ x.T), torch.linalg.LinAlgError),
    ],
)
def test_errors_keep_their_type_and_the_users_line(body, error):
    with pytest.raises(error) as caught:
        strict(body)(torch.ones(2, 3))
    assert type(caught.value) is error
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    assert (__file__, body.__code__.co_firstlineno) in places


def through_storage(x):
    return x + (x.untyped_storage() is not None)


def test_fallback_warns_once_with_line_and_cause():
    f = fulmen.jit(through_storage)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert [f(torch.ones(n)).sum().item() for n in (1, 1, 2)] == [2, 2, 4]
    assert [w.category for w in seen] == [fulmen.FallbackWarning]
    assert f"{__file__}:{through_storage.__code__.co_firstlineno + 1}" in str(seen[0].message)
    assert "Tensor.untyped_storage" in str(seen[0].message)


def test_fullgraph_raises_and_changes_nothing():
    def fn(x, log):
        log.append(1)
        x.add_(torch.rand(1))
        return through_storage(x) if x.sum() > 0 else x

    x, log, state = torch.ones(2), [], torch.get_rng_state()
    with pytest.raises(fulmen.CaptureError, match=r"Tensor\.untyped_storage"):
        strict(fn)(x, log)
    assert (x.tolist(), log) == ([1, 1], [])
    assert torch.equal(torch.get_rng_state(), state)


def test_recompile_limit_is_named():
    f = fulmen.jit(lambda x: x + 1, recompile_limit=2)
    with pytest.warns(fulmen.FallbackWarning, match="limit of 2 compilations"):
        assert [f(torch.ones((2,) * rank)).sum().item() for rank in (1, 2, 3, 1)] == [4, 8, 16, 4]
    assert fulmen.cache_hits(f) == 1


def test_decorates_methods_and_inlines_compiled_callees():
    inner = strict(mlp())

    class Scaler:
        factor = 3

        @strict
        def apply(self, x):
            """Scales."""
            return inner(x) * self.factor

    x = torch.randn(2, 4)
    got = Scaler().apply(x)
    assert fulmen.cache_misses(inner) == 0
    assert kernel_count(Scaler().apply) == 2
    torch.testing.assert_close(got, inner(x) * 3)
    assert Scaler.apply.__doc__ == "Scales."


def test_without_a_compiler_pytorch_runs_after_one_warning():
    program = """
import torch, fulmen
for n in (2, 3):
    f = fulmen.jit(lambda x: x.sin() + 1, fullgraph=True)
    print(f(torch.zeros(n)).sum().item(), len(fulmen.examine.get_fusions(fulmen.last_traces(f)[-1])))
"""
    environment = {**os.environ, "CXX": "no-such-compiler", "PYTHONWARNINGS": "always"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["2.0", "0", "3.0", "0"]
    assert done.stderr.count("Fulmen found no C++ compiler") == 1


def test_names_stay_text_in_traces():
    model = nn.Sequential()
    model.add_module('a "b"\nimport os', nn.Linear(2, 2))
    compiled, x = strict(model), torch.ones(2)
    torch.testing.assert_close(compiled(x), model(x))
    result = fulmen.last_traces(compiled)[0].python_callable()(x, *model.parameters())
    torch.testing.assert_close(result, (model(x),))


class TestModule:
    def test_shares_parameters_and_keys(self):
        model = mlp()
        compiled = strict(model)
        assert isinstance(compiled, fulmen.ThunderModule)
        assert list(compiled.state_dict()) == list(model.state_dict())
        assert all(a is b for a, b in zip(compiled.parameters(), model.parameters(), strict=True))
        assert (len(compiled), compiled[0]) == (3, model[0])

    def test_nests_in_a_plain_module(self):
        outer, plain = nn.Sequential(strict(mlp()), nn.Tanh()), nn.Sequential(mlp(), nn.Tanh())
        outer.load_state_dict(plain.state_dict())
        x = torch.randn(2, 4, dtype=torch.float64)
        torch.testing.assert_close(outer.double().eval()(x), plain.double()(x))
        assert not outer[0][0].training

    def test_attributes_and_hooks_reach_the_original(self):
        model, x = mlp(), torch.randn(2, 4)
        compiled = strict(model)
        compiled.note = "mine"
        plain = compiled(x)
        compiled.register_forward_hook(lambda module, args, out: -out)
        assert model.note == "mine"
        assert compiled.to(torch.float32) is compiled
        torch.testing.assert_close((compiled(x), compiled.forward(x)), (-plain, plain))
        assert inspect.signature(compiled.forward) == inspect.signature(model.forward)

    @pytest.mark.parametrize("how", ["deepcopy", "pickle", "save"])
    def test_copies_are_independent(self, how):
        compiled, x = strict(mlp()), torch.randn(2, 4)
        want = compiled(x)
        if how == "save":
            torch.save(compiled, file := io.BytesIO())
            twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        else:
            twin = copy.deepcopy(compiled) if how == "deepcopy" else pickle.loads(pickle.dumps(compiled))
        nn.init.zeros_(compiled[2].weight)
        torch.testing.assert_close(twin(x), want)
        assert kernel_count(twin) == 1


def test_a_pickle_from_before_newer_options_existed_still_loads():
    stored = (
        b"\x80\x04\x95|\x00\x00\x00\x00\x00\x00\x00\x8c\x10fulmen._function\x94\x8c\x10CompiledFunction\x94\x93\x94\x8c\x08builtin"
        b"s\x94\x8c\x03abs\x94\x93\x94h\x00\x8c\x07Options\x94\x93\x94(\x8c\x05cudnn\x94\x8c\x0bcuda_fusion\x94\x8c\ncpu_fusion\x94"
        b"\x87\x94\x88\x88K\x80t\x94\x81\x94\x86\x94R\x94."
    )
    compiled = pickle.loads(stored)
    assert compiled(torch.tensor([-2.0])).item() == 2
    assert kernel_count(compiled) == 1


def test_the_first_lookup_of_an_operator_does_not_recompile():
    library = torch.library.Library("first_lookup", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeImplicitAutograd")
    compiled = fulmen.jit(lambda x: torch.ops.first_lookup.twice.default(x), fullgraph=True)
    assert [compiled(torch.ones(())).item() for _ in range(3)] == [2] * 3
    assert fulmen.cache_misses(compiled) == 1
