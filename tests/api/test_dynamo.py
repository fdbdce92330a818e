"""Fulmen as a back end of torch.compile."""

import copy
import inspect
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulmen
from checks import assert_same, duplicate, gradients, names
from fulmen.dynamo import ThunderCompiler, thunderfx
from fulmen.examine import get_fusions

pytestmark = pytest.mark.filterwarnings("error::fulmen.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    yield
    torch.compiler.reset()


def functions(backend):
    return [function for info in backend.subgraph_infos for function in info.thunder_compiled_fns]


def check(fn, *calls, graphs=1, **torch_options):
    backend = ThunderCompiler(fullgraph=True)
    compiled = torch.compile(fn, backend=backend, fullgraph=graphs == 1, **torch_options)
    for args in calls:
        mine, theirs = duplicate(args), duplicate(args)
        torch.manual_seed(1)
        got = compiled(*mine)
        torch.manual_seed(1)
        want = fn(*theirs)
        assert_same((got, mine), (want, theirs))
        assert_same(gradients(got, mine), gradients(want, theirs), strides=False)
    assert len(backend.subgraph_infos) == graphs
    return backend


def rand(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale, ctx.rows, ctx.doubled = scale, x.shape[0], x * 2
        positive = (x > 0).float()
        ctx.mark_non_differentiable(positive)
        return x**3, positive

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.saved_tensors[0] * ctx.scale * ctx.rows + ctx.doubled, None


def with_function(x):
    cube, positive = Cube.apply(x.sin(), 5.0)
    return cube.cos() * positive, positive


def with_checkpoint(x, w):
    return checkpoint(lambda y: nn.functional.dropout((y @ w).tanh() @ w, 0.5).sin(), x, use_reentrant=False) * 2


def test_the_name_works_without_an_early_import_of_dynamo():
    script = (
        "import sys, torch, fulmen\n"
        "assert 'torch._dynamo' not in sys.modules\n"
        "assert torch._dynamo.lookup_backend('fulmen').__module__.startswith('fulmen.')\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_entry_point_is_the_registered_back_end():
    from importlib.metadata import EntryPoint

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = EntryPoint("fulmen", project["entry-points"]["torch_dynamo_backends"]["fulmen"], "").load()
    assert torch._dynamo.lookup_backend("fulmen") is declared


def test_a_module_trains_by_name(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU()).to(device)
    twin, x = copy.deepcopy(model), rand(4, 8, device=device)
    compiled = torch.compile(model, backend="fulmen", options={"fullgraph": True})
    for _ in range(2):
        got, want = compiled(x), twin(x)
        assert "CompiledGraph" in got.grad_fn.name()
        assert_same((got, model.state_dict()), (want, twin.state_dict()))
        assert_same(gradients(got, list(model.parameters())), gradients(want, list(twin.parameters())), strides=False)


def test_dynamic_sizes_compile_once_and_leave_the_others_constant(device):
    def fn(x, w):
        return (x @ w).softmax(-1).reshape(x.shape[0] * 2, -1) / x.shape[0]

    backend = check(fn, *((rand(n, 8, device=device), rand(8, 8, device=device)) for n in (3, 5, 7, 12)), graphs=2)
    assert [fulmen.cache_misses(function) for function in functions(backend)] == [1, 1]
    assert "[s0, 8]" in str(fulmen.last_traces(functions(backend)[1])[0])


def test_dynamic_from_the_start_leaves_no_marks(device):
    compiled = thunderfx(lambda x, n: x.sin()[:n].sum(0) * n, dynamic=True, fullgraph=True)
    for rows, n in ((4, 2), (6, 3), (9, 5)):
        x = rand(rows, rows + 3, device=device)
        assert_same(compiled(x, n), x.sin()[:n].sum(0) * n)
        assert not vars(x)


def test_graph_breaks_mutation_and_modes(device):
    def fn(x, counter):
        with torch.no_grad():
            counter.add_(1)
        with torch.autocast(device, torch.bfloat16):
            y = (x @ x.T).float()
        torch._dynamo.graph_break()
        return y.masked_fill(y > 1e9, float("-inf"))[..., None, 1:] + counter

    check(fn, *[(torch.ones(4, 4, device=device, requires_grad=True), torch.zeros((), device=device))] * 2, graphs=2)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_custom_autograd_function(device, dynamic):
    check(with_function, *((rand(n, 4, device=device),) for n in (3, 5 if dynamic else 3)), dynamic=dynamic)


def test_a_checkpoint_is_recomputed(device):
    backend = check(with_checkpoint, *[(rand(4, 4, device=device), rand(4, 4, device=device))] * 2)
    assert "tanh" in names(fulmen.last_backward_traces(functions(backend)[0])[0])


def test_a_checkpoint_keeps_its_contexts():
    def contexts():
        return torch.autocast("cpu", torch.bfloat16), torch.autocast("cpu", torch.bfloat16)

    def fn(x, w):
        return checkpoint(lambda y: (y @ w).tanh(), x, use_reentrant=False, context_fn=contexts)

    x, w = rand(4, 4), rand(4, 4)
    assert_same(torch.compile(fn, backend="fulmen", fullgraph=True)(x, w), fn(x, w))


def test_control_flow_operators(device):
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    def loop(x, i):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x.sin()), (i, x))

    def mapped(x):
        return torch._higher_order_ops.map(lambda row, y: row.exp() + y, x, x[0].clone())

    region = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    x = torch.ones(3, 2, device=device, requires_grad=True)
    check(branch, (x,), ((-x).detach().requires_grad_(),))
    check(loop, *((x.detach(), torch.tensor(i, device=device)) for i in (0, 5)))
    check(mapped, (x,))
    check(lambda x: torch._higher_order_ops.scan(lambda total, row: (total + row, total * row), x[0].clone(), x), (x,))
    check(lambda x: region(region(x)), (x,))


def test_inference_mode(device):
    def fn(x):
        y = x.softmax(0)
        with torch.inference_mode():
            return y * 2

    check(fn, (torch.randn(3, 4, device=device),))


def test_a_graph_in_which_dynamo_has_opened_vmap_runs_eagerly():
    def fn(x):
        return torch.vmap(lambda row: row.softmax(0))(x)

    x = torch.randn(3, 4)
    with pytest.warns(fulmen.FallbackWarning, match="vmap"):
        assert_same(torch.compile(fn, backend=ThunderCompiler())(x), fn(x))


def test_modules_can_be_made_in_compiled_code_once_dynamo_has_run():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    layers, x = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh()), torch.randn(3)
    assert_same(fulmen.jit(lambda x: layers[1:](x), fullgraph=True)(x), x.tanh())


def test_traces_name_the_users_lines(device):
    def fn(x):
        return nn.functional.layer_norm(x, (4,)).exp()

    compiled = thunderfx(fn, fullgraph=True)
    compiled(rand(3, 4, device=device)).sum().backward()
    place = f"{__file__}:{inspect.getsourcelines(fn)[1] + 1}"
    for (trace,) in (compiled.last_traces, compiled.last_backward_traces):
        assert place in str(trace)
        assert len(get_fusions(trace)) == 1


def test_what_fulmen_cannot_compile_runs_eagerly():
    def fn(x):
        return torch.ops.higher_order.out_dtype(torch.ops.aten.mm.default, torch.int32, x, x)

    x = torch.ones(3, 3, dtype=torch.int8)
    with pytest.warns(fulmen.FallbackWarning, match="test_dynamo.py"):
        got = torch.compile(fn, backend="fulmen")(x)
    assert_same(got, fn(x))


def test_wrong_options_are_refused():
    with pytest.raises(ValueError, match="unknown executor"):
        ThunderCompiler(executors=["none"])
    with pytest.raises(Exception, match="mode must be one of"):
        torch.compile(lambda x: x + 1, backend="fulmen", mode="fastest")(torch.ones(1))
    with pytest.raises(ValueError, match="no graph has run"):
        ThunderCompiler().save_reproducer_to_folder("unused")


def test_reproducers_run_alone(device, tmp_path, capsys):
    def fn(x, w, rows):
        y = with_function(x[rows])[0] + torch.tensor([1.0, 2, 3, 4], device=device)
        torch._dynamo.graph_break()
        return with_checkpoint(y.relu_(), w)

    args = rand(5, 4, device=device), rand(4, 4, device=device).T.detach(), torch.tensor([4, 0, 2], device=device)
    paths = check(fn, args, graphs=2, dynamic=True).save_reproducer_to_folder(tmp_path / "new")
    for path in paths:
        runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out == "Fulmen agrees with eager.\n" * 2


def test_a_transformers_model(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).to(device)
    compiled = thunderfx(model, fullgraph=True)
    for length in (5, 7, 9):
        ids = torch.randint(32, (2, length), device=device)
        got, want = (run(ids, labels=ids, use_cache=False).loss for run in (compiled, model))
        assert_same(got, want)
        assert_same(*(gradients(loss, list(compiled.parameters())) for loss in (got, want)), strides=False)
    assert [fulmen.cache_misses(function) for function in functions(compiled._backend)] == [1, 1]
