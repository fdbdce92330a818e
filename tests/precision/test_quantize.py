"""Models with packed weights. The reference is a plain model that has the unpacked ones."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
from low_precision import PRODUCTS, compiled_with, error, kernels, kernels_for_cuda, language_model, mlp, quiet
from torch import nn

import fulmen
from checks import assert_same, library_calls, names
from fulmen._precision.formats import FORMATS
from fulmen.plugins import Quantize, QuantizeInt4
from fulmen.transforms import LORATransform, MaterializationTransform
from fulmen.transforms.quantization import BitsAndBytesLinearQuant4bit

pytestmark = quiet
PLUGINS = ["quantize-int8", "quantize-int4", "quantize-nf4", "quantize-fp8", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]


def with_reference(model, *plugins):
    reference = copy.deepcopy(model)
    compiled = compiled_with(model, *plugins)
    reference.load_state_dict(compiled.original_state_dict())
    return compiled, reference


def size(model):
    return sum(x.nbytes for x in model.state_dict().values())


@pytest.mark.parametrize("name", FORMATS)
@torch.no_grad()
def test_a_product_of_few_rows_decodes_as_it_goes(name, device):
    rows, depth, columns, dtype = PRODUCTS[name]
    compiled, reference = with_reference(mlp(depth, columns, device=device, dtype=dtype), Quantize(name))
    x = torch.randn(rows, 1, depth, device=device, dtype=dtype)
    assert_same(compiled(x).double(), reference.double()(x.double()), dtype=dtype)
    traces = fulmen.last_traces(compiled)
    assert "small_packed_matmul" in kernels(traces[-1])
    assert "unpack" not in kernels(traces[-1])
    assert library_calls(traces[-1]) == []


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("architecture", ["sm_90", "sm_100", "sm_120"])
@torch.no_grad()
def test_cuda_kernels_compile(name, architecture):
    rows, depth, columns, dtype = PRODUCTS[name]
    model = mlp(depth, columns, dtype=dtype)
    compiled_with(model, Quantize(name, activations=False))
    both = fulmen.jit(lambda x: (model(x), model[0].weight), fullgraph=True, executors=["torch"])
    both(torch.randn(rows, depth, dtype=dtype))
    assert sorted(kernels_for_cuda(fulmen.last_traces(both), architecture)) == ["small_packed_matmul", "unpack"]


@torch.no_grad()
def test_many_rows_and_other_uses_unpack_the_weight(device):
    model = mlp(72, 40, device=device)
    compiled, reference = with_reference(model, QuantizeInt4(group_size=32))
    for rows in (70, 80, 90):
        x = torch.randn(rows, 72, device=device)
        assert_same(compiled(x), reference(x))
    assert kernels(fulmen.last_traces(compiled)[-1]) == ["unpack"]
    assert fulmen.cache_misses(compiled) == 2
    backwards = fulmen.jit(lambda y: y @ model[0].weight, fullgraph=True)
    assert_same(backwards(x[:1, :40]), x[:1, :40] @ reference[0].weight)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_generate_with_reduce_overhead(plugin, device):
    compiled, reference = with_reference(language_model().to(device), plugin, "reduce-overhead")
    prompt = torch.randint(96, (1, 5), device=device)
    options = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = compiled.generate(prompt, **options), reference.generate(prompt, **options)
    assert_same(got.sequences, want.sequences)
    assert_same(got.logits, want.logits, strides=False)
    step = kernels(fulmen.last_traces(compiled)[-1])
    assert sum("small_packed_matmul" in name for name in step) == (7 if device == "cpu" else 4)
    assert "unpack" not in step
    assert device == "cpu" or fulmen.explain(compiled).cuda_graph_replays > 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_decoding_on_a_gpu_keeps_its_fusions(kind):
    def step_kernels(*plugins):
        model = language_model(kind)
        compiled_with(model, *plugins)
        step = fulmen.jit(model, fullgraph=True)
        step(torch.tensor([[3]]), use_cache=False)
        return kernels_for_cuda(fulmen.last_traces(step))

    packed = step_kernels("quantize-int4")
    assert sum("packed" in name for name in packed) == 4
    assert [name.replace("packed_", "") for name in packed] == step_kernels()


def test_the_originals_are_released():
    model = language_model(hidden_size=256, intermediate_size=256)
    layer = model.model.layers[0]
    before, weight = size(layer), weakref.ref(layer.mlp.up_proj.weight)
    gc.disable()
    try:
        compiled_with(model, "quantize-int4")
        assert weight() is None
    finally:
        gc.enable()
    assert size(layer) < before * 4.4 / 32
    assert type(model.lm_head) is nn.Linear


@torch.no_grad()
def test_transposed_weights_tied_heads_and_layers_that_are_never_called():
    gpt2, tokens = language_model("gpt2"), torch.randint(96, (1, 4))
    compiled, reference = with_reference(gpt2, Quantize("int8", skip=[]))
    assert_same(compiled(tokens).logits, reference(tokens).logits)
    assert gpt2.lm_head.weight is gpt2.transformer.wte.weight
    assert kernels(fulmen.last_traces(compiled)[-1]).count("small_packed_matmul") == 4

    encoder, x = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval(), torch.randn(1, 3, 32)
    compiled, reference = with_reference(encoder, "quantize-int8")
    assert_same(compiled(x), reference(x), strides=False)


@pytest.mark.parametrize("first", ["adapters", "quantization"])
def test_qlora(first, device):
    transforms = [LORATransform(r=2), BitsAndBytesLinearQuant4bit()][:: 1 if first == "adapters" else -1]
    model = mlp(64, 96, 32, device=device)
    compiled = fulmen.jit(model, transforms=transforms, fullgraph=True)
    nn.init.normal_(model[0].lora_b)
    x = torch.randn(8, 64, device=device, requires_grad=True)
    inputs = [x, *model.parameters()]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        loss = compiled(x).square().sum()
    assert_same(torch.autograd.grad(loss, inputs), torch.autograd.grad(model(x).square().sum(), inputs), strides=False)
    assert not any(x.is_floating_point() and x.numel() >= 32 * 96 for x in saved)
    assert kernels(fulmen.last_backward_traces(compiled)[-1]).count("unpack") == 2


def test_the_adapters_of_peft_stay_trainable():
    model = peft.get_peft_model(language_model(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    trainable = [x for x in model.parameters() if x.requires_grad]
    compiled, tokens = compiled_with(model, "quantize-nf4"), torch.randint(96, (1, 6))
    compiled(input_ids=tokens, labels=tokens).loss.backward()
    assert all(x.grad is not None for x in trainable)
    assert sum(key.endswith("weight_nf4") for key in model.state_dict()) == 7


@torch.no_grad()
def test_from_the_meta_device():
    source, x = mlp(64, 96, 32), torch.randn(2, 64)
    load = MaterializationTransform(
        "cpu", init=MaterializationTransform.init_from_original_state_dict(source.state_dict())
    )
    loaded = fulmen.jit(mlp(64, 96, 32, device="meta"), transforms=[BitsAndBytesLinearQuant4bit(), load])
    assert torch.equal(loaded(x), compiled_with(source, "quantize-nf4")(x))


def test_a_layer_at_a_time_to_a_device(device):
    model = mlp(1024, 1024, 1024, 1024, 1024, 1024, 1024, 1024, 1024)
    compiled = compiled_with(model, QuantizeInt4(device="meta" if device == "cpu" else device))
    assert {x.device.type for x in compiled.state_dict().values()} == {"meta" if device == "cpu" else device}


@torch.no_grad()
def test_casts_copies_and_autocast():
    model, x = mlp(64, 96), torch.randn(2, 64)
    compiled = compiled_with(model, "quantize-int8")
    want, scales = compiled(x), model[0].weight_scales.clone()
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert torch.equal(twin(x), want)
    with torch.autocast("cpu"):
        assert_same(compiled(x), want.bfloat16())
    assert "unpack" not in kernels(fulmen.last_traces(compiled)[-1])
    assert_same(compiled.bfloat16()(x.bfloat16()), want.bfloat16())
    assert torch.equal(model[0].weight_scales, scales)


@torch.no_grad()
def test_printed_traces_run():
    model, x = mlp(64, 96), torch.randn(2, 64)
    compiled = compiled_with(model, "quantize-nf4")
    want = compiled(x)
    tensors = {(tuple(each.shape), each.dtype): each for each in (x, *model.buffers(), *model.parameters())}
    for trace in fulmen.last_traces(compiled):
        assert_same(trace.python_callable()(*(tensors[tuple(arg.shape), arg.dtype] for arg in trace.args)), want)


@pytest.mark.parametrize("name", ["fp8", "mxfp6", "nvfp4"])
def test_rounded_activations(name, device):
    model, x = mlp(72, 48, device=device), torch.randn(20, 72, device=device, requires_grad=True)
    compiled, reference = with_reference(model, Quantize(name, activations=True))
    got = compiled(x)
    assert error(got, model(x)) < 1e-5
    assert 0.005 < error(got, reference(x)) < 0.15
    assert_same(torch.autograd.grad(got.sum(), x), torch.autograd.grad(reference(x).sum(), x))


@pytest.mark.parametrize(
    ("name", "capability", "is_native"),
    [
        ("mxfp8", (10, 0), True),
        ("nvfp4", (12, 0), True),
        ("mxfp4", (10, 0), True),
        ("mxfp4", (12, 0), False),
        ("mxfp6", (10, 0), False),
        ("mxfp8", (9, 0), False),
    ],
)
@torch.no_grad()
def test_blackwell_multiplies_blocks(name, capability, is_native, pretend):
    pretend(*capability)
    model, x = mlp(160, 160), torch.randn(130, 160)
    compiled = compiled_with(model, name)
    assert error(compiled(x), model(x)) < 4e-3
    traces = fulmen.last_traces(compiled)
    assert ("scaled_mm" in names(traces[-1])) == is_native
    assert ("unpack" in kernels_for_cuda(traces, "sm_{}{}".format(*capability))) != is_native
    if is_native:
        decoding = compiled_with(model)
        decoding(x[:1])
        assert kernels(fulmen.last_traces(decoding)[-1]) == ["small_packed_matmul"]


def test_a_device_without_the_format_is_told_what_runs():
    with pytest.warns(RuntimeWarning, match="no nvfp4 matrix product on cpu, so weights are decoded"):
        compiled_with(mlp(32, 32), "nvfp4")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantize("int3"), "format must be one of 'int8'"),
        (lambda: QuantizeInt4(group_size=48), "power of two"),
        (lambda: Quantize("mxfp4", group_size=64), "no group_size"),
        (lambda: Quantize("int4", activations=True), "weights only"),
        (lambda: Quantize("int4", skip="0"), "must be a list"),
        (lambda: Quantize("int4", skip=["head"]), "no module named 'head'"),
        (lambda: Quantize("int4", skip=["*"]), "no linear layer"),
        (lambda: "quantize-int8", "the weight of '2' has a NaN"),
    ],
)
def test_mistakes_leave_the_model_alone(make, message):
    model = mlp(32, 32, 32)
    model[2].weight.data[3, 4] = torch.nan
    before = dict(model.named_parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        compiled_with(model, make())
    assert [id(x) for x in model.parameters()] == [id(x) for x in before.values()]
    assert type(model[0]) is nn.Linear


def test_quantizing_again():
    model = mlp(32, 32)
    compiled_with(model, "quantize-int8")
    compiled_with(model, "quantize-int8")
    with pytest.raises(ValueError, match="quantized already"):
        compiled_with(model, "quantize-fp8")
    with pytest.raises(RuntimeError, match="weight_fp8"):
        model.load_state_dict(compiled_with(mlp(32, 32), "quantize-fp8").state_dict())
    with pytest.raises(TypeError, match=r"only a torch\.nn\.Module"):
        compiled_with(torch.relu, "quantize-int8")
