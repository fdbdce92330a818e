"""Convolutions run with their channels last, and nothing that the program can see shows it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from checks import assert_same, gradients, library_calls, strict


def dtype_for(device):
    """One in which the device gains."""
    return torch.float32 if device == "cpu" else torch.float16


def convolutions(trace):
    return [line for line in trace.bound_symbols if line.sym.name in ("convolution", "convolution_backward")]


def has_channels_last(proxy):
    return proxy.stride(1) == 1


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second = nn.Conv2d(4, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.norm, self.batch_norm, self.mix = nn.GroupNorm(2, 8), nn.BatchNorm2d(8), nn.Linear(8, 8)
        self.between = between
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)

    def forward(self, x):
        return self.second(self.between(self, self.first(x)))


def over_tokens(self, x):
    tokens = self.mix(F.layer_norm(x.view(*x.shape[:2], -1).transpose(1, 2), (8,)))
    return tokens.transpose(1, 2).reshape(x.shape).contiguous() + x


def in_place(self, x):
    x[:, :2] *= 2
    return x.relu_()


BETWEEN = {
    "activation": lambda self, x: F.silu(x),
    "group norm": lambda self, x: F.gelu(self.norm(x)),
    "batch norm": lambda self, x: self.batch_norm(x).tanh(),
    "instance norm": lambda self, x: F.instance_norm(x),
    "cat": lambda self, x: torch.cat([x[:, 3:], x[:, :3].sin()], 1),
    "pad": lambda self, x: F.pad(F.pad(x, (1, 0, 0, 1)), (1, 1, 2, 0), "reflect"),
    "nearest": lambda self, x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda self, x: F.interpolate(x, scale_factor=1.5, mode="bilinear"),
    "pool": lambda self, x: F.avg_pool2d(x, 2) + F.avg_pool2d(x, 5, 2, 2)[..., : x.size(2) // 2, : x.size(3) // 2],
    "gate": lambda self, x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "softmax": lambda self, x: x.softmax(1),
    "shuffle": lambda self, x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2).flip(2),
    "tokens": over_tokens,
    "opaque": lambda self, x: x.cumsum(3) / 8,
    "no gradient": lambda self, x: x * x.detach().cos(),
    "in place": in_place,
}


def compare(model, compiled, reference, x):
    got, want = compiled(x), reference(x)
    assert_same(got, want)
    mine, theirs = gradients(got, [x, *model.parameters()]), gradients(want, [x, *reference.parameters()])
    for a, b in zip(mine, theirs, strict=True):
        assert (a is None) == (b is None)
        if b is not None:  # The bias before a norm has a gradient of nearly zero.
            assert (a - b).float().norm() <= (1e-4 if b.dtype == torch.float32 else 2e-2) * (b.float().norm() + 4)
    assert_same(list(model.buffers()), list(reference.buffers()))


@pytest.mark.parametrize("name", BETWEEN)
def test_the_layout_holds_between_two_convolutions(name, device):
    model = Block(BETWEEN[name]).to(device, dtype_for(device))
    compiled, reference = strict(model), copy.deepcopy(model)
    for size in ((2, 4, 8, 12), (3, 4, 12, 16), (5, 4, 16, 8)):  # Symbolic from the second on.
        compare(model, compiled, reference, torch.randn(size, device=device, dtype=dtype_for(device)).requires_grad_())
        forward, backward = fulmen.last_traces(compiled)[-1], fulmen.last_backward_traces(compiled)[-1]
        calls = convolutions(forward) + convolutions(backward)
        assert len(calls) == 4 and all(has_channels_last(x) for call in calls for x in call.args[:2])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [(2, 12, 5, 7), (2, 8, 70, 90), (1, 4, 3, 40, 50)])
def test_group_norm_fuses_at_any_size_and_layout(size, layout, device):
    if len(size) == 5 and layout == torch.channels_last:
        layout = torch.channels_last_3d
    model = nn.Sequential(nn.GroupNorm(2, size[1]), nn.SiLU()).to(device)
    nn.init.normal_(model[0].weight)
    x = (torch.randn(size, device=device) + 100).contiguous(memory_format=layout).requires_grad_()
    compiled = strict(model)
    got, want = compiled(x), copy.deepcopy(model).double()(exact := x.detach().double().requires_grad_())
    assert got.stride() == model(x).stride()
    torch.testing.assert_close(got.double(), want, atol=2e-4, rtol=2e-4)
    torch.testing.assert_close(gradients(got, x)[0].double(), gradients(want, exact)[0], atol=2e-4, rtol=2e-4)
    for traces in (fulmen.last_traces, fulmen.last_backward_traces):
        assert not library_calls(traces(compiled)[-1])


def test_a_returned_feature_map_has_eagers_strides_and_gradient(device):
    first, second = (nn.Conv2d(4, 4, 3, groups=groups).to(device, dtype_for(device)) for groups in (1, 4))

    def features_and_score(x):
        features = first(x).relu()
        return features, features[:, 1:].transpose(2, 3), second(features).mean()

    x = torch.randn(2, 4, 9, 9, device=device, dtype=dtype_for(device))
    results = strict(features_and_score)(x), features_and_score(x)
    assert_same(*results)
    assert_same(*(torch.autograd.grad(score, [features, first.weight]) for features, _, score in results))


def test_changes_to_a_weight_are_followed(device):
    model = Block(BETWEEN["activation"]).to(device, dtype_for(device)).requires_grad_(False)
    compiled, x = strict(model), torch.randn(2, 4, 8, 8, device=device, dtype=dtype_for(device))
    for _ in range(5):
        model.first.weight.data.normal_(std=0.1)
        assert_same(compiled(x), model(x))
    assert model.first.weight.is_contiguous()


def random_convolution(chance, rank, channels):
    groups = chance.choice([1, 2, channels])
    kind = getattr(nn, f"{chance.choice(['Conv', 'Conv', 'ConvTranspose'])}{rank}d")
    options = {"stride": chance.randint(1, 2), "padding": chance.randint(0, 1), "bias": chance.random() < 0.7}
    return kind(channels, channels, chance.choice([1, 2]), groups=groups, **options)


@pytest.mark.parametrize("seed", range(12))
def test_random_stacks_agree_with_eager(seed, device):
    chance = random.Random(seed)
    rank, channels = chance.choice([1, 2, 2, 2, 3]), chance.choice([2, 4, 8])
    layers = [each for _ in range(3) for each in (random_convolution(chance, rank, channels), nn.Tanh())]
    model = nn.Sequential(*layers[: chance.randint(5, 6)]).to(device, dtype_for(device))
    x = torch.randn(chance.randint(1, 2), channels, *(chance.randint(12, 16) for _ in range(rank)))
    x = x.to(device, dtype_for(device))
    x = x.transpose(1, -1).contiguous().transpose(1, -1) if chance.random() < 0.3 else x
    compare(model, strict(model), copy.deepcopy(model), x.requires_grad_())


def test_the_kernel_after_a_convolution_adds_its_bias(device):
    model = Block(BETWEEN["activation"]).to(device, dtype_for(device))
    compiled = strict(model)
    compiled(torch.randn(2, 4, 8, 8, device=device, dtype=dtype_for(device)))
    biases = [call.args[2] for call in convolutions(fulmen.last_traces(compiled)[-1])]
    assert [bias is None for bias in biases] == [device == "cuda"] * 2  # The CPU's convolutions add it themselves.


@torch.no_grad()
def test_the_trace_of_every_pass_can_be_executed(device):
    dtype = dtype_for(device)
    tensors = {
        name: torch.randn(sizes, device=device, dtype=dtype)
        for name, sizes in {"x": (2, 8, 6, 6), "first": (8, 1, 3, 3), "second": (8, 1, 3, 3)}.items()
    }

    def fn(x, first, second):
        return F.conv2d(F.group_norm(F.conv2d(x, first, groups=8), 2), second, groups=8)

    compiled = strict(fn)
    want = compiled(**tensors)
    for trace in fulmen.last_traces(compiled):
        (got,) = trace.python_callable()(*(tensors[arg.name] for arg in trace.args))
        torch.testing.assert_close(got, want, rtol=2e-2, atol=2e-2)
