"""Products whose operands are rounded on the way in: FP8, and training in the block formats."""

import copy

import pytest
import torch
import torch.nn.functional as F
from low_precision import BF16, compiled_with, error, kernels_for_cuda, language_model, mlp, quiet
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.common_quantized import to_blocked

import fulmen
from checks import NO_GPU, assert_same, library_calls, names
from fulmen._precision import formats, library, operators
from fulmen.plugins import FP8, BlockScaledTraining

pytestmark = quiet
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(x, dtype=E4M3, dim=(0, 1), amax=None):
    largest = torch.finfo(dtype).max
    scale = (x.abs().amax(dim, keepdim=True) if amax is None else amax) / largest
    return (x * (1 / scale)).clamp(-largest, largest).to(dtype).float() * scale


def step(model, x, grad):
    y = model(x)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], grad)


def operands(rows, depth, columns, device="cpu"):
    model, x = mlp(depth, columns, device=device), torch.randn(rows, depth, device=device, requires_grad=True)
    return model, x, torch.randn(rows, columns, device=device) * 1e-6


def assert_close(got, want, most):
    assert max(error(*pair) for pair in zip(got, want, strict=True)) < most


@pytest.mark.parametrize("is_native", [False, True])
@pytest.mark.parametrize("scaling", ["current", "rowwise"])
def test_all_three_products(scaling, is_native, device, pretend):
    if device == "cuda" and is_native and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8 tensor cores")
    pretend(9 if is_native else 8, 0)
    model, x, g = operands(21, 48, 32, device)
    compiled = compiled_with(model, FP8(scaling, force=True))
    w, (down, across) = model[0].weight, (0, 1) if scaling == "rowwise" else [(0, 1)] * 2
    want = [
        rounded(x, dim=across) @ rounded(w, dim=across).T + model[0].bias,
        rounded(g, E5M2, across) @ rounded(w, dim=down),
        rounded(g, E5M2, down).T @ rounded(x, dim=down),
        g.sum(0),
    ]
    assert_close(step(compiled, x, g), want, 4e-3 if is_native else 1e-5)
    products = names(fulmen.last_traces(compiled)[-1]) + names(fulmen.last_backward_traces(compiled)[-1])
    assert products.count("scaled_mm" if is_native else "mm") == 3
    assert torch.equal(model(x), F.linear(x, w, model[0].bias))


@pytest.mark.parametrize(
    ("name", "major"), [("mxfp8", 9), ("mxfp8", 10), ("mxfp6", 10), ("mxfp4", 10), ("nvfp4", 9), ("nvfp4", 12)]
)
def test_block_formats_round_each_operand_from_its_original(name, major, pretend):
    pretend(major, 0)
    model, x, g = operands(41, 64, 96)
    compiled, w = compiled_with(model, BlockScaledTraining(name)), model[0].weight

    def product(a, b):
        return operators.rounded(a.detach(), name) @ operators.rounded(b.detach(), name).T

    is_native = major > 9 and name != "mxfp6"
    want = product(x, w) + model[0].bias, product(g, w.T), product(g.T, x.T), g.sum(0)
    assert_close(step(compiled, x, g), want, 4e-3 if is_native else 1e-5)
    traces = fulmen.last_backward_traces(compiled)
    assert names(traces[-1]).count("scaled_mm") == 2 * is_native
    assert major < 10 or all(kernels_for_cuda(traces, target) for target in ("sm_100", "sm_120"))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
@torch.no_grad()
def test_scales_reach_the_library_in_its_layout(name, pretend):
    class Watch(fulmen.Transform):
        def before_op(self, run, op, inputs):
            if op.sym.name == "scaled_mm":
                seen.extend(inputs)

    class Watching(fulmen.Plugin):
        def setup_transforms(self):
            return [Watch()]

    pretend(10, 0)
    seen, (model, x, _) = [], operands(130, 160, 160)
    compiled_with(model, name, Watching())(x)
    mine = formats.pack(x, name, formats.FORMATS[name].block)
    assert_same(seen, [mine.codes, model[0]._packed()[0], to_blocked(mine.scales), to_blocked(model[0].weight_scales)])


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "mxfp8", "nvfp4"])
def test_the_library_accepts_what_it_is_given(scaling):
    """By the checks in PyTorch's meta kernels. That for mxfp4 overlooks that a byte holds two elements."""
    kind = formats.FORMATS.get(scaling)
    with FakeTensorMode(), torch.device("cuda"):
        codes = [torch.empty(rows, 256 * (kind.bits if kind else 8) // 8, dtype=torch.uint8) for rows in (130, 32)]
        scales = [torch.empty((len(x), 1) if scaling == "rowwise" else ()) for x in codes]
        if kind:
            scales = [torch.empty(rows * 256 // kind.block, dtype=torch.uint8) for rows in (256, 128)]
        assert library.scaled_mm(*codes, *scales, scaling, not kind, BF16).shape == (130, 32)


@pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 10, reason="needs a Blackwell GPU"
)
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_blackwell_agrees_with_emulation(name, pretend):
    model, x, g = operands(200, 256, 160, "cuda")
    got = step(compiled_with(model, BlockScaledTraining(name)), x, g)
    pretend(9, 0)
    assert_close(got, step(compiled_with(model, BlockScaledTraining(name)), x, g), 1e-2)


def test_delayed_scaling_uses_earlier_steps_and_resumes(device):
    model, x, g = operands(32, 48, 32, device)
    plugin, fresh = FP8("delayed", history=3, force=True), copy.deepcopy(model)
    compiled, w = compiled_with(model, plugin), model[0].weight
    x_amax, g_amax = x.abs().max().item(), g.abs().max().item()
    for size, remembered in [(1, 1), (0.3, 1), (1.7, 1), (0.2, 1.7), (0.3, 1.7), (0.1, 1.7), (0.2, 0.3)]:
        rx, rg = rounded(x * size, amax=x_amax * remembered), rounded(g * size, E5M2, amax=g_amax * remembered)
        want = rx @ rounded(w).T + model[0].bias, rg @ rounded(w), rg.T @ rx, g.sum(0) * size
        assert_close(step(compiled, x * size, g * size), want, 4e-3)
    assert fulmen.cache_misses(compiled) == 2

    state = copy.deepcopy(compiled.state_dict())
    with torch.no_grad():
        compiled(x * 100)
    assert_same(compiled.state_dict(), state)
    resumed = compiled_with(fresh, plugin)
    resumed.load_state_dict(state)
    got, want = step(resumed, x, g), step(compiled, x, g)
    assert_close(got, want, 1e-6)
    assert device == "cuda" or all(map(torch.equal, got, want))
    assert list(compiled.original_state_dict()) == ["0.weight", "0.bias"]


@pytest.mark.parametrize("scaling", ["current", "delayed"])
def test_an_overflow_shows_and_is_forgotten(scaling):
    model, x, g = operands(32, 48, 32)
    compiled = compiled_with(model, FP8(scaling, history=3, force=True))
    want = step(compiled, x, g)
    assert not step(compiled, x, g.index_fill(0, torch.tensor(1), torch.inf))[2].isfinite().all()
    assert_close(step(compiled, x, g), want, 1e-6)
    assert not any(each.any() for each in step(compiled, x, g * 0)[1:])


def test_two_calls_before_one_backward():
    model, x, _ = operands(32, 48, 32)
    compiled = compiled_with(model, FP8("delayed", history=3, force=True))
    got, want = (torch.autograd.grad((f(x) * f(x / 2)).mean(), model[0].weight) for f in (compiled, model))
    assert_close(got, want, 0.1)


def test_explain_says_which_layers_stay(pretend):
    pretend(9, 0)
    model = mlp(1536, 1536, 24, 32, 32, 32, dtype=BF16)
    compiled = compiled_with(model, FP8(skip=["8"]))
    with torch.no_grad():
        compiled(torch.randn(8, 1536, dtype=BF16))
    assert fulmen.explain(compiled).layer_precisions == {
        "0": "left in bfloat16, because it gains only from 3840 rows on",
        "2": "left in bfloat16, because its sizes are not multiples of 16",
        "4": "left in bfloat16, because its sizes are not multiples of 16",
        "6": "left in bfloat16, because it is too small to gain",
        "8": "left in bfloat16, because it is in skip",
    }
    assert "are not multiples of 16: 2, 4" in str(fulmen.explain(compiled))


def test_the_executor_of_thunders_name_takes_large_products(pretend):
    pretend(9, 0)
    compiled = fulmen.jit(lambda x, w: F.linear(x, w), executors=["transformer_engine", "cpu_fusion"], fullgraph=True)
    x, w = torch.randn(2, 2048, 2048)
    assert 0.01 < error(compiled(x, w)[:9], x[:9] @ w.T) < 0.05
    assert fulmen.explain(compiled).layer_precisions == {"a weight of [2048, 2048]": "in FP8"}


def test_casts_fuse(pretend):
    pretend(9, 0)
    model, tokens = language_model().bfloat16().train(), torch.randint(96, (2, 16))
    compiled = compiled_with(model, FP8(force=True))
    loss = compiled(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    assert error(loss, model(tokens, labels=tokens).loss) < 0.01
    assert fulmen.explain(compiled).layer_precisions["lm_head"] == "left in bfloat16, because it is the model's head"
    forward, backward = fulmen.last_traces(compiled), fulmen.last_backward_traces(compiled)
    assert [names(traces[-1]).count("scaled_mm") for traces in (forward, backward)] == [7, 14]
    assert not {"encode_float", "transpose_codes"} & {*names(forward[-1]), *names(backward[-1])}
    assert library_calls(forward[-1]).count("linear") == 1


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_casts_compile_for_cuda(architecture, pretend):
    pretend(9, 0)
    model, x, g = operands(21, 48, 32)
    compiled = compiled_with(model, FP8(force=True))
    step(compiled, x, g)
    assert kernels_for_cuda(fulmen.last_traces(compiled), architecture)


def test_any_number_of_rows_autocast_and_transposed_weights(pretend):
    pretend(9, 0)
    model = language_model("gpt2", vocab_size=32)
    layer = model.transformer.h[0].mlp
    compiled = compiled_with(layer, FP8(force=True), "autocast")
    for rows in (16, 20, 33):
        x, g = torch.randn(rows, 64, requires_grad=True), torch.randn(rows, 64)
        got = step(compiled, x, g.bfloat16())
        assert got[0].dtype == BF16
        assert_close(got, step(layer, x, g), 0.1)
    assert fulmen.cache_misses(compiled) == 2


def test_a_whole_step_and_second_derivatives():
    model, x, g = operands(32, 48, 32)
    want = step(compiled_with(model, FP8(force=True)), x, g)
    assert_close(compiled_with(step, FP8(force=True))(model, x, g), want, 1e-6)

    def penalty(f):
        (slope,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)

    assert_close(penalty(compiled_with(model, FP8(force=True))), penalty(model), 0.1)


def test_generate_with_reduce_overhead(device):
    model, prompt = language_model().to(device), torch.randint(96, (1, 5), device=device)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got = compiled_with(model, FP8(force=True), "reduce-overhead").generate(prompt, **options)
    assert 1e-4 < error(torch.cat(got.logits), model(got.sequences).logits[0, 4:-1]) < 0.1


@NO_GPU
def test_training_replays_as_cuda_graphs():
    model, x, g = operands(64, 48, 32, "cuda")
    compiled = compiled_with(model, FP8(force=True), "reduce-overhead")
    first = step(compiled, x, g)
    for _ in range(4):
        assert_same(step(compiled, x, g), first)
    assert fulmen.explain(compiled).cuda_graph_replays > 0


def test_messages():
    with pytest.warns(RuntimeWarning, match="no FP8 matrix product on cpu, so operands are rounded"):
        compiled_with(mlp(16, 16), "fp8")
    with pytest.raises(ValueError, match="scaling must be"):
        FP8("late")
    with pytest.raises(ValueError, match="history must be"):
        FP8("delayed", history=0)
    with pytest.raises(ValueError, match="keep one"):
        compiled_with(mlp(16, 16), "fp8", BlockScaledTraining("mxfp8"))
    with pytest.raises(TypeError, match="keeps its state in"):
        compiled_with(F.linear, FP8("delayed"))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled_with(mlp(16, 16), FP8(force=True))(torch.randn(4, 32))
