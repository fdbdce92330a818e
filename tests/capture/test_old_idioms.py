"""What older programs and other libraries do, all compiled with `fullgraph=True`."""

import copy
import types
import warnings

import einops
import pytest
import torch
from torch import nn
from torch.autograd import Variable

import fulmen
from checks import assert_same, check, segment_count, strict


class Triple(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 3)
    backward = staticmethod(lambda ctx, grad: grad * 4)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, settings, change):
        ctx.settings, ctx.change = settings, change
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad) * ctx.settings.gain, None, None


SETTINGS = types.SimpleNamespace(gain=0.3)


def with_other_data(x):
    low = torch.zeros(1, dtype=torch.long)
    low.data = x.min()
    return x - low, low


PROGRAMS = {
    "Variable": lambda x: x + Variable(x * 2) * Variable(torch.ones(3), requires_grad=False),
    "a Variable that is a leaf": lambda x: (Variable(x.data, requires_grad=True).is_leaf, isinstance(x, Variable)),
    "isinstance": lambda x: [isinstance(t, kind) for t in (x, x.long(), 1) for kind in torch._tensor_classes],
    "type": lambda x: (x.type(), x.type(torch.DoubleTensor), x.type("torch.LongTensor"), x.type(x.type()) is x),
    "constructors": lambda x: x + torch.ByteTensor([1, 2, 3]) + torch.HalfTensor(3).zero_() + x.new(3).fill_(1),
    "an instance of a Function": lambda x: Triple().apply(x),
    "sizes from tensors": lambda x: (
        x.shape[torch.tensor(1)],
        torch.Size([torch.tensor(2), 1]),
        x.shape[:1],
    ),
    "objects on a ctx": lambda x: Reversal.apply(x * 2, SETTINGS, lambda grad: -grad),
    "a generator": lambda x: x + torch.randn(3, generator=torch.Generator().manual_seed(3)) + torch.randn(3),
    "offsets": lambda x: (x[1, 1:].storage_offset(), x.sin()[:, 2].storage_offset()),
    "resize_": lambda x: x.detach().min().resize_(1) + x,
    "out": lambda x: torch.exp(x.detach(), out=torch.empty(0)) * x,
    "several outs": lambda x: torch.max(x.detach(), 0, out=(x.new(), torch.LongTensor()))[0] * x,
    "data": with_other_data,
    "detach_": lambda x: (x * 2).detach_() + x,
}


@pytest.mark.filterwarnings("ignore:.*should not be instantiated")
@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name):
    check(PROGRAMS[name], torch.randn(2, 3, requires_grad=True))


def test_legacy_types_and_variables_leave_one_segment():
    def fn(x):
        return Variable(x.sin()).type(torch.FloatTensor) * isinstance(x, torch.FloatTensor)

    assert segment_count(check(fn, torch.randn(3), kernels=1)) == 1


def test_variable_checks_its_arguments():
    with pytest.raises(TypeError, match="has to be a tensor, but got list"):
        strict(lambda: Variable([1]))()
    with pytest.raises(RuntimeError, match="floating point"):
        strict(lambda x: Variable(x, requires_grad=True))(torch.arange(2))
    with pytest.warns(UserWarning, match="volatile was removed"):
        strict(lambda x: Variable(x, volatile=True))(torch.ones(2))


def test_an_input_changes_its_shape_in_place():
    def fn(x):
        doubled = x * 2
        x.unsqueeze_(0).transpose_(1, 2)
        return (doubled, x.sin()) if x.sum() > 0 else (x.cos(), x.shape)

    compiled = strict(fn)
    for sign, rows in ((1, 2), (-1, 2), (1, 3), (1, 4), (-1, 5)):
        mine, theirs = torch.full((rows, 3), 1.0 * sign), torch.full((rows, 3), 1.0 * sign)
        assert_same((compiled(mine), mine), (fn(theirs), theirs))


def test_a_refused_call_leaves_an_input_its_shape():
    x = torch.eye(2).flip(0)
    with pytest.raises(fulmen.CaptureError):
        strict(lambda x: x.t_() * eval("1"))(x)
    assert x.is_contiguous()


def test_einops_on_its_first_use():
    einops._backends._type2backend.clear()
    einops._backends._loaded_backends.clear()
    compiled, x = strict(lambda x: einops.reduce(x.sin(), "b (h d) -> d b", "max", h=2)), torch.randn(3, 4)
    for _ in range(2):
        assert_same(compiled(x), x.sin().view(3, 2, 2).amax(1).T, strides=False)


def test_a_message_names_no_private_function():
    for fn, cause in [
        (lambda x: torch._C._has_storage(x), "this line runs C code of torch"),
        (torch.from_dlpack, r"torch\.from_dlpack runs C code"),
        (
            lambda x: Reversal.apply(x, SETTINGS, lambda grad: grad * x),
            "to the `ctx` of an autograd.Function",
        ),
    ]:
        with pytest.raises(fulmen.CaptureError, match=rf"(?s){cause}.*\.py:\d+"):
            strict(fn)(torch.ones(2, requires_grad=fn is not torch.from_dlpack))


def test_a_hooks_handle_is_pytorchs():
    x = torch.ones(2, requires_grad=True)
    handle = strict(lambda x: x.register_hook(lambda grad: grad * 2))(x)
    assert type(handle) is torch.utils.hooks.RemovableHandle
    with handle:
        x.sum().backward()
    x.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_deep_copies_keep_their_layout_and_share_what_the_originals_do():
    layer = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

    def fn(x):
        whole, part = copy.deepcopy([x, x[:, ::2]])
        whole.mul_(2)
        return part, copy.deepcopy(layer)(x)

    check(fn, torch.randn(4, 3))
    assert layer[1].num_batches_tracked == 0


@pytest.mark.parametrize("options", [{}, {"norm_first": True, "activation": "gelu"}])
def test_an_encoder_layer_with_masks_is_traced(options, device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, device=device, **options).eval()
    future, padding = torch.ones(4, 4, device=device).triu(1).bool(), torch.eye(4, device=device)[1:].bool()
    with torch.no_grad():
        for masks in ((future, None), (None, padding), (future, padding)):
            assert (
                segment_count(check(lambda x, masks=masks: layer(x, *masks), torch.randn(3, 4, 8, device=device))) == 1
            )


PADDINGS = {
    "at the end": [[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 1, 1]],
    "a whole sequence": [[0, 0, 0, 1], [1, 1, 1, 1], [0, 0, 1, 1]],
    "elsewhere": [[0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 1]],
}


@pytest.mark.parametrize("mask_check", [True, False])
def test_an_encoder_gives_eagers_values_at_padded_positions(mask_check, device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), mask_check=mask_check).to(device).eval()
    nn.init.normal_(encoder.norm.bias)
    compiled, x = strict(encoder), torch.randn(3, 4, 8, device=device)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=UserWarning):
        for padding in PADDINGS.values():
            padding = torch.tensor(padding, dtype=torch.bool, device=device)
            assert_same(compiled(x, src_key_padding_mask=padding), encoder(x, src_key_padding_mask=padding))
    assert (fulmen.cache_misses(compiled), segment_count(compiled)) == (1, 1)
    assert_same(compiled(x, src_key_padding_mask=padding), encoder(x, src_key_padding_mask=padding))
    if device == "cpu":
        with torch.no_grad(), pytest.raises(RuntimeError, match="non-zero numel"):
            compiled(x, src_key_padding_mask=torch.ones_like(padding))
