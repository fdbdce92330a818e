import contextlib
import copy
from collections.abc import Mapping

import pytest
import torch
from torch.utils._pytree import tree_map_only
from zoo import ZOO

import fulmen
from checks import kernel_count, strict

pytestmark = pytest.mark.filterwarnings("ignore")


def tensors(x, path="out"):
    """Every tensor in an output, those inside transformers' caches included."""
    if isinstance(x, torch.Tensor):
        yield path, x
    elif isinstance(x, Mapping | list | tuple):
        for key, value in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from tensors(value, f"{path}.{key}")
    elif hasattr(x, "__dict__") and any(word in type(x).__name__ for word in ("Cache", "Layer")):
        yield from tensors(vars(x), path)


def step(call, model, inputs, context):
    """Outputs, gradients and buffers after one forward and backward pass."""
    model.zero_grad()
    args, kwargs = copy.deepcopy(inputs)
    torch.manual_seed(3)
    with context():
        found = dict(tensors(call(*args, **kwargs)))
    # Random cotangents, because a plain sum has no gradient through a normalisation.
    generator = torch.Generator().manual_seed(1)
    losses = [
        (t * torch.randn(t.shape, generator=generator).to(t.device)).sum()
        for path, t in sorted(found.items())
        if t.requires_grad and "past_key" not in path and "cache" not in path
    ]
    sum(losses).backward()
    found.update((f"grad.{name}", p.grad) for name, p in model.named_parameters() if p.grad is not None)
    found.update((f"buffer.{name}", buffer) for name, buffer in model.named_buffers())
    return {path: t.detach().clone() for path, t in found.items()}


def assert_agree(got, want, tolerance):
    assert got.keys() == want.keys()
    largest_gradient = max(float(t.abs().max()) for path, t in want.items() if path.startswith("grad."))
    for path, expected in want.items():
        assert (got[path].shape, got[path].dtype) == (expected.shape, expected.dtype), path
        if expected.numel():
            error = float((got[path].double() - expected.double()).abs().max())
            floor = 1e-2 * largest_gradient if path.startswith("grad.") else 1e-3
            assert error <= tolerance * (float(expected.double().abs().max()) + floor), path


def check_model(name, device, prepare, context=contextlib.nullcontext, tolerance=1e-3, dtype=torch.float32):
    model = prepare(ZOO[name]()[0]).to(device)
    reference = copy.deepcopy(model)
    compiled = strict(model)
    for _ in range(2):
        inputs = tree_map_only(
            torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), ZOO[name].inputs()
        )
        assert_agree(step(compiled, model, inputs, context), step(reference, reference, inputs, context), tolerance)
    return compiled


@pytest.mark.parametrize("name", ZOO)
def test_evaluation(name, device):
    # cuDNN differentiates recurrent layers only in training mode.
    is_recurrent = name in ("lstm", "gru")
    compiled = check_model(name, device, lambda model: model.train(is_recurrent))
    assert is_recurrent or kernel_count(compiled) > 0


@pytest.mark.parametrize("name", [name for name in ZOO if name != "wav2vec2"])
def test_training(name, device):
    # These normalise over two numbers in their last layers, which leaves nothing of a float32 result.
    dtype = torch.float64 if name in ("resnet18", "efficientnet_b0") else torch.float32
    check_model(name, device, lambda model: model.train().to(dtype), tolerance=2e-2, dtype=dtype)


def test_wav2vec2_trains_eagerly_since_it_draws_masks_with_numpy():
    model, args, kwargs = ZOO["wav2vec2"]()
    with pytest.warns(fulmen.FallbackWarning, match=r"numpy\.random"):
        assert fulmen.jit(model.train())(*args, **kwargs).loss.isfinite()


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "t5", "vit", "unet", "nn_transformer"])
def test_autocast(name, device):
    check_model(name, device, lambda model: model.eval(), lambda: torch.autocast(device, torch.bfloat16), 0.15)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_gradient_checkpointing(name, reentrant, device):
    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model.train()

    check_model(name, device, prepare)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_lora_adapter(name, device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_dropout=0.1, init_lora_weights=False)
    check_model(name, device, lambda model: peft.get_peft_model(model, config).train())
