"""examine, explain, the interpreter's log, and the analyses of traces."""

import copy
import dis
import inspect
import pickle
import random
import re
import runpy
import shutil
import time

import pytest
import torch
from torch import nn

import fulmen
from checks import assert_same, before_fusion, strict
from fulmen import _C
from fulmen._tools.measure import peak_memory
from fulmen._trace.op_facts import segments_of
from fulmen.dev_utils.benchmark import benchmark_n
from fulmen.examine import examine, get_fusions, get_nvfuser_repro, make_trace_dot
from fulmen.examine.memory_calculation import get_alloc_memory


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return first + next(i for i, line in enumerate(lines) if text in line)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.seen = nn.Linear(4, 4), nn.BatchNorm1d(4), []
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.seen.append(random.random())
        y = nn.functional.dropout(self.norm(self.linear(x.mul_(2))))
        self.total += y.sum(0)
        y = y.cummax(0)[0]
        return y if y.sum() > 0 else -y


def test_examine_sorts_the_ops_and_changes_nothing(device, capsys):
    model, x = Stateful().to(device), torch.randn(3, 4, device=device)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state(), random.getstate()))
    examine(model, x)
    assert_same((model.state_dict(), x, torch.get_rng_state(), random.getstate()), before)
    assert not model.seen
    assert not model.total.requires_grad
    verdict, fused, library, opaque, between = re.split(r"\n(?=\S)", capsys.readouterr().out)
    assert verdict.startswith("Fulmen compiles this call")
    assert "batch_norm (1)" in fused
    assert "linear (1)" in library
    assert f"cummax (1)\n    at {__file__}:{line_of(Stateful, 'cummax')}: y = y.cummax(0)[0]" in opaque
    assert "Tensor.__bool__" in between


def test_examine_lists_every_line_on_request_and_takes_compiled_code(capsys):
    def fn(x, *, scale):
        y = x.sin()
        return y.sin() * scale

    compiled = strict(fn)
    examine(compiled, torch.ones(2), scale=2, show_call_stack=True)
    assert capsys.readouterr().out.count(f"at {__file__}") == 3
    assert fulmen.cache_misses(compiled) == 0


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: (x.add_(1).sum().item(), time.time()), "falls back to eager: the program reads the clock"),
        (lambda x: x.add_(1) @ x, "raises RuntimeError"),
        (lambda x: x.add_(1)[5], "raises IndexError"),
        (lambda: None, "raises TypeError"),
        (lambda x: x.to_sparse(), "falls back to eager"),
        (3, "not int"),
    ],
)
def test_examine_never_raises(fn, expected, capsys):
    x = torch.zeros(2, 3)
    assert examine(fn, x) is None
    assert expected in capsys.readouterr().out
    assert not x.any()


def test_examine_under_a_mode_that_forbids_compiling(capsys):
    with torch.overrides.BaseTorchFunctionMode():
        examine(torch.sin, torch.ones(1))
    assert "falls back to eager: a TorchFunctionMode is active" in capsys.readouterr().out


def test_explain_says_why_kernels_stay_apart_and_what_each_pass_took(device):
    def fn(x):
        return x.softmax(0).softmax(1)

    compiled = strict(fn)
    assert fulmen.explain(compiled).pass_seconds == {}
    compiled(torch.randn(64, 64, device=device, requires_grad=True)).square().sum().backward()
    explanation = fulmen.explain(compiled)
    assert {event[1:] for event in explanation.fusion_refusals} == {(__file__, line_of(fn, "softmax"))}
    assert "softmax is not merged with softmax: " in str(explanation)
    assert "in backward, softmax is not merged" in str(explanation)
    passes = {"the interpreter", "fusion", "kernel compilation", "autodiff and recomputation"}
    assert passes <= explanation.pass_seconds.keys()
    assert min(explanation.pass_seconds.values()) > 0


def test_the_interpreters_log():
    def halves(x):
        yield x / 2

    def fn(x):
        try:
            sorted([1, None])
        except TypeError:
            x = next(halves(x))
        return x.exp()

    compiled = strict(fn, debug_options=fulmen.DebugOptions(record_interpreter_history=True))
    compiled(torch.ones(2))
    events = [entry for entry in fulmen.last_interpreter_log(compiled) if isinstance(entry, dict)]
    kinds = [event["kind"] for event in events]
    assert kinds.count("InterpreterCall") == kinds.count("InterpreterReturn")
    assert {event["how"] for event in events if "how" in event} == {"returns", "yields", "raises"}
    assert {("Lookaside", "sorted"), ("Opaque", "TensorBase.exp")} <= {(e["kind"], e["fn"]) for e in events}
    instructions = fulmen.last_interpreted_instructions(compiled)
    assert instructions[-1] in list(dis.get_instructions(fn))
    assert instructions[-1].opname == "RETURN_VALUE"
    lines = []
    fulmen.print_last_interpreter_log(compiled, lines.append, max_depth=1)
    assert f"  {line_of(fn, 'exp')}: return x.exp()" in lines
    assert not any("x / 2" in line for line in lines)


def test_the_log_is_off_by_default_and_progress_keeps_none(capsys):
    compiled = strict(lambda x: x + 1, debug_options=fulmen.DebugOptions(show_interpreter_progress=True))
    compiled(torch.ones(1))
    assert "<lambda>" in capsys.readouterr().err
    assert compiled._history is None
    with pytest.raises(TypeError, match="record_interpreter_history"):
        fulmen.last_interpreter_log(compiled)


def test_wrong_options_are_refused_and_sharp_edges_can_be_errors():
    with pytest.raises(TypeError, match="DebugOptions"):
        fulmen.jit(abs, debug_options={"check_traces": True})
    with pytest.raises(TypeError, match="True or False"):
        fulmen.DebugOptions(check_traces="yes")
    with pytest.raises(ValueError, match="'allow', 'warn', 'error'"):
        fulmen.jit(abs, sharp_edges="ignore")
    with pytest.raises(fulmen.CaptureError):
        fulmen.jit(lambda: time.time(), sharp_edges="error")()


def test_data_and_stats(capsys):
    model = nn.Linear(2, 2)
    compiled = pickle.loads(pickle.dumps(strict(model, cache="symbolic values", executors=["cpu_fusion"])))
    data, stats = fulmen.compile_data(compiled), fulmen.compile_stats(compiled)
    assert (type(data.fn), data.is_module, data.executors_list[0].name) == (nn.Linear, True, "cpu_fusion")
    assert fulmen.cache_option(compiled) == "symbolic values" == data.cache_option
    assert (stats.calls, stats.last_traces) == (0, None)
    for rows in (3, 5):
        compiled(torch.ones(rows, 2))
    assert (stats.calls, stats.cache_hits, str(stats.last_traces)) == (2, 1, str(fulmen.last_traces(compiled)))
    fulmen.last_compile_options(compiled)
    assert "fullgraph=True" in capsys.readouterr().out
    assert fulmen.compile_data(model) is fulmen.compile_stats(model) is None


def test_the_names_of_opaque_ops():
    compiled = strict(lambda x: x.cummax(0).values.exp() @ x)
    compiled(torch.ones(2, 2))
    assert fulmen.get_auto_registered_torch_op_names(compiled) == {"torch.ops.aten.cummax"}


def test_a_trace_as_a_graph(tmp_path):
    namespace = {}
    exec(
        compile("def fn(x, w):\n y = (x @ w).exp()\n return y * 2 if y.sum() else y", 'a "b" &c\\.py', "exec"),
        namespace,
    )
    compiled = strict(namespace["fn"])
    compiled(torch.ones(2, 2), torch.ones(2, 2))
    dot = make_trace_dot(fulmen.last_traces(compiled)[-1], show_metadata=True)
    assert dot.source.count("fillcolor") == 2
    assert dot.source.count("shape=ellipse") == 4
    assert "f32[2, 2]" in dot.source
    if shutil.which("dot"):
        with open(dot.render(tmp_path / "trace", format="svg")) as drawing:
            assert "a &quot;b&quot; &amp;c\\.py:2" in drawing.read()
    with pytest.raises(TypeError, match="one trace"):
        make_trace_dot(fulmen.last_traces(compiled))


def lookup_and_update(cache, table, ids, scale):
    cache[1:3] = table[ids].softmax(-1) * scale
    return cache


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [(lookup_and_update, [(5, 8), (7, 8), None, 0.5]), (lambda x: x.bfloat16().exp().sum(), [(1_000_003,)])],
)
def test_the_script_for_a_fusion_runs(fn, shapes, device, tmp_path, capsys):
    ids = torch.tensor([6, 2], device=device)
    compiled = strict(fn, cache="symbolic values")
    compiled(*(torch.randn(shape, device=device) if isinstance(shape, tuple) else shape or ids for shape in shapes))
    trace = fulmen.last_traces(compiled)[-1]
    for name, _ in get_fusions(trace):
        (tmp_path / "script.py").write_text(get_nvfuser_repro(trace, name))
        runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
        assert re.search(r"fulmen_\w+\(.*agrees", capsys.readouterr().out, re.DOTALL)
    with pytest.raises(ValueError, match="it has c"):
        get_nvfuser_repro(trace, "nvFusion0")


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_estimate_of_memory_is_the_measured_peak(device, requires_grad):
    def fn(x, w, cache):
        y = ((x @ w).tanh() @ w.T).view(-1, 128).softmax(-1)
        cache[:128] = y[:128].detach()
        return (y @ w[:128]).sum(0)

    # A call on the CPU would keep a copy of a cache under 1 MiB, in case it has to undo the write.
    args = [torch.randn(shape, device=device) for shape in ((256, 256), (256, 512), (4096, 128))]
    args[1].requires_grad_(requires_grad)
    compiled = strict(fn)
    compiled(*args)
    peak, changes = get_alloc_memory(fulmen.last_traces(compiled)[-1])
    inputs = sum(x.nbytes for x in args)
    assert peak - inputs == pytest.approx(peak_memory(lambda: compiled(*args), torch.device(device)), rel=0.02)
    assert sum(size for name, size in changes.items() if name.startswith("input")) == inputs
    assert get_alloc_memory(fulmen.last_traces(compiled)[0])[0] > inputs


def test_benchmark_n_calls_once_more_than_it_times():
    calls = []
    assert benchmark_n(3, lambda x, y: calls.append((x, y)), 1, y=2) >= 0
    assert calls == [(1, 2)] * 4
    with pytest.raises(ValueError, match="positive"):
        benchmark_n(0, print)


def test_kernels_have_telling_names(device):
    def fn(x):
        return nn.functional.layer_norm(x.sin(), (8,))

    compiled, x = strict(fn), torch.randn(4, 8, device=device, requires_grad=True)
    compiled(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True) as profile:
        compiled(x).backward(x)
    assert [event.name for event in profile.events()].count("fulmen::sin+layer_norm") == 2
    ((_, kernel),) = get_fusions(fulmen.last_traces(compiled)[-1])
    assert "fulmen_rows_sin_sum" in kernel.source


@pytest.mark.skipif(not _C.cuda_compiler_available(), reason="needs NVRTC")
def test_the_name_is_the_symbol_in_nvrtcs_output(tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_CACHE_DIR", str(tmp_path))
    compiled = strict(lambda x: x.softmax(-1), executors=["cpu_fusion"])
    compiled(torch.ones(4, 8))
    segments_of(before_fusion(fulmen.last_traces(compiled)))[0].compile_for_cuda("sm_90")
    binaries = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert any(b"\x7fELF" in binary and b"\0.text.fulmen_rows_amax_exp_sum" in binary for binary in binaries)


@pytest.mark.parametrize("reads_a_value", [False, True])
def test_examine_undoes_a_training_step(reads_a_value, capsys):
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        loss = model(x).square().sum()
        (loss * 2 if reads_a_value and loss > 0 else loss).backward()
        optimizer.step()
        return loss.item()

    before = copy.deepcopy(model.state_dict())
    examine(step, x)
    assert capsys.readouterr().out.startswith("Fulmen compiles this call")
    assert_same(model.state_dict(), before)
    assert (model.weight.grad, len(optimizer.state)) == (None, 0)
