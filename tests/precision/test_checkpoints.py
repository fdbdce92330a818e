import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from low_precision import compiled_with, language_model, mlp, quiet

from fulmen.plugins import FP8, Quantize
from fulmen.precision import Plan, load, save

pytestmark = quiet


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("target", ["plain", "quantized", "meta"])
@pytest.mark.parametrize(
    ("kind", "plugin"),
    [
        ("llama", Quantize("int4", group_size=32)),
        ("gpt2", Quantize("nvfp4", activations=True)),
        ("llama", Plan({"model.layers.0.mlp.up_proj": "mxfp6-e3m2", "model.layers.0.mlp.down_proj": "fp8"})),
    ],
)
@torch.no_grad()
def test_a_round_trip(kind, plugin, target, path):
    source, tokens = language_model(kind, tie_word_embeddings=True), torch.randint(96, (1, 4))
    save(compiled_with(source, plugin), path)
    with torch.device("meta" if target == "meta" else "cpu"):
        model = language_model(kind, tie_word_embeddings=True)
    load(compiled_with(model, plugin) if target == "quantized" else model, path)
    path.write_bytes(b"")
    assert torch.equal(model(tokens).logits, source(tokens).logits)
    assert list(model.state_dict()) == list(source.state_dict())
    assert model.lm_head.weight is model.get_input_embeddings().weight


@torch.no_grad()
def test_a_compiled_model_follows_a_load(path, device):
    source, x = mlp(32, 32, device=device), torch.randn(2, 32, device=device)
    save(compiled_with(source, "quantize-int8"), path)
    compiled = compiled_with(mlp(32, 32, device=device))
    compiled(x)
    load(compiled, path)
    torch.testing.assert_close(compiled(x), source(x))


def test_the_state_of_delayed_scaling(path):
    source, model = (compiled_with(mlp(32, 32), FP8("delayed")) for _ in range(2))
    source[0].fp8_gradient_amax.uniform_()
    save(source, path)
    load(model, path)
    assert torch.equal(model[0].fp8_gradient_amax, source[0].fp8_gradient_amax)


def assert_refused(model, path, message):
    before, kinds = copy.deepcopy(model.state_dict()), [type(module) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        load(model, path)
    assert [type(module) for module in model.modules()] == kinds
    assert list(model.state_dict()) == list(before)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data[:100], "is truncated"),
        (lambda data: b"", "is truncated"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum of .* is wrong"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 7'), "format version 7, and this Fulmen reads 1"),
        (lambda data: data.replace(b'\\"int4', b'\\"int5'), "is damaged: format must be"),
        (lambda data: safetensors.torch.save({"0.weight": torch.ones(1)}), "is not a checkpoint of Fulmen's"),
    ],
)
def test_a_damaged_file(damage, message, path):
    save(compiled_with(mlp(32, 32, 32), "quantize-int4"), path)
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(mlp(32, 32, 32), path, message)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mlp(32, 32, 64), r"its 2\.bias is torch\.float32\[32\], not torch\.float32\[64\]"),
        (lambda: mlp(30, 32, 32), "'0' takes 32 features there, not 30"),
        (lambda: mlp(32, 32), "no linear layer named '2'"),
        (lambda: mlp(32, 32, 32, 32), r"it lacks 4\.weight"),
        (lambda: compiled_with(mlp(32, 32, 32), "quantize-nf4"), "quantized already, as nf4"),
    ],
)
def test_a_file_of_another_model(make, message, path):
    save(compiled_with(mlp(32, 32, 32), "quantize-int4"), path)
    assert_refused(make(), path, "does not fit the model: .*" + message)


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def run_out_of_space(tensors, partial, metadata):
        partial.write_bytes(b"half")
        raise OSError("no space left")

    path.write_bytes(b"old")
    monkeypatch.setattr(safetensors.torch, "save_file", run_out_of_space)
    with pytest.raises(OSError, match="no space"):
        save(mlp(32, 32), path)
    assert [(each, each.read_bytes()) for each in path.parent.iterdir()] == [(path, b"old")]


@torch.no_grad()
def test_files_of_the_first_version_load():
    """The checkpoint has a layer in each format, and the buffer `output` that it gave for ones."""
    folder = Path(__file__).parent / "version-1"
    model = mlp(*[32] * 10)
    model.register_buffer("output", torch.zeros(1, 32))
    load(model, folder / "model.safetensors")
    torch.testing.assert_close(compiled_with(model)(torch.ones(1, 32)), model.output)
    plan = Plan.load(folder / "plan.json")
    assert len(set(plan.formats.values())) == 9
    assert all(hasattr(model.get_submodule(name), f"weight_{x.replace('-', '_')}") for name, x in plan.formats.items())
