"""Names that are not identifiers, or that generated code uses itself, stay text in all that Fulmen writes."""

import ast
import types

import pytest
import torch
from torch import nn

import fulmen
from checks import assert_same, check, strict
from fulmen.examine import get_fusions, get_nvfuser_repro, make_trace_dot

NAMES = [
    "0",
    "a b-c",
    "a'b\"c\\",
    '"""\nraise SystemExit\r#',
    "*/ <b>{0} %s",
    "größe \N{SNOWMAN} \N{LINE SEPARATOR}",
    "nul\0 and a lone \udcff",
    "lambda",
    "__debug__",
    "ltorch",
    "t0",
    "complex",
]


class Named(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.holders = name, nn.ModuleList(nn.Module() for _ in range(4))
        self.holders[0].add_module(name, nn.Linear(32, 32))
        self.holders[1].register_parameter(name, nn.Parameter(torch.randn(32)))
        self.holders[2].register_buffer(name, torch.randn(32))
        setattr(self.holders[3], name, 2)

    def forward(self, x, **options):
        layer, weight, buffer, number = (getattr(holder, self.name) for holder in self.holders)
        setattr(self, f"{self.name}!", {self.name: number})
        return (layer(x) * weight).cumsum(0).tanh() + buffer * number + options[self.name]


def listings(compiled):
    getters = (fulmen.last_traces, fulmen.last_backward_traces, fulmen.last_prologue_traces)
    return [trace.python() for get in (*getters, fulmen.last_epilogue_traces) for trace in get(compiled)]


@pytest.mark.parametrize("name", NAMES)
def test_modules_attributes_and_keywords(name, tmp_path):
    model, x, options = Named(name), torch.randn(3, 32), {name: torch.randn(32)}
    compiled = fulmen.compile(model, plugins="profile", fullgraph=True)
    for number in (2, 2.5):
        setattr(model.holders[3], name, number)
        got = compiled(x, **options)
        assert getattr(model, f"{name}!") == {name: number}
        assert_same(got, model(x, **options))
    got.sum().backward()
    assert "was 2 and is now 2.5" in str(fulmen.explain(compiled))
    for text in listings(compiled):
        assert not any(isinstance(node, ast.Raise) for node in ast.walk(ast.parse(text)))

    trace = fulmen.last_traces(compiled)[-1]
    make_trace_dot(trace, show_metadata=True).save(tmp_path / "trace.gv")
    ast.parse(get_nvfuser_repro(trace, get_fusions(trace)[0][0]))


@pytest.mark.parametrize("name", NAMES)
def test_functions_their_arguments_and_their_files(name, tmp_path):
    def template(x, y):
        return (x[1:] * y[:-1].max()).sin()[..., ::2].to(torch.complex64) * 1j, torch.zeros(max(len(x) - 3, 1))

    code = template.__code__.replace(
        co_name=name, co_qualname=name, co_filename=name.replace("\0", ""), co_varnames=(name, "y")
    )
    function, args = types.FunctionType(code, globals()), (torch.randn(6), torch.randn(6))
    profile = fulmen.plugins.Profile()
    compiled = strict(function, cache="symbolic values", transforms=[profile])
    assert_same(compiled(*args), function(*args))
    for trace in fulmen.last_traces(compiled):
        assert_same(trace.python_callable()(*args), function(*args))
    assert "sin" in str(profile)
    profile.save_html(tmp_path / "profile.html")
    assert "<b>{0}" not in (tmp_path / "profile.html").read_text()

    fulmen.set_execution_callback_file(tmp_path / "traces.py")
    try:
        check(function, *args)
    finally:
        fulmen.set_execution_callback_file(None)


@pytest.mark.parametrize("name", [name.replace("\udcff", "") for name in NAMES])  # The format's keys are UTF-8.
def test_quantized_layers_and_their_checkpoint(name, tmp_path):
    x, options = torch.randn(3, 32), {name: 1}
    compiled, loaded = fulmen.compile(Named(name), plugins="quantize-int8", fullgraph=True), Named(name)
    fulmen.precision.save(compiled, tmp_path / "model.safetensors")
    fulmen.precision.load(loaded, tmp_path / "model.safetensors")
    assert_same(compiled(x, **options), loaded(x, **options))


@pytest.mark.parametrize("name", NAMES)
def test_the_cause_of_a_fallback(name):
    def template(x):
        return x.untyped_storage().nbytes()

    code = template.__code__.replace(co_name=name, co_qualname=name, co_filename=name.replace("\0", ""))
    with pytest.raises(fulmen.CaptureError, match="untyped_storage"):
        strict(types.FunctionType(code, {}))(torch.ones(2))
