"""Attention for short steps on a GPU. Without one, each case is still fused as if for one, and put through NVRTC."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulmen
from attentions import assert_same_nans, causal, kernels_for, left_to_library, masked, repeating
from checks import NO_GPU, assert_same, check, strict
from gpu_kernels import BF16, F16, F32, check_against_doubles, cuda_kernels, random, shifted


@pytest.fixture
def force(monkeypatch):
    return lambda template: monkeypatch.setenv("FULMEN_TEMPLATES", template)


def inputs(batch, heads, groups, queries, length, features, mask, dtype, device):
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


def assert_runs_on(kernel, compiled, device):
    if device == "cuda":
        (segment,) = fulmen.last_traces(compiled)[-1]._segments
        assert sum(f"fulmen_{kernel}(" in op.kernel_source() for op in segment.ops if op.is_fusion) == 1
        assert left_to_library(compiled) == []
    else:
        assert kernels_for(compiled, "sm_90") == [kernel]


def check_kernel(kernel, fn, q, k, *more):
    compiled = strict(fn)
    check_against_doubles(compiled, fn, q, k, *more)
    check_against_doubles(compiled, fn, q, shifted(k), *more)
    assert_runs_on(kernel, compiled, q.device.type)


@pytest.mark.parametrize(
    "case",
    [
        (1, 32, 8, 1, 108, 64, "bool", BF16),
        (2, 32, 8, 1, 1500, 128, "lowest", BF16),
        (3, 6, 2, 4, 333, 80, "by head", F16),
        (70, 6, 2, 1, 9, 8, "bool", F32),
        (1, 4, 1, 2, 700, 256, None, F16),
        (1, 3, 3, 9, 2000, 32, None, F32),
        (70, 12, 4, 1, 300, 96, "bool", BF16),
        (12, 32, 8, 1, 700, 128, "lowest", BF16),
        (24, 6, 2, 4, 333, 80, "by head", F16),
        (12, 8, 2, 6, 3000, 16, "bool", F16),
        (40, 14, 2, 1, 33, 112, "lowest", F16),
    ],
    ids=str,
)
def test_decoding(case, device, force):
    force("decode_attention")
    check_kernel("attention", repeating, *inputs(*case, device))


@pytest.mark.parametrize(
    "case",
    [(4, 8, 2, 1, 108, 64, "bool", BF16), (72, 8, 2, 1, 108, 64, "bool", BF16), (3, 4, 4, 1, 1500, 128, None, F32)],
    ids=str,
)
def test_decoding_reads_gathered_rows_in_place(case, device, force):
    def of_beams(q, k, v, mask, rows):
        index = rows[:, None, :, None].expand(k.shape)
        return repeating(q, k.gather(0, index), v.gather(0, index), mask)

    force("decode_attention")
    q, k, v, mask = inputs(*case, device)
    rows = torch.randint(len(k), (len(k), k.shape[2]), device=device)
    compiled = strict(of_beams)
    check_against_doubles(compiled, of_beams, q, k, v, mask, rows)
    assert cuda_kernels(compiled, device)[-1] == "attention"
    assert len(cuda_kernels(compiled, device)) == 2  # The other checks the rows.


@pytest.mark.parametrize(
    "case",
    [
        (1, 16, 16, 128, 128, 64, "bool", BF16),
        (2, 4, 2, 37, 301, 128, "lowest", F16),
        (3, 6, 1, 5, 3, 24, "by head", BF16),
        (1, 2, 2, 200, 77, 80, None, F16),
        (1, 2, 1, 1, 1100, 64, "bool", F16),
    ],
    ids=str,
)
def test_tiles(case, device, force):
    force("tiled_attention")
    check_kernel("tiled_attention", repeating, *inputs(*case, device))


@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (16, 16), (150, 150), (40, 90), (90, 40)])
def test_causal_tiles(queries, keys, device, force):
    force("tiled_attention")
    q, k, v, _ = inputs(2, 3, 3, queries, keys, 64, None, BF16, device)
    check_kernel("tiled_attention", lambda *qkv: causal(*qkv, scale=0.2), q, k, v)


@NO_GPU
@pytest.mark.parametrize(("template", "queries"), [("decode_attention", 1), ("tiled_attention", 20)])
def test_without_what_later_gpus_have(template, queries, force, monkeypatch):
    force(template)
    monkeypatch.setenv("FULMEN_TARGET", "sm_80")
    check_kernel(template.removeprefix("decode_"), repeating, *inputs(2, 8, 2, queries, 900, 64, "bool", F16, "cuda"))


def test_one_compilation_decodes_at_every_length(device):
    compiled = strict(repeating)
    for length in (20, 21, 3, 300, 5000):
        check_against_doubles(compiled, repeating, *inputs(2, 8, 2, 1, length, 64, "bool", BF16, device))
    assert fulmen.cache_misses(compiled) == 2
    assert_runs_on("attention", compiled, device)


@pytest.mark.parametrize(
    ("architecture", "batch", "queries", "keys", "expected"),
    [
        ("sm_75", 1, 64, 64, []),
        ("sm_80", 1, 64, 64, ["tiled_attention"]),
        ("sm_75", 1, 1, 512, ["attention"]),
        ("sm_80", 1, 1, 8192, []),
        ("sm_80", 64, 1, 2048, ["attention"]),
        ("sm_90", 1, 1, 8192, ["attention"]),
        ("sm_120", 1, 1, 8192, ["attention"]),
    ],
)
def test_the_choice_follows_the_gpu(architecture, batch, queries, keys, expected):
    compiled = strict(masked)
    compiled(*(torch.randn(batch, 4, positions, 16).half() for positions in (queries, keys, keys)))
    assert kernels_for(compiled, architecture) == expected


def test_many_long_contexts_still_decode():
    compiled = strict(masked)
    keys = torch.randn(1, 1, 4096, 128).half().expand(4, 33, -1, -1)
    compiled(torch.randn(4, 33, 1, 128).half(), keys, keys)
    assert kernels_for(compiled, "sm_90") == ["attention"]


def test_a_forced_kernel_still_refuses_what_it_cannot_do(force):
    force("decode_attention,tiled_attention")
    for fn, features, dtype in [(masked, 12, F16), (masked, 264, F16), (causal, 64, F32)]:
        compiled = strict(fn)
        compiled(*inputs(1, 2, 2, 4, 4, features, None, dtype, "cpu")[:3])
        assert kernels_for(compiled, "sm_90") == []


@NO_GPU
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("length", [40, 1000])
def test_every_key_masked(length, queries, dtype):
    q, k, v, mask = inputs(8, 4, 2, queries, length, 64, "bool", dtype, "cuda")
    mask[0] = False
    check(repeating, q, k, v, mask)


@NO_GPU
@pytest.mark.parametrize("mask", ["bool", "lowest"])
@pytest.mark.parametrize(("queries", "length"), [(1, 40), (1, 3000), (20, 200)])
def test_a_mask_hides_no_nans(queries, length, mask):
    q, k, v, mask = inputs(8, 4, 4, queries, length, 64, mask, BF16, "cuda")
    k[0, 1, -1, 5] = v[1, 2, -2, 7] = torch.nan
    v[2, 3, -3, 9] = torch.inf
    compiled = strict(masked)
    got = compiled(q, k, v, mask)
    assert left_to_library(compiled) == []
    with sdpa_kernel(SDPBackend.MATH):
        assert_same(got, want := masked(q, k, v, mask), strides=False)
    assert_same_nans(got, want)


@NO_GPU
def test_a_nan_in_a_later_value_reaches_the_queries_beside_it():
    q, k, v, _ = inputs(1, 2, 2, 64, 64, 64, None, BF16, "cuda")
    v[0, 1, 60, 3] = torch.nan
    compiled = strict(causal)
    with sdpa_kernel(SDPBackend.MATH):
        want = causal(q, k, v)
    assert_same_nans(compiled(q, k, v), want)
    assert left_to_library(compiled) == []
