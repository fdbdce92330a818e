"""The hooks around running ops, the plugins that use them, edited traces, and the comparison of plugins."""

import copy
import html.parser
import inspect
import re

import pytest
import torch
from torch import nn

import fulmen
from checks import assert_same, gradients, strict
from fulmen.plugins import Debug, DebugError, Profile

pytestmark = pytest.mark.filterwarnings("error::fulmen.FallbackWarning")


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if text in line)


def compiled_with(plugins, fn):
    return fulmen.compile(fn, plugins=plugins, fullgraph=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.linear = nn.Embedding(1000, 16), nn.LayerNorm(16), nn.Linear(16, 16)
        self.batch_norm = nn.BatchNorm1d(16)

    def forward(self, ids):
        x = self.norm(self.table(ids))
        x = nn.functional.dropout(nn.functional.gelu(self.linear(x)), 0.1)
        x = self.batch_norm(x).cumsum(0)
        return x.softmax(-1) if x.abs().sum() > 0 else x


@pytest.mark.parametrize("plugins", ["profile", "debug", ["profile", "debug"]])
def test_watching_changes_no_result(plugins, device):
    model = Block().to(device)
    twin = copy.deepcopy(model)
    compiled = compiled_with(plugins, model)
    for length in (5, 5, 7, 9):
        ids = torch.randint(1000, (length,), device=device)
        results = []
        for run in (compiled, twin):
            torch.manual_seed(length)
            y = run(ids)
            results.append((y, gradients(y, list(run.parameters())), run.state_dict(), torch.rand(1, device=device)))
        assert_same(*results, strides=False)


def test_the_hooks_nest_and_see_the_symbols(device):
    events = []

    class Watcher(fulmen.Transform):
        def __init__(self, name):
            self.name = name

        def before_run(self, run, inputs):
            events.append((self.name, run.is_backward, sorted(run.symbols.values())))

        def after_op(self, run, op, inputs, outputs):
            events.append((self.name, op.sym.is_fusion, outputs[0].shape))

    x = torch.ones(5, device=device, requires_grad=True)
    strict(lambda x, k: x * k, transforms=[Watcher("a"), Watcher("b")], cache="symbolic values")(x, 0.5).backward(x)
    run = [("a", False, [0.5, 5]), ("b", False, [0.5, 5]), ("b", True, (5,)), ("a", True, (5,))]
    assert events[:4] == run
    assert [event[:2] for event in events[4:]] == [("a", True), ("b", True), ("b", True), ("a", True)]


def test_an_error_of_a_hook_reaches_the_caller_past_the_programs_handlers():
    def fn(x):
        try:
            return x if x.sum() > 0 else -x
        except ValueError:
            return None

    def refuse(op, inputs):
        if inputs[0].numel() and inputs[0].min() < 0:
            raise ValueError("mine")

    compiled = compiled_with(Debug(refuse), fn)
    for _ in range(2):
        with pytest.raises(ValueError, match="mine"):
            compiled(-torch.ones(2))
        assert_same(compiled(torch.ones(2)), torch.ones(2))


def test_the_profile_maps_kernels_to_operations_and_lines(device):
    compiled = compiled_with("profile", Block().to(device))
    profile, ids = Profile.of(compiled), torch.arange(8, device=device)
    assert str(profile) == "No compiled code has run."
    compiled(ids)
    profile.reset()
    for _ in range(3):
        compiled(ids).square().sum().backward()
    assert {row.calls for row in profile.rows} <= {3, 6}
    rows = {(row.direction, row.operations): row for row in profile.rows}
    first = rows["forward", ("embedding", "layer_norm")]
    assert first.name.startswith("fulmen_rows_")
    assert first.lines == ((__file__, line_of(Block, "self.table(ids)")),)
    assert first.bytes / 3 < 1000 * 16 * 4 / 8  # Only some rows of the table are read.
    assert rows["forward", ("linear",)].bytes == 3 * 4 * (8 * 16 + 16 * 16 + 16 + 8 * 16)
    assert any(direction == "backward" and "gelu" in operations for direction, operations in rows)
    assert len(profile.table(limit=2).splitlines()) == 4
    assert f"test_profile_debug.py:{line_of(Block, 'gelu')}" in profile.table(None)
    with pytest.raises(TypeError, match="plugins="):
        Profile.of(strict(abs))


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_escapes_the_users_text(tmp_path):
    source = tmp_path / '<u>"model".py'
    source.write_text("def fn(x):\n    return x.exp() @ x  # </pre><em>a & b</em>\n")
    namespace = {}
    exec(compile(source.read_text(), str(source), "exec"), namespace)
    profile = Profile()
    compiled_with(profile, namespace["fn"])(torch.ones(2, 2, requires_grad=True)).sum().backward()
    profile.save_html(tmp_path / "report.html", title="</title><b>")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert not page.tags & {"u", "em", "b", "script", "link", "img"}
    for text in ("</pre><em>a & b</em>", '<u>"model".py:2', "</title><b>", "def backward(", "fulmen_pointwise_exp("):
        assert text in page.text
    targets = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert {value for name, value in page.attributes if name in ("href", "src")} <= targets


def test_callbacks_get_real_tensors(device):
    seen = []
    debug = Debug(lambda op, inputs: seen.append(inputs[0]), lambda op, inputs, outputs: seen.append(outputs[0]))
    x = torch.randn(3, 3, device=device)
    compiled_with(debug, lambda x: (x @ x).exp())(x)
    assert_same(seen, [x, x @ x, x @ x, (x @ x).exp()])
    with pytest.raises(TypeError, match="before must be"):
        Debug(before=3)


def test_the_first_nan_is_traced_into_its_kernel(device):
    def fn(x):
        hidden = torch.where(x > 0, x.sqrt(), 0)
        y = (x + hidden).log()
        return y.exp() * 2

    compiled = compiled_with("debug", fn)
    compiled(torch.tensor([1.0, 2.0], device=device))
    with pytest.raises(DebugError, match=r"`log` makes the first NaN.*\n.*\n.*hidden\).log") as error:
        compiled(torch.tensor([1.0, -2.0], device=device))
    assert (error.value.filename, error.value.lineno) == (__file__, line_of(fn, ".log()"))
    with pytest.raises(DebugError, match="is given a NaN: it is in x"):
        compiled(torch.tensor([1.0, torch.nan], device=device))
    assert compiled_with(Debug(find_nans=False), fn)(-torch.ones(2, device=device)).isnan().all()


def test_the_first_nan_in_backward(device):
    def fn(x):
        y = x.square().sum()
        return y.sqrt() * 0

    result = compiled_with("debug", fn)(torch.zeros(3, device=device, requires_grad=True))
    with pytest.raises(DebugError, match="The gradient of `sqrt` makes the first NaN") as error:
        result.backward()
    assert (error.value.is_backward, error.value.lineno) == (True, line_of(fn, "sqrt"))


def test_a_kernel_that_gives_a_wrong_result_is_named(device):
    class Damage(fulmen.Transform):
        def after_op(self, run, op, inputs, outputs):
            if run.is_backward and op.sym.is_fusion:
                outputs[0][1] += 1

    def fn(x):
        return x.tanh()

    y = strict(fn, transforms=[Debug(), Damage()])(torch.ones(3, device=device, requires_grad=True))
    with pytest.raises(DebugError, match=r"gradient of `tanh` departs from eager: in \w+fusion0, 1 of 3 .* at \[1\]"):
        y.sum().backward()


def test_rounding_is_no_departure(device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device)
    with torch.autocast(device, torch.bfloat16):
        y = compiled_with("debug", layer)(torch.randn(2, 5, 16, device=device))
    y.square().sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


@pytest.fixture
def execution_file(tmp_path):
    fulmen.set_execution_callback_file(tmp_path / "traces.py")
    yield tmp_path / "traces.py"
    fulmen.set_execution_callback_file(None)


def test_edits_to_the_generated_python_are_what_runs(execution_file, device):
    def fn(x, scale):
        return x.cummax(0).values * scale

    def run(compiled, length):
        x = torch.arange(1.0, length + 1, device=device, requires_grad=True)
        y = compiled(x, 2.5)
        return y.tolist(), torch.autograd.grad(y, x, torch.ones_like(y))[0].tolist()

    compiled = strict(fn, cache="symbolic values")
    assert run(compiled, 3) == run(fn, 3)
    original = execution_file.read_text()
    assert re.findall(r"^def ([a-z]+)_", original, re.MULTILINE) == ["computation", "backward"]
    execution_file.write_text(original.replace("ltorch.cummax(", "ltorch.cummin(", 1))
    assert run(compiled, 4)[0] == [2.5] * 4
    assert run(strict(fn, cache="symbolic values"), 2)[0] == [2.5] * 2

    execution_file.write_text(original.replace("  return (", "  return (1, ", 1))
    with pytest.raises(TypeError, match="must return a tuple of"):
        run(compiled, 3)
    execution_file.write_text(original + "\n)")
    with pytest.raises(SyntaxError):
        run(compiled, 3)
    execution_file.unlink()
    assert run(compiled, 3) == run(fn, 3)
    assert execution_file.read_text() == original


def test_a_file_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError):
        fulmen.set_execution_callback_file(tmp_path / "absent" / "traces.py")
    assert_same(strict(torch.exp)(torch.zeros(1)), torch.ones(1))


class Coarse(fulmen.Plugin, fulmen.Transform):
    def setup_transforms(self):
        return [self]

    def transform_module(self, model):
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()


class Refusing(fulmen.Plugin):
    def validate(self, model, plugins):
        raise ValueError("not this model")


def test_comparing_plugins_leaves_the_model_as_it_was(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(inplace=True)).to(device)
    x = torch.randn(64, 16, device=device)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    table = fulmen.compare_plugins(model, [None, [Coarse, "profile"], Refusing()], (x,), backward=True, repeats=1)
    assert_same((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(parameter.grad is None for parameter in model.parameters())
    eager, plain, coarse, refusing = table
    assert [row.name for row in table] == ["eager", "none", "Coarse + profile", "Refusing"]
    assert max(plain.error, plain.gradient_error) < 1e-4 < min(coarse.error, coarse.gradient_error)
    assert min(eager.peak_bytes, plain.peak_bytes) >= x.nbytes
    assert refusing.seconds is None
    assert "Refusing: failed with ValueError: not this model" in str(table)
    with pytest.raises(ValueError, match="no-such"):
        fulmen.compare_plugins(model, ["no-such"], (x,))
    with pytest.raises(TypeError, match="args must be"):
        fulmen.compare_plugins(model, [None], x)
