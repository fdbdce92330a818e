"""Writes to packed weights, casts and `save_pretrained`. The reference is a plain model with the unpacked weights."""

import copy
import pickle

import peft
import pytest
import safetensors.torch
import torch
import transformers
from low_precision import compiled_with, kernels, language_model, mlp, quiet
from torch import nn

import fulmen
from checks import assert_same
from fulmen.precision import Plan, load, save
from fulmen.transforms import MaterializationTransform
from fulmen.transforms.quantization import BitsAndBytesLinearQuant4bit

pytestmark = quiet
TOKENS = torch.tensor([[5, 6, 7]])


def packed_and_plain(model, plugin="quantize-int4"):
    reference = copy.deepcopy(model).requires_grad_(False)
    compiled = compiled_with(model, plugin)
    reference.load_state_dict(compiled.original_state_dict())
    return compiled, reference


def packed_count(model):
    return sum(key.endswith("weight_scales") for key in model.state_dict())


def through_two_handles(layer):
    row, whole = layer.weight[1], layer.weight.data
    row.add_(1)
    whole.mul_(2)
    row.neg_()


def add_to_data(layer):
    layer.weight.data += 1e-3


def add_to_attribute(layer):
    layer.weight += 1


WRITES = {
    "method": lambda layer: layer.weight.mul_(3),
    "data +=": add_to_data,
    "+=": add_to_attribute,
    "data =": lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0)),
    "item": lambda layer: layer.weight.__setitem__((slice(2), 3), 5.0),
    "view": lambda layer: layer.weight.detach().t().chunk(2)[1].zero_(),
    "out": lambda layer: torch.add(layer.weight, 1, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2.0),
    "init": lambda layer: nn.init.constant_(layer.weight, 0.1),
    "inside a function": lambda layer: nn.functional.embedding(
        torch.tensor([1], device=layer.weight.device), layer.weight, max_norm=0.01
    ),
    "handles": through_two_handles,
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 2, requires_grad=False)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_kept_exactly(write, mode, device):
    compiled, reference = packed_and_plain(mlp(32, 32, 32, device=device))
    x = torch.randn(2, 32, device=device)
    with mode():
        compiled(x)
        for model in (compiled, reference):
            WRITES[write](model[0])
        assert torch.equal(compiled[0].weight, reference[0].weight)
        assert_same(compiled(x), reference(x))
    assert packed_count(compiled) == 1 and list(compiled[0].state_dict()) == ["weight", "bias"]


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_inside_compiled_code(write):
    compiled, reference = packed_and_plain(mlp(32, 32))
    with pytest.raises(fulmen.CaptureError):
        fulmen.jit(WRITES[write], fullgraph=True)(compiled[0])
    assert packed_count(compiled) == 1
    with pytest.warns(fulmen.FallbackWarning):
        fulmen.jit(WRITES[write])(compiled[0])
    WRITES[write](reference[0])
    assert torch.equal(compiled[0].weight, reference[0].weight)


@torch.no_grad()
def test_a_write_after_a_cut_and_to_an_argument():
    def after_a_cut(layer, x):
        row = layer.weight[0]
        if x.sum() > 0:
            row.zero_()

    compiled, reference = packed_and_plain(mlp(32, 32, 32))
    assert_same(fulmen.jit(torch.sin, fullgraph=True)(compiled[0].weight), reference[0].weight.sin())
    with pytest.warns(fulmen.FallbackWarning):
        fulmen.jit(after_a_cut)(compiled[0], torch.ones(2))
    with pytest.warns(fulmen.FallbackWarning):
        fulmen.jit(lambda weight: weight.data.zero_())(compiled[2].weight)
    assert not compiled[0].weight[0].any() and not compiled[2].weight.any()


def test_reading_leaves_a_layer_packed():
    compiled, reference = packed_and_plain(mlp(32, 32))
    layer, x = compiled[0], torch.randn(2, 32)
    layer.weight = layer.weight
    layer.weight.requires_grad_(False).clone().zero_()
    layer.weight.detach().requires_grad_()
    for twin in (copy.deepcopy(layer.weight), pickle.loads(pickle.dumps(layer.weight)), layer.weight + 0):
        assert type(twin) is torch.Tensor and torch.equal(twin, reference[0].weight)
    assert_same(torch.func.vmap(layer)(x).detach(), reference(x))
    assert_same(torch.func.grad(lambda x: layer(x).sum())(x), torch.func.grad(lambda x: reference(x).sum())(x))
    assert repr(layer.weight) == repr(reference[0].weight.data) and packed_count(compiled) == 1


def test_writes_that_cannot_be_kept_change_nothing():
    compiled, _ = packed_and_plain(mlp(32, 32))
    layer, other = compiled[0], compiled_with(mlp(32, 32), "quantize-int4")
    with pytest.raises(ValueError, match="read-only"):
        layer.weight.numpy()[0] = 0
    with pytest.raises(TypeError, match="Parameter"):
        layer.weight = torch.zeros(32, 32)
    old = layer.weight
    compiled.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="read it again"):
        old.add_(1)
    assert torch.equal(layer.weight, other[0].weight) and packed_count(compiled) == 1


def test_a_layer_can_be_unfrozen():
    compiled, reference = packed_and_plain(mlp(32, 32, 32))
    x = torch.randn(2, 32)
    for model in (compiled, reference):
        model[0].weight.requires_grad = True
        model(x).sum().backward()
    assert_same(compiled.get_parameter("0.weight").grad, reference[0].weight.grad)


def tuned(kind, **options):
    config = peft.LoraConfig(r=4, init_lora_weights=False, fan_in_fan_out=kind == "gpt2", **options)
    model = peft.get_peft_model(language_model(kind), config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 0.01  # Less than a step of 4-bit codes.
    return compiled_with(model, "quantize-nf4")


@pytest.mark.parametrize(
    ("kind", "options", "safe_merge"), [("llama", {}, False), ("gpt2", {}, True), ("llama", {"use_dora": True}, False)]
)
@torch.no_grad()
def test_merging_an_adapter_keeps_all_of_it(kind, options, safe_merge):
    model = tuned(kind, **options)
    count, want = packed_count(model), model(TOKENS).logits
    with model.disable_adapter():
        base = model(TOKENS).logits
    assert (base - want).abs().max() > 1e-3
    model.merge_adapter(safe_merge=safe_merge)
    assert_same(model(TOKENS).logits, want)
    model.unmerge_adapter()
    with model.disable_adapter():
        assert_same(model(TOKENS).logits, base)
    merged = model.merge_and_unload(safe_merge=safe_merge)
    assert_same(merged(TOKENS).logits, want)
    assert 0 < packed_count(merged) < count == packed_count(compiled_with(merged, "quantize-nf4"))


@pytest.mark.parametrize("way", ["model", "given state", "a part is packed", "merged"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_save_pretrained_writes_what_from_pretrained_reads(kind, way, tmp_path):
    model = tuned(kind).merge_and_unload() if way == "merged" else language_model(kind)
    if way != "merged":
        compiled_with(model.base_model if way == "a part is packed" else model, "quantize-int4")
    keys = list(model.state_dict())
    model.save_pretrained(tmp_path, **{"state_dict": model.state_dict()} if way == "given state" else {})
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert_same(loaded(TOKENS).logits, model(TOKENS).logits)
    assert list(model.state_dict()) == keys and packed_count(model) > 0


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.type(torch.bfloat16),
        lambda model: model.type("torch.DoubleTensor").float(),
        lambda model: model.to("cpu", torch.bfloat16),
        lambda model: model.half(),
        lambda model: model.share_memory(),
    ],
)
@pytest.mark.parametrize("plugin", ["quantize-int8", "nvfp4"])
@torch.no_grad()
def test_casts_keep_the_codes(plugin, cast):
    compiled, reference = map(cast, packed_and_plain(mlp(64, 32), plugin))
    x = torch.randn(2, 64, dtype=reference[0].weight.dtype)
    assert torch.equal(compiled[0].weight, reference[0].weight)
    assert_same(compiled(x), reference(x))
    assert "small_packed_matmul" in kernels(fulmen.last_traces(compiled)[-1])


def test_load_state_dict_packs_plain_weights_and_refuses_cast_codes():
    compiled, source = compiled_with(mlp(32, 32), "quantize-int8"), mlp(32, 32)
    assert not any(compiled.load_state_dict(source.state_dict(), strict=False))
    want = compiled_with(source, "quantize-int8")[0].weight.clone()
    with pytest.raises(RuntimeError, match=r"has been cast to torch\.float16"):
        compiled.load_state_dict({key: value.half() for key, value in compiled.state_dict().items()})
    assert torch.equal(compiled[0].weight, want)


def test_initializing_a_packed_model_from_the_meta_device():
    fill = MaterializationTransform("cpu", init=MaterializationTransform.init_from_original_module_init())
    model = fulmen.jit(mlp(64, 64, device="meta"), transforms=[BitsAndBytesLinearQuant4bit(), fill])
    assert (
        packed_count(model) == 1 and model[0].weight.abs().max() <= 64**-0.5 and model[0].weight.unique().numel() > 16
    )


def test_a_file_cannot_change_which_tensors_are_tied(tmp_path):
    def make(is_tied):
        model = mlp(4, 4, 4, 4)
        model[4].weight = model[0].weight if is_tied else model[4].weight
        return model

    path = tmp_path / "model.safetensors"
    save(make(False), path)
    with pytest.raises(ValueError, match=r"0\.weight and 4\.weight differ"):
        load(make(True), path)
    save(make(True), path)
    with safetensors.safe_open(path, "pt") as file:
        text = file.metadata()["fulmen"].replace('"4.weight": "0.weight"', '"4.weight": "2.weight"')
    safetensors.torch.save_file(safetensors.torch.load(path.read_bytes()), path, {"fulmen": text})
    with pytest.raises(ValueError, match="is damaged"):
        load(make(False), path)


def test_a_plan_that_was_edited(tmp_path):
    path = tmp_path / "plan.json"
    Plan({"0": "int8", "2": "nf4"}).save(path)
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Plan.load(path).formats == {"0": "int8", "2": "nf4"}
    for edited, message in [(text.replace('"2"', '"0"'), "'0' twice"), (text.replace('4"', '4",'), "line [67]")]:
        path.write_text(edited)
        with pytest.raises(ValueError, match=message):
            Plan.load(path)


@pytest.mark.parametrize(
    ("capability", "version", "is_native"), [((8, 9), "2.6", False), ((8, 9), "2.7", True), ((10, 0), "2.7", False)]
)
def test_rowwise_products_need_a_torch_that_has_them(capability, version, is_native, pretend, monkeypatch):
    pretend(*capability)
    model = compiled_with(mlp(32, 32), fulmen.plugins.FP8("rowwise", force=True))
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    model(torch.randn(16, 32))
    assert ("emulated" not in str(fulmen.explain(model))) == is_native


@torch.no_grad()
def test_dynamo_still_captures_a_packed_model():
    compiled, reference = packed_and_plain(mlp(32, 32))
    x = torch.randn(2, 32)
    assert_same(torch.compile(compiled._model, backend="fulmen", fullgraph=True)(x), reference(x))
