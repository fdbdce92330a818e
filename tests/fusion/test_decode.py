"""The kernels of a decoding step. Without a GPU, each case is still fused as if for one, and put through NVRTC."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import fulmen
from checks import NO_GPU, assert_same, check, library_calls, names, strict
from fulmen.examine import get_fusions
from gpu_kernels import BF16, F16, F32, check_against_doubles, cuda_kernels, random, shifted, widened


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"),
    [
        (1, 2048, 512, BF16),
        (1, 4360, 77, F16),
        (3, 8, 1, BF16),
        (8, 776, 100, F16),
        (11, 2304, 40, BF16),
        (4, 1100, 9, F32),
    ],
    ids=str,
)
def test_linear(rows, depth, columns, dtype, device):
    x = random(rows, 1, depth, dtype=dtype, device=device)
    weight = random(columns, depth, dtype=dtype, device=device, scale=depth**-0.5)
    bias = random(columns, dtype=dtype, device=device)
    compiled = strict(lambda *args: F.linear(*args))
    check_against_doubles(compiled, F.linear, x, weight, bias)
    check_against_doubles(compiled, F.linear, shifted(x), shifted(weight), bias)
    assert cuda_kernels(compiled, device) == ["product"]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "dtype"), [(1, 768, 2304, BF16), (4, 1301, 24, F16), (2, 50, 4100, F32)], ids=str
)
def test_weights_stored_by_input(rows, depth, columns, dtype, device):
    def fn(x, weight, bias):
        return F.gelu(torch.addmm(bias, x, weight), approximate="tanh")

    x = random(rows, depth, dtype=dtype, device=device)
    weight = random(depth, columns, dtype=dtype, device=device, scale=depth**-0.5)
    compiled = strict(fn)
    check_against_doubles(compiled, fn, x, weight, random(rows, columns, dtype=dtype, device=device))
    assert cuda_kernels(compiled, device) == ["product_epilogue"]


def gated(x, w, scale):
    x = F.rms_norm(x, scale.shape, scale, 1e-5)
    return F.silu(F.linear(x, w[0])) * F.linear(x, w[1])


def siblings(x, w, scale):
    residual = x + scale
    x = F.layer_norm(residual, scale.shape)
    return residual, x, F.linear(x, w[0]), F.linear(x, w[1, :20], scale[:20]), F.linear(x, w[1, 20:])


def product_is_also_returned(x, w, scale):
    y = x @ w[0].T
    return y, y.tanh() + scale


def epilogue_reads_prologue(x, w, scale):
    x = F.layer_norm(x, scale.shape)
    return x + F.linear(x, w[0])


def consumer_permutes(x, w, scale):
    return F.linear(x, w[0]).roll(1, -1) * scale


def second_weight_comes_later(x, w, scale):
    first = F.linear(x, w[0])
    return first, F.linear(x, w[1, :9] * first.mean())


@pytest.mark.parametrize(
    ("fn", "rows", "dtype", "kernels"),
    [
        (gated, 1, BF16, ["prologue_products_epilogue"]),
        (gated, 1, F32, ["prologue_products_epilogue"]),
        (gated, 5, F16, ["bundle", "products_epilogue"]),
        (siblings, 1, F16, ["prologue_products"]),
        (product_is_also_returned, 2, F32, ["product_epilogue"]),
        (epilogue_reads_prologue, 1, F32, ["bundle", "product_epilogue"]),
        (consumer_permutes, 1, F32, ["product", "bundle"]),
        (second_weight_comes_later, 1, F32, ["product", "bundle", "bundle", "product"]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_what_joins_a_product(fn, rows, dtype, kernels, device):
    x, scale = random(rows, 520, dtype=dtype, device=device), random(520, dtype=dtype, device=device, scale=0.5)
    compiled = strict(fn)
    check_against_doubles(compiled, fn, x, random(2, 520, 520, dtype=dtype, device=device, scale=0.04), scale)
    assert cuda_kernels(compiled, device) == kernels


@pytest.mark.parametrize(("rows", "depth", "columns"), [(5, 32, 32), (1, 30, 32), (1, 20000, 2), (1, 8, 20000)])
def test_other_shapes_stay_with_cublas(rows, depth, columns, device):
    x, weight = (random(count, depth, dtype=F32, device=device, scale=0.1) for count in (rows, columns))
    assert cuda_kernels(check(lambda x, w: F.linear(x, w), x, weight), device) == []


@NO_GPU
def test_training_stays_with_cublas():
    x, weight = torch.randn(1, 32, device="cuda", requires_grad=True), torch.randn(32, 32, device="cuda")
    assert library_calls(fulmen.last_traces(check(lambda x, w: F.linear(x, w), x, weight))[-1]) == ["linear"]


def attend(q, k, v, mask):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask)


def attention_inputs(batch, heads, groups, queries, length, features, mask, dtype, device):
    q = random(batch, queries, heads, features, dtype=dtype, device=device, scale=2).transpose(1, 2)
    k, v = (random(batch, groups, length, features, dtype=dtype, device=device) for _ in range(2))
    is_open = torch.rand(batch, 1, queries, length, device=device) < 0.7
    is_open[..., length // 2 + 1 :] = False
    is_open[..., length // 2] = True
    masks = {
        None: None,
        "bool": is_open,
        "lowest": torch.where(is_open, 0, torch.finfo(dtype).min).to(dtype),
        "by head": random(1, heads, queries, length, dtype=dtype, device=device),
    }
    return q, k, v, masks[mask]


@pytest.mark.parametrize(
    "case",
    [
        (1, 32, 8, 1, 108, 64, "bool", BF16),
        (2, 32, 8, 1, 1500, 128, "lowest", BF16),
        (3, 6, 2, 4, 333, 80, "by head", F16),
        (70, 6, 2, 1, 9, 8, "bool", F32),
        (1, 4, 1, 2, 700, 256, None, F16),
        (1, 3, 3, 1, 2000, 32, None, F32),
    ],
    ids=str,
)
def test_attention(case, device):
    q, k, v, mask = attention_inputs(*case, device)
    compiled = strict(attend)
    check_against_doubles(compiled, attend, q, k, v, mask)
    check_against_doubles(compiled, attend, q, shifted(k), v, mask)
    kernels = cuda_kernels(compiled, device)
    assert kernels[-1] == "attention"
    assert kernels[:-1] in ([], ["bundle"])  # For the mask.


@pytest.mark.parametrize(
    "case",
    [
        (1, 16, 16, 128, 128, 64, "bool", BF16),
        (2, 4, 2, 37, 301, 128, "lowest", F16),
        (3, 6, 1, 5, 3, 24, "by head", BF16),
        (1, 2, 2, 200, 77, 80, None, F16),
    ],
    ids=str,
)
def test_short_attention_with_many_queries(case, device):
    q, k, v, mask = attention_inputs(*case, device)
    compiled = strict(attend)
    check_against_doubles(compiled, attend, q, k, v, mask)
    check_against_doubles(compiled, attend, q, shifted(k), v, mask)
    assert cuda_kernels(compiled, device)[-1] == "tiled_attention"


@pytest.mark.parametrize("length", [3, 16, 150])
def test_short_causal_attention(length, device):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2)

    compiled = strict(fn)
    check_against_doubles(compiled, fn, *attention_inputs(2, 3, 3, length, length, 64, None, BF16, device)[:3])
    assert cuda_kernels(compiled, device) == ["tiled_attention"]


@NO_GPU
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("length", [40, 1000])
def test_attention_with_every_key_masked(length, queries, dtype):
    q, k, v, mask = attention_inputs(2, 4, 2, queries, length, 64, "bool", dtype, "cuda")
    mask[0] = False
    check(attend, q, k, v, mask)


@NO_GPU
@pytest.mark.parametrize("mask", ["bool", "lowest"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_attention_reads_only_the_filled_part_of_a_cache(dtype, mask):
    q, k, v, _ = attention_inputs(3, 32, 8, 1, 3000, 64, None, dtype, "cuda")
    position = torch.arange(3000, device="cuda")
    compiled = strict(attend)
    for ends in ([1, 128, 129], [1025, 2999, 3000]):
        is_open = (position < torch.tensor(ends, device="cuda")[:, None]).view(3, 1, 1, 3000)
        given = is_open if mask == "bool" else torch.where(is_open, 0, torch.finfo(dtype).min).to(dtype)
        unfilled = [torch.where(is_open.mT, x, torch.nan) for x in (k, v)]
        want = attend(*widened((q, k, v)), is_open)
        assert_same(compiled(q, *unfilled, given).double(), want, strides=False, dtype=dtype)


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


def test_attention_serves_every_length(device):
    compiled = strict(attend)
    for length in (20, 21, 3, 300, 5000):
        check_against_doubles(compiled, attend, *attention_inputs(2, 8, 2, 1, length, 64, "bool", BF16, device))
    assert fulmen.cache_misses(compiled) == 2
    assert cuda_kernels(compiled, device)[-1] == "attention"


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
