"""The kernels of a decoding step. Without a GPU, each case is still fused as if for one, and put through NVRTC."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import fulmen
from checks import NO_GPU, assert_same, check, names, strict
from fulmen.examine import get_fusions
from gpu_kernels import F32, cuda_kernels, random, shifted


@NO_GPU
def test_a_kernel_that_starts_early_sees_what_came_before():
    def fn(x, w, kept):
        for _ in range(8):
            w = F.linear(x, w).tanh().T * x.sign() / 16 + w.roll(1, 0) / 2
            x = F.linear(x, w).cumsum(-1).sin()
        kept.copy_(w)
        return x

    args = [random(rows, 256, dtype=F32, device="cuda", scale=0.1) for rows in (1, 256, 256)]
    compiled = strict(fn, cuda_graphs=True)
    first = strict(fn, cuda_graphs=False)(*args)
    for _ in range(20):
        args[0].copy_(args[0].clone())
        assert torch.equal(compiled(*args), first)
    assert fulmen.explain(compiled).cuda_graph_replays > 0


def by_index_copy(cache, position, x):
    cache.index_copy_(1, position, x.cos())


def by_index_put(cache, position, x):
    cache[:, position - 16] = x / x.sum(-1, keepdim=True).abs().add(1)


def by_slice(cache, position, x):
    cache[:, 3:9:2] = x * position


@pytest.mark.parametrize("update", [by_index_copy, by_index_put, by_slice])
def test_a_kernel_writes_the_cache(update, device):
    cache, x = torch.randn(2, 16, 8, device=device), torch.randn(2, 1, 8, device=device)
    position = torch.tensor([3], device=device)
    compiled = check(update, cache, position, x, kernels=1)
    assert len(names(fulmen.last_traces(compiled)[-1])) == 1

    mine, theirs = shifted(cache), cache.clone()
    before = mine._version
    compiled(mine, position + 12, x)
    update(theirs, position + 12, x)
    assert_same(mine, theirs)
    assert mine._version > before


@pytest.mark.parametrize("position", [-17, 32])
@pytest.mark.parametrize("update", [by_index_copy, by_index_put])
def test_a_bad_position_leaves_the_cache_alone(update, position):
    cache, x = torch.randn(2, 16, 8), torch.randn(2, 1, 8)
    compiled = strict(update)
    compiled(cache, torch.tensor([3]), x)
    before = cache.clone()
    with pytest.raises(IndexError):
        compiled(cache, torch.tensor([position]), x)
    assert_same(cache, before)


def test_an_inference_tensor_is_written_only_in_inference_mode(device):
    position, x = torch.tensor([3], device=device), torch.randn(2, 1, 8, device=device)
    compiled = strict(by_index_copy)
    with torch.inference_mode():
        cache = torch.zeros(2, 16, 8, device=device)
        compiled(cache, position, x)
    assert_same(cache[:, 3:4], x.cos(), strides=False)
    with pytest.raises(RuntimeError, match="inference tensor"):
        compiled(cache, position, x)


SIZES = {"vocab_size": 200, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SIZES, "intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 32}
MODELS = {"llama": GROUPED, "qwen2": GROUPED, "qwen3": GROUPED, "gemma": GROUPED, "gpt2": SIZES}


def decode(step, model, tokens, prompt_length):
    cache = transformers.StaticCache(config=model.config, max_cache_len=24)
    model(tokens[:, :prompt_length], past_key_values=cache)
    steps = tokens[:, prompt_length:].split(1, 1)
    return torch.cat([step(token.contiguous(), past_key_values=cache).logits for token in steps], 1).float()


@pytest.mark.skipif(int(transformers.__version__.split(".")[0]) < 5, reason="its caches need their positions given")
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_a_model_decodes_in_few_kernels(kind, batch, device):
    if device == "cpu" and (kind, batch) != ("llama", 1):
        pytest.skip("one model is enough for NVRTC")
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    tokens = torch.randint(200, (batch, 12), device=device)
    exact = decode(model, model, tokens, 8)
    assert_same(decode(compiled := strict(model), model, tokens, 8), exact)
    kernels = cuda_kernels(compiled, device)
    assert kernels.count("attention") == 2
    assert len(kernels) <= 2 * (6 if batch == 1 else 8) + 5
    if device == "cuda":
        assert len(get_fusions(fulmen.last_traces(compiled)[-1])) == len(names(fulmen.last_traces(compiled)[-1]))
        half = copy.deepcopy(model).bfloat16()
        mine, eager = ((decode(step, half, tokens, 8) - exact).norm() for step in (strict(half), half))
        assert mine <= 1.5 * eager
