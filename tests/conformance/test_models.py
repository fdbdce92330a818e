import contextlib
import copy
import random
from collections.abc import Mapping

import numpy
import pytest
import torch
from torch.utils._pytree import tree_map_only
from zoo import CHECKPOINTED, RECURRENT, ZOO

from checks import kernel_count, strict

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLED_MODELS = 4

# These normalise over two numbers in their last layers when training, which leaves nothing of a float32 result.
ILL_CONDITIONED = ("resnet18", "efficientnet_b0", "mobilenet_v3_small")

# Masks may depend on the dtype, so only these can be trained in float32 as a yardstick for autocast.
WITHOUT_DROPOUT = ("densenet", "unet", "recommender")


def pytest_generate_tests(metafunc):
    """A test of a `sampled` model gets a few of its models, or all of them under --whole-matrix."""
    if "sampled" in metafunc.fixturenames:
        names = metafunc.function.models
        if not metafunc.config.getoption("whole_matrix"):
            names = random.Random(metafunc.function.__name__).sample(names, SAMPLED_MODELS)
        metafunc.parametrize("sampled", names)


def among(names):
    def mark(test):
        test.models = list(names)
        return test

    return mark


def tensors(x, path="out"):
    """Every tensor in an output, those inside transformers' caches included."""
    if isinstance(x, torch.Tensor):
        yield path, x
    elif isinstance(x, Mapping | list | tuple):
        for key, value in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from tensors(value, f"{path}.{key}")
    elif hasattr(x, "__dict__") and any(word in type(x).__name__ for word in ("Cache", "Layer")):
        yield from tensors(vars(x), path)


def step(call, model, inputs, autocast_on=None):
    """Outputs, gradients and buffers after one forward and backward pass."""
    model.zero_grad()
    args, kwargs = copy.deepcopy(inputs)
    torch.manual_seed(3)
    numpy.random.seed(3)
    with torch.autocast(autocast_on, torch.bfloat16) if autocast_on else contextlib.nullcontext():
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


def assert_agree(got, want, tolerance, precise=None):
    """With a `precise` result, twice eager's own distance from it is allowed as well."""
    assert got.keys() == want.keys()
    largest_gradient = max(float(t.abs().max()) for path, t in want.items() if path.startswith("grad."))
    for path, expected in want.items():
        assert (got[path].shape, got[path].dtype) == (expected.shape, expected.dtype), path
        if expected.numel():
            error = float((got[path].double() - expected.double()).abs().max())
            floor = 1e-2 * largest_gradient if path.startswith("grad.") else 1e-3
            error -= 2 * float((precise[path].double() - expected.double()).abs().max()) if precise else 0
            assert error <= tolerance * (float(expected.double().abs().max()) + floor), path


def check_model(name, device, prepare, autocast=False, tolerance=1e-3, dtype=torch.float32):
    model = prepare(ZOO[name]()[0]).to(device)
    reference = copy.deepcopy(model)
    compiled = strict(model)
    for _ in range(2):
        inputs = tree_map_only(
            torch.Tensor, lambda t: t.to(device, dtype if t.is_floating_point() else None), ZOO[name].inputs()
        )
        twin = copy.deepcopy(reference) if autocast and (name in WITHOUT_DROPOUT or not model.training) else None
        precise = None if twin is None else step(twin, twin, inputs)
        want = step(reference, reference, inputs, autocast and device)
        got = step(compiled, model, inputs, autocast and device)
        assert_agree(got, want, tolerance, precise)
    return compiled


def check_training(name, device, prepare=lambda model: model, tolerance=2e-2):
    dtype = torch.float64 if name in ILL_CONDITIONED else torch.float32
    check_model(name, device, lambda model: prepare(model).train().to(dtype), tolerance=tolerance, dtype=dtype)


@pytest.mark.parametrize("name", ZOO)
def test_evaluation(name, device):
    # cuDNN differentiates recurrent layers only in training mode.
    is_recurrent = name in RECURRENT
    compiled = check_model(name, device, lambda model: model.train(is_recurrent))
    assert is_recurrent or kernel_count(compiled) > 0


@pytest.mark.parametrize("name", ZOO)
def test_training(name, device):
    check_training(name, device)


@among(name for name in ZOO if name not in RECURRENT)
def test_autocast_in_evaluation(sampled, device):
    check_model(sampled, device, lambda model: model.eval(), autocast=True, tolerance=0.05)


@among(name for name in ZOO if name not in ILL_CONDITIONED)
def test_autocast_in_training(sampled, device):
    check_model(sampled, device, lambda model: model.train(), autocast=True, tolerance=0.15)


@pytest.mark.parametrize("reentrant", [False, True])
@among(CHECKPOINTED)
def test_gradient_checkpointing(sampled, reentrant, device):
    def prepare(model):
        if not model.supports_gradient_checkpointing:
            pytest.skip("this version of transformers cannot checkpoint it")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    if (sampled, reentrant) == ("whisper", True) and pytest.importorskip("transformers").__version__.startswith("4."):
        pytest.skip("eager fails too: the encoder's output enters a reentrant region as a keyword")

    check_training(sampled, device, prepare, tolerance=1e-3)


def test_densenet_checkpoints_itself(device):
    def prepare(model):
        for layer in model.modules():
            layer.memory_efficient = True
            layer.num_batches_tracked = None  # Eager counts a recomputed batch twice.
        return model

    check_training("densenet", device, prepare)


def adaptable_layers(model):
    """The linear and convolutional layers, less those that peft cannot adapt: grouped ones, Mamba's and Whisper's."""
    return [
        name
        for name, layer in model.named_modules()
        if type(layer).__name__ in ("Linear", "FalconLinear", "Conv1D", "Conv1d", "Conv2d")
        and getattr(layer, "groups", 1) == 1
        and not name.endswith(("mixer.out_proj", "encoder.conv1", "encoder.conv2"))
    ]


@among(name for name in ZOO if name not in RECURRENT)
def test_lora_adapter(sampled, device):
    peft = pytest.importorskip("peft")

    def prepare(model):
        config = peft.LoraConfig(r=4, lora_dropout=0.1, init_lora_weights=False, target_modules=adaptable_layers(model))
        return peft.get_peft_model(model, config)

    check_training(sampled, device, prepare, tolerance=1e-3)


@among(name for name in ZOO if name not in ILL_CONDITIONED)
def test_whole_step(sampled, device):
    def whole_step(model, optimizer, args, kwargs):
        found = sorted(tensors(model(*args, **kwargs)))
        sum(t.sin().mean() for path, t in found if t.requires_grad and "past_key" not in path).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    original, seen = ZOO[sampled]()[0].train().to(device), []
    inputs = tree_map_only(torch.Tensor, lambda t: t.to(device), ZOO[sampled].inputs())
    for function in (strict(whole_step), whole_step):
        model = copy.deepcopy(original)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, foreach=True)
        for seed in range(2):
            torch.manual_seed(seed)
            numpy.random.seed(seed)
            function(model, optimizer, *copy.deepcopy(inputs))
        grads = {f"grad.{name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
        seen.append(model.state_dict() | grads)
    assert_agree(*seen, 2e-2)
