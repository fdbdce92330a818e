import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fulmen
from checks import assert_same, check, gradients, names, strict
from fulmen.transforms import ConstantFolding, LORATransform, MaterializationTransform, ReplacePattern


def tiny_llama():
    config = transformers.LlamaConfig(
        hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, vocab_size=32
    )
    config.tie_word_embeddings = True
    return transformers.LlamaForCausalLM(config)


def rms_norm_by_hand(x, weight, eps: float):
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@pytest.mark.parametrize(("dtype", "cache"), [(torch.float32, "symbolic values"), (torch.bfloat16, None)])
def test_a_pattern_finds_every_norm_of_a_llama(dtype, cache, device):
    model, ids = tiny_llama().to(device, dtype), torch.randint(32, (2, 5), device=device)
    norms = ReplacePattern(rms_norm_by_hand, lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps))
    compiled = strict(model, transforms=[norms], cache=cache)
    got, want, weights = compiled(ids).logits, model(ids).logits, list(model.parameters())
    assert_same((got, gradients(got, weights)), (want, gradients(want, weights)), strides=False)
    assert norms.count == names(fulmen.last_traces(compiled)[2]).count("rms_norm") == 5


def test_a_pattern_matches_its_constants_and_its_sharing_exactly():
    def fn(x, y):
        gate = x.sigmoid()
        return x * gate + 1, gate, y.sigmoid() * y + 1, x * y.sigmoid() + 1, x * x.sigmoid() + 2

    x, y = torch.randn(2, 3), torch.randn(3)
    pattern = ReplacePattern(lambda x: x * x.sigmoid() + 1, lambda x: -x)
    want = fn(x, y)
    assert_same(strict(fn, transforms=[pattern])(x, y), (-x, want[1], -y, *want[3:]))


def test_a_pattern_does_not_match_across_no_grad():
    def fn(x):
        with torch.no_grad():
            gate = x.sigmoid()
        return x * gate

    check(fn, torch.randn(3, requires_grad=True), transforms=[ReplacePattern(lambda x: x * x.sigmoid(), F.silu)])


def test_an_operand_may_also_be_inside_the_match():
    def fn(x):
        y = x.exp()
        return y * y

    pattern = ReplacePattern(lambda a, b: a.exp() * b, lambda a, b: a + b)
    x = torch.randn(3)
    assert_same(strict(fn, transforms=[pattern])(x), x + x.exp())


def test_a_pattern_that_needs_examples_says_so():
    def pattern(x, w):
        return F.conv2d(x, w.view(2, 3, 1, 1)).relu()

    with pytest.raises(ValueError, match="example_inputs"):
        ReplacePattern(pattern, pattern)
    halved = ReplacePattern(pattern, lambda x, w: pattern(x, w) / 2, [torch.ones(1, 3, 2, 2), torch.ones(6)])
    x, w = torch.randn(2, 3, 5, 5), torch.randn(6)
    assert_same(strict(pattern, transforms=[halved])(x, w), pattern(x, w) / 2)


def test_constants_are_folded_and_random_numbers_are_not():
    def fn(x):
        table = (torch.arange(4.0) * torch.tensor([1.0, 2.0, 3.0, 4.0])).cos().cumsum(0)
        return x * table + torch.rand(4) + torch.ones(4), table

    compiled = check(fn, torch.randn(4, requires_grad=True), transforms=[ConstantFolding()])
    assert names(fulmen.last_traces(compiled)[2]) == ["mul", "rand", "add", "ones", "add", "copy"]
    x = torch.ones(4, requires_grad=True)
    compiled(x)[1].zero_()
    assert_same(compiled(x)[1], fn(x)[1])


def test_lora_starts_as_the_model_and_trains_only_adapters(device):
    model, ids = tiny_llama().to(device), torch.randint(32, (2, 5), device=device)
    original = copy.deepcopy(model)
    model.requires_grad_(False)
    lora = LORATransform(r=2, lora_alpha=4, weights=["q_proj", "layers.0.mlp.up_proj"], merged=True)
    compiled = strict(model, transforms=[lora])
    trained = [p for p in compiled.parameters() if p.requires_grad]
    assert len(trained) == 6
    assert_same(compiled(ids).logits, original(ids).logits)
    for _ in range(2):
        compiled(ids, labels=ids).loss.backward()
        torch.optim.SGD(trained, lr=10).step()
    assert not torch.allclose(compiled(ids).logits, original(ids).logits, atol=1e-3)
    original.load_state_dict(compiled.original_state_dict())
    assert_same(compiled(ids).logits, original(ids).logits)
    compiled.load_original_state_dict(original.state_dict())
    assert_same(compiled(ids).logits, original(ids).logits)


def test_lora_names_a_missing_layer_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'proj'"):
        fulmen.jit(model, transforms=[LORATransform(r=1), LORATransform(r=1, weights=["proj"])])
    assert list(model.state_dict()) == ["0.weight", "0.bias"] and model[0].weight.requires_grad
    with pytest.raises(TypeError, match="Module"):
        fulmen.jit(torch.relu, transforms=[LORATransform(r=1)])


def test_a_meta_model_gets_saved_weights_and_unsaved_buffers(device):
    original, ids = tiny_llama().to(device), torch.randint(32, (2, 5), device=device)
    with torch.device("meta"):
        model = tiny_llama()
    init = MaterializationTransform.init_from_original_state_dict(original.state_dict())
    compiled = strict(model, transforms=[LORATransform(r=2), MaterializationTransform(device, init=init)])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(compiled(ids).logits, original(ids).logits)


def test_a_meta_model_is_initialised_as_its_constructors_would():
    def make():
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))

    with torch.device("meta"):
        model, incomplete = make(), make()
        incomplete.gain = nn.Parameter(torch.ones(2))
    materialize = MaterializationTransform("cpu", init=MaterializationTransform.init_from_original_module_init())
    torch.manual_seed(0)
    fulmen.jit(model, transforms=[materialize])
    torch.manual_seed(0)
    assert_same(dict(model.state_dict()), dict(make().state_dict()))
    with pytest.raises(ValueError, match="no value to gain"):
        fulmen.jit(incomplete, transforms=[materialize])
    assert all(p.is_meta for p in incomplete.parameters())
