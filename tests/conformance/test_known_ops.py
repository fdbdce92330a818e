"""Ops that must fuse, forward and backward, in the layouts that OpInfo's samples leave out."""

import random

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import NO_GPU, assert_same, check, gradients, library_calls, strict

aten = torch.ops.aten


def labels(x, count, *shape):
    return torch.arange(torch.Size(shape).numel(), device=x.device).reshape(shape) * 7 % count


# Functions of two tensors of shape [2, 4, 6, 8].
IN_ANY_LAYOUT = {
    "log_sigmoid": lambda x, y: F.logsigmoid(x),
    "glu": lambda x, y: F.glu(x, 1),
    "prelu": lambda x, y: F.prelu(x, y[0, :, 0, 0]),
    "celu": lambda x, y: F.celu(x, 0.5),
    "softshrink": lambda x, y: F.softshrink(x),
    "logit": lambda x, y: x.sigmoid().logit(0.2),
    "hypot": torch.hypot,
    "logaddexp2": torch.logaddexp2,
    "entr": lambda x, y: torch.special.entr(x.abs()),
    "binary_cross_entropy": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), y[0].detach()),
    "binary_cross_entropies": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), reduction="none"),
    "soft_margin": lambda x, y: F.soft_margin_loss(x, y.detach().sign(), reduction="none"),
    "segmentation_loss": lambda x, y: F.cross_entropy(x, labels(x, 4, 2, 6, 8), ignore_index=1),
    "segmentation_losses": lambda x, y: F.nll_loss(x.contiguous(), labels(x, 4, 2, 6, 8), reduction="none"),
    "slice_scatter": lambda x, y: x.slice_scatter(y[:, :, :2], 2, 1, 5, 2),
    "select_scatter": lambda x, y: x.select_scatter(y[:, 0], 1, -1),
    "diagonal_scatter": lambda x, y: x.diagonal_scatter(y[:, 0, :, :3], 5, 1, 3),
    "diag_embed": lambda x, y: torch.diag_embed(x, -1, 0, 2),
    "diagonal_copy": lambda x, y: torch.diagonal_copy(x, -1, 3, 1),
    "trace": lambda x, y: x[0, 0].trace(),
    "scatter": lambda x, y: x.scatter(3, labels(x, 8, 2, 4, 6, 2), 1.5),
    "gather": lambda x, y: x.gather(1, labels(x, 4, 2, 1, 6, 8)),
    "upsample": lambda x, y: F.interpolate(x, scale_factor=(2, 3)),
    "upsample_1d": lambda x, y: F.interpolate(x[0], size=32, mode="nearest-exact"),
    "upsample_3d": lambda x, y: F.interpolate(x[None], scale_factor=2),
    "avg_pool": lambda x, y: F.avg_pool2d(x, (3, 2)),
    "adaptive_avg_pool": lambda x, y: F.adaptive_avg_pool2d(x, (3, 2)),
    "max_pool": lambda x, y: F.max_pool2d(x.relu(), 2, return_indices=True),
}
CHANNELS_FIRST = {
    "max_pool_3d": lambda x, y: F.max_pool3d(x, 2, return_indices=True),
    "avg_pool_3d": lambda x, y: F.avg_pool3d(x, 2),
    "channel_shuffle": lambda x, y: F.channel_shuffle(x, 2),
    "diagonal": lambda x, y: (x * 2).diagonal(1, 2, 3).exp(),
    "weight_norm": lambda x, y: torch._weight_norm(x, y[:, :1, :1, :1].contiguous(), 0),
}
WITHOUT_GRADIENTS = {
    "shifts": lambda x, y: [(n << 3, n >> 2) for n in ((x * 30).char(), (x * 99).long(), (x.abs() * 60).byte())],
    "isin": lambda x, y: torch.isin((x * 3).long(), labels(x, 5, 3), invert=True),
    "aminmax": lambda x, y: (x.aminmax(dim=1), x.aminmax()),
    "threshold_backward": lambda g, x: aten.threshold_backward(g, x, 0.5),
    "gelu_backward": lambda g, x: (aten.gelu_backward(g, x), aten.gelu_backward(g, x, approximate="tanh")),
    "silu_backward": aten.silu_backward,
    "mish_backward": aten.mish_backward,
    "softplus_backward": lambda g, x: aten.softplus_backward(g, x, 2, 1),
    "hardtanh_backward": lambda g, x: aten.hardtanh_backward(g, x, -0.5, 1),
    "hardsigmoid_backward": lambda g, x: aten.hardsigmoid_backward(g, x * 3),
    "hardswish_backward": lambda g, x: aten.hardswish_backward(g, x * 3),
    "hardshrink_backward": lambda g, x, op=aten.hardshrink_backward: op(g, x, 0.3),
    "softshrink_backward": lambda g, x: aten.softshrink_backward(g, x, 0.3),
    "leaky_relu_backward": lambda g, x: aten.leaky_relu_backward(g, x, 0.2, False),
    "elu_backward": lambda g, x: aten.elu_backward(g, 0.5, 2, 3, False, x),
    "logit_backward": lambda g, x: (aten.logit_backward(g, x), aten.logit_backward(g, x, 0.1)),
    "glu_backward": lambda g, x: aten.glu_backward(g[:, :2], x, 1),
    "prelu_backward": lambda g, x: aten._prelu_kernel_backward(g, x, g[:1, :, :1, :1]),
    "log_sigmoid_backward": lambda g, x: aten.log_sigmoid_backward(g, x, aten.log_sigmoid_forward(x)[1]),
    "softmax_backward": lambda g, x: aten._softmax_backward_data(g, x.softmax(1), 1, x.dtype),
    "log_softmax_backward": lambda g, x: aten._log_softmax_backward_data(g, x.log_softmax(3), 3, x.dtype),
    "slice_backward": lambda g, x: aten.slice_backward(g, [2, 9, 6, 8], 1, 1, 8, 2),
    "select_backward": lambda g, x: aten.select_backward(g[0], [4, 3, 6, 8], 1, 2),
    "diagonal_backward": lambda g, x: aten.diagonal_backward(g[0, 0], [8, 6, 9], 1, 0, 2),
}


def check_fused(fn, device, formats, requires_grad=True):
    x, y = (torch.randn(2, 4, 6, 8, device=device).to(memory_format=format) for format in formats)
    compiled = check(fn, x.requires_grad_(requires_grad), y.requires_grad_(requires_grad))
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []
    assert not requires_grad or library_calls(fulmen.last_backward_traces(compiled)[-1]) == []


@pytest.mark.parametrize("name", [*IN_ANY_LAYOUT, *CHANNELS_FIRST])
def test_contiguous(name, device):
    check_fused((IN_ANY_LAYOUT | CHANNELS_FIRST)[name], device, [torch.contiguous_format] * 2)


@pytest.mark.parametrize("name", [*IN_ANY_LAYOUT, *WITHOUT_GRADIENTS])
def test_mixed_layouts(name, device):
    fn = (IN_ANY_LAYOUT | WITHOUT_GRADIENTS)[name]
    check_fused(fn, device, [torch.channels_last, torch.contiguous_format], name in IN_ANY_LAYOUT)


@NO_GPU
@pytest.mark.parametrize("seed", range(24))
def test_linear_interpolation(seed):
    choose = random.Random(seed).choice
    rank, dtype = choose([1, 2, 2]), choose([torch.float32, torch.bfloat16, torch.float16])
    x = torch.randn(2, choose([2, 3, 16]), *(choose([1, 5, 24]) + 3 * axis for axis in range(rank)), device="cuda")
    x = x.to(dtype, memory_format=choose([torch.channels_last, torch.preserve_format]) if rank == 2 else None)
    size = choose([{"scale_factor": 2}, {"scale_factor": 3.7}, {"size": 3}, {"size": 67}])
    options = {"mode": ["linear", "bilinear"][rank - 1], "align_corners": choose([False, True]), **size}
    compiled = check(lambda x: F.interpolate(x, **options), x.requires_grad_(dtype == torch.float32))
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


@pytest.mark.parametrize("name", ["glu", "slice_scatter", "diagonal_copy", "upsample", "avg_pool", "max_pool"])
def test_one_compilation_serves_other_sizes(name, device):
    fn = IN_ANY_LAYOUT[name]
    compiled = strict(fn, cache="symbolic values")
    is_pooling = name.endswith("pool")  # It fuses only where the windows tile the image in every call.
    for shape in [(2, 4, 6, 8), (3, 6, 6, 8) if is_pooling else (3, 6, 12, 20)]:
        args = [torch.randn(shape, device=device, requires_grad=True) for _ in range(2)]
        args = [fulmen.mark_static(x, [2, 3] if is_pooling else []) for x in args]
        got, want = compiled(*args), fn(*args)
        assert_same(got, want)
        assert_same(gradients(got, args), gradients(want, args), strides=False)
    assert (fulmen.cache_misses(compiled), library_calls(fulmen.last_traces(compiled)[-1])) == (1, [])


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_fuses_with_its_operand(mode, device):
    x = torch.randn(2, 4, 6, 8, device=device, requires_grad=True)
    compiled = check(lambda x: F.pad(x + 1, (3, 1, 0, 2, 1, 1), mode), x)
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


def test_max_pool_chooses_as_eager_does_among_ties_and_nans(device):
    values = torch.tensor([0.0, -0.0, 1.0, -torch.inf, torch.nan], device=device)
    x = torch.cartesian_prod(*[values] * 4).reshape(1, -1, 2, 2).requires_grad_()
    check(lambda x: F.max_pool2d(x, 2, return_indices=True), x)


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(3, 2, 1), (3, 1, 1), (2, 1, 0), (2, 3, 1), (1, 2, 0), ((2, 4), (2, 3), (0, 2))]
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_max_pool_with_sliding_windows(window, stride, padding, layout, device):
    x = torch.randint(3, (2, 8, 9, 12), device=device).float()
    x[0, 0, 4:7, 0] = torch.nan
    x[1, 1, :3, :3] = -torch.inf if device == "cpu" else 0  # On CUDA, eager's choice among these depends on the layout.
    x = x.contiguous(memory_format=layout).requires_grad_()
    compiled = check(lambda x: F.max_pool2d(x, window, stride, padding, return_indices=True), x)
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []
    assert library_calls(fulmen.last_backward_traces(compiled)[-1]) == []


@pytest.mark.parametrize("seed", range(12))
def test_pooling_with_any_small_window(seed, device):
    choose = random.Random(seed).choice
    rank = choose([2, 2, 2, 3])
    window, stride = ([choose([1, 2, 3] if rank == 2 else [1, 2]) for _ in range(rank)] for _ in range(2))
    options = window, stride, [choose([0, size // 2]) for size in window]
    rounds_up, counts_padding = choose([False, True]), choose([False, True])
    maximum, average = (F.max_pool2d, F.avg_pool2d) if rank == 2 else (F.max_pool3d, F.avg_pool3d)

    def fn(x):
        return maximum(x, *options, 1, rounds_up, True), average(x, *options, rounds_up, counts_padding)

    x = torch.randn(2, 3, *[choose([3, 4, 7, 10]) for _ in range(rank)], device=device)
    if rank == 2 and device == "cpu":  # On CUDA, eager's gradient of a padded average is wrong in this layout.
        x = x.contiguous(memory_format=choose([torch.contiguous_format, torch.channels_last]))
    compiled = check(fn, x.requires_grad_())
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []
    if device != "cpu" or stride[-1] == 1:
        assert library_calls(fulmen.last_backward_traces(compiled)[-1]) == []


def test_special_values(device):
    values = torch.tensor([0.0, -1.0, 1e30, 1e-30, torch.inf, -torch.inf, torch.nan], device=device)
    check(lambda x, y: (x.hypot(y), x.logaddexp2(y), torch.special.entr(x), F.logsigmoid(x)), values, values[:, None])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x, index: F.binary_cross_entropy(x * 2, x), "between 0 and 1"),
        (lambda x, index: x.scatter(1, index, 0.0), "out of bounds"),
        (lambda x, index: x.scatter_add(1, index, x[:, :1]), "out of bounds"),
    ],
)
def test_bad_values_raise(fn, message):
    with pytest.raises(RuntimeError, match=message):
        fulmen.jit(fn)(torch.ones(2, 3), torch.tensor([[0], [3]]))


def test_an_operator_may_be_looked_up_for_the_first_time_inside_compiled_code(monkeypatch):
    monkeypatch.delitem(vars(aten), "logaddexp2", raising=False)
    x = torch.randn(3)
    assert_same(strict(lambda x: torch.ops.aten.logaddexp2.default(x, x))(x), x + 1)
