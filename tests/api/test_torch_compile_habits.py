"""`fulmen.compile` and `jit` take what `torch.compile` takes."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fulmen
from fulmen.examine import get_fusions

pytestmark = pytest.mark.filterwarnings("error::fulmen.FallbackWarning")
either = pytest.mark.parametrize("compile", [fulmen.compile, fulmen.jit])


def wave(x):
    return x.sin() * 2


@either
def test_as_a_decorator_with_arguments(compile):
    x = torch.randn(3)
    for decorator in (compile, compile(), compile(fullgraph=True, mode="max-autotune", backend="inductor")):
        compiled = decorator(wave)
        assert_close(compiled(x), wave(x))
        assert get_fusions(fulmen.last_traces(compiled)[-1])


@either
@pytest.mark.parametrize(("dynamic", "compilations"), [(True, 1), (None, 2), (False, 4)])
def test_dynamic(compile, dynamic, compilations):
    compiled = compile(wave, dynamic=dynamic, fullgraph=True)
    for x in map(torch.randn, (3, 4, 5, 6)):
        assert_close(compiled(x), wave(x))
    assert fulmen.cache_misses(compiled) == compilations


def test_a_marked_size_varies_without_dynamic():
    compiled = fulmen.compile(wave, dynamic=False, fullgraph=True)
    for x in map(torch.randn, (3, 4, 5)):
        fulmen.mark_dynamic(x, 0)
        assert_close(compiled(x), wave(x))
    assert fulmen.cache_misses(compiled) == 1


@either
@pytest.mark.parametrize(
    ("arguments", "cuda_graphs"),
    [
        ({"mode": "default"}, None),
        ({"mode": "reduce-overhead"}, True),
        ({"mode": "max-autotune-no-cudagraphs"}, False),
        ({"mode": "reduce-overhead", "cuda_graphs": False}, False),
        ({"options": {"triton.cudagraphs": True, "epilogue_fusion": True}}, True),
        ({"options": {"cuda_graphs": False}}, False),
    ],
)
def test_modes_and_options_choose_cuda_graphs(compile, arguments, cuda_graphs):
    assert fulmen.compile_data(compile(wave, **arguments)).compile_options["cuda_graphs"] is cuda_graphs


@either
def test_disable_returns_what_it_was_given(compile):
    assert compile(wave, disable=True) is compile(disable=True)(wave) is wave


def test_compile_takes_the_options_of_jit():
    x, seen = torch.randn(3), []

    class Look(fulmen.Transform):
        def after_op(self, run, op, inputs, outputs):
            seen.append(op.sym.is_fusion)

    compiled = fulmen.compile(wave, plugins="reduce-overhead", executors=["torch"], transforms=[Look()], fullgraph=True)
    assert_close(compiled(x), wave(x))
    assert seen and not any(seen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mode": "fast"}, "mode must be one of"),
        ({"backend": "tensorrt"}, "cannot use 'tensorrt'"),
        ({"options": {"max_autotuen": True}}, "no option 'max_autotuen'"),
        ({"dynamic": "yes"}, "dynamic must be True or False"),
        ({"dynamic": False, "cache": "symbolic values"}, "contradicts"),
        ({"transforms": [3]}, "transforms must be a list"),
    ],
)
def test_a_wrong_argument_is_named_and_changes_nothing(arguments, message):
    model = nn.Sequential(nn.Linear(32, 32))
    with pytest.raises((TypeError, ValueError), match=message):
        fulmen.compile(model, plugins="quantize-int8", **arguments)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
def test_the_stance_force_eager():
    compiled, x = fulmen.compile(wave, fullgraph=True), torch.randn(3)
    compiled(x)
    with torch.compiler.set_stance("force_eager"):
        assert compiled(x.clone().requires_grad_()).grad_fn.name() == "MulBackward0"
        compiled(x)
    assert (fulmen.cache_misses(compiled), fulmen.cache_hits(compiled)) == (1, 0)
    compiled(x)
    assert fulmen.cache_hits(compiled) == 1
