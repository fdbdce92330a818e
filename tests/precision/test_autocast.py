import copy

import pytest
import torch
from low_precision import BF16, F16, F32, compiled_with, language_model, mlp

import fulmen
from checks import assert_same, gradients, strict
from fulmen.plugins import Autocast
from fulmen.transforms.autocast import autocast


def mixed(x, w):
    y = x @ w
    return y, y.softmax(-1), y + x, torch.nn.functional.mse_loss(y, y * 2)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_function_gets_the_dtypes_of_torch(dtype, device):
    args = [torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2)]
    with torch.autocast(device, dtype):
        want = mixed(*args)
    for fn in (autocast(mixed, dtype), strict(autocast(mixed, dtype)), compiled_with(mixed, Autocast(dtype))):
        got = fn(*args)
        assert_same(got, want, dtype=dtype)
    assert_same(gradients(got[0], args), gradients(want[0], args), dtype=dtype)


@torch.no_grad()
def test_overrides(device):
    model, x = mlp(8, 8, 8, 8, device=device), torch.randn(4, 8, device=device)
    compiled = compiled_with(model, Autocast(overrides={"2": F32, model[4]: F16}))
    with torch.autocast(device, BF16):
        hidden = model[:2](x)
    hidden = model[2:4](hidden.float())
    with torch.autocast(device, F16):
        want = model[4](hidden)
    for fn in (compiled, compiled, compiled.forward, copy.deepcopy(compiled)):
        assert_same(fn(x), want)
    assert fulmen.cache_hits(compiled) == 1
    assert model(x).dtype == F32


def test_generate(device):
    model, prompt = language_model().to(device), torch.randint(96, (1, 5), device=device)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    compiled = compiled_with(model, "autocast", "reduce-overhead")
    got = compiled.generate(prompt, **options)
    with torch.autocast(device, BF16), torch.no_grad():
        assert_same(torch.cat(got.logits), model(got.sequences).logits[0, 4:-1].float(), dtype=BF16)
    assert "bf16" in str(fulmen.last_traces(compiled)[-1])


def test_mistakes():
    with pytest.raises(ValueError, match=r"not torch\.float64"):
        autocast(mixed, torch.float64)
    with pytest.raises(ValueError, match="no module named 'head'"):
        compiled_with(mlp(8, 8), Autocast(overrides={"head": F32}))
    with pytest.raises(TypeError, match="give the module itself"):
        compiled_with(mixed, Autocast(overrides={"0": F32}))
