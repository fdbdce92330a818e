"""Flash attention. Without a GPU, each kind of kernel is still written for one and put through NVRTC."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulmen
from attentions import (
    assert_fused,
    causal,
    left_to_library,
    masked,
    operands,
    repeating,
    stages_for,
    stages_run,
    trace_after,
)
from checks import NO_GPU, assert_same, gradients, strict
from gpu_kernels import BF16, F16, shifted, widened

FORWARD = ["classify_tiles", "order_tasks", "forward"]
ERRORS = {BF16: 8e-3, F16: 1e-3}


@pytest.fixture
def on_wgmma(monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "flash_attention:wgmma")


def documents(q, k, v, ids):
    positions = torch.arange(q.shape[2], device=q.device)
    return repeating(q, k, v, ((ids[:, :, None] == ids[:, None]) & (positions[:, None] >= positions))[:, None])


def sloped(q, k, v, slopes):
    distances = torch.arange(k.shape[2], device=q.device) - torch.arange(q.shape[2], device=q.device)[:, None]
    return repeating(q, k, v, (slopes[:, None, None] * -distances.abs()).to(q.dtype)[None])


def filled(q, k, v, mask):
    return repeating(q, k, v, torch.where(mask, 0, torch.finfo(F16 if q.dtype == F16 else BF16).min).to(q.dtype))


def assert_near(got, want, dtype):
    for mine, exact in zip(got, want, strict=True):
        assert (mine.double() - exact).norm() <= ERRORS[dtype] * exact.norm() + 1e-4


def check_passes(fn, *args, compiled=None):
    """Compares the result and the gradients with float64's, and checks that the template gave both."""
    compiled = compiled or strict(fn)
    exact = [x.detach().requires_grad_(x.requires_grad) for x in widened(args)]
    got, want = compiled(*args), fn(*exact)
    cotangent = torch.randn_like(got)
    got = [got, *torch.autograd.grad(got, args[:3], cotangent)]
    want = [want, *torch.autograd.grad(want, exact[:3], cotangent.double())]
    assert_near(got, want, args[0].dtype)
    assert left_to_library(compiled) == []
    assert_fused(compiled)


def random_mask(rng, batch, heads, queries, keys):
    """One in which every query sees a key."""
    query, key = torch.arange(queries, device="cuda")[:, None], torch.arange(keys, device="cuda")
    sizes = (rng.choice([1, batch]), rng.choice([1, heads]))
    lengths = torch.randint(1, keys + 1, (*sizes, 1, 1), device="cuda")
    tiles = torch.rand(*sizes, queries // 128 + 1, keys // 128 + 1, device="cuda")[..., query // 128, key // 128]
    mask = rng.choice(
        [
            (key < lengths) & (key <= query),
            ((key - query).abs() < lengths // 4) & (key < lengths),
            (query // lengths == key // lengths),
            (tiles < 0.3) | ((tiles < 0.6) & (torch.rand_like(tiles) < 0.5)),
        ]
    )
    mask = mask | (~mask.any(-1, keepdim=True) & (key == query % keys))
    return rng.choice([mask, F.pad(mask, (3, 2))[..., 3:-2], mask.expand(batch, heads, queries, keys)])


def with_random_layout(rng, x):
    padded = F.pad(x.detach(), (8, rng.choice([0, 3, 8]), 1, 2))[:, :, 1:-2, 8 : 8 + x.shape[-1]]
    return rng.choice([x.detach(), x.detach().contiguous(), padded]).requires_grad_()


@NO_GPU
@pytest.mark.parametrize("seed", range(32))
def test_random_masks_lengths_and_strides(seed, path):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    batch, groups, dtype = rng.randint(1, 3), rng.randint(1, 3), rng.choice([BF16, F16])
    heads = groups * rng.choice([1, 2, 7])
    queries, keys = (rng.choice([2, 127, 128, 129, 256, rng.randint(2, 1100), rng.randint(2, 1100)]) for _ in range(2))
    features = rng.choice([8, 32, 64, 64, 72, 96, 128, 128, 136, 192, 256])
    value_features = rng.choice([features, features, 64, 128])
    qkv = operands(batch, heads, groups, queries, keys, features, dtype, value_features=value_features)
    mask = random_mask(rng, batch, heads, queries, keys)
    bias = torch.randn(mask.shape, device="cuda").to(dtype) * (torch.arange(keys, device="cuda") % 512 > 300)
    fn, mask = [(repeating, mask), (filled, mask), (repeating, bias.masked_fill(~mask, -torch.inf))][seed % 3]
    check_passes(fn, *(with_random_layout(rng, x) for x in qkv), mask)


@NO_GPU
@pytest.mark.parametrize("features", [64, 128, 256])
def test_blocks_take_many_tasks(features, path):
    check_passes(causal, *operands(5, 24, 12, 1000, 1000, features))


@NO_GPU
@pytest.mark.parametrize("fn", [documents, sloped])
def test_masks_and_biases_built_in_the_program(fn, path):
    ids = torch.randint(200, (2, 700), device="cuda").eq(0).cumsum(1)
    check_passes(
        fn, *operands(2, 4, 2, 700, 700, 64, F16), ids if fn is documents else 0.5 ** torch.arange(6, 10).cuda()
    )


@NO_GPU
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("seed", range(8))
def test_random_score_and_mask_functions(seed, path):
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    torch.compiler.reset()  # Eager's `flex_attention` fails once it has made a captured float symbolic.
    rng = random.Random(seed)
    torch.manual_seed(seed)
    queries, keys, width, cap = rng.randint(130, 900), rng.randint(130, 900), rng.randint(9, 300), rng.uniform(1, 50)
    table = torch.randn(4, keys, device="cuda")
    score_mod = [
        lambda s, b, h, i, j: torch.tanh(s / cap) * cap,
        lambda s, b, h, i, j: s * table[h, j].sigmoid() - (i - j).abs() / width,
        lambda s, b, h, i, j: torch.where(i // width == j // width, s, s / 2),
        lambda s, b, h, i, j: s + table[h, j] * (b + 1),
    ][seed % 4]
    mask_mod = rng.choice(
        [lambda b, h, i, j: (i - j).abs() < width * (h + 1), lambda b, h, i, j: (i + b) // width >= j // width]
    )
    mask = flex.create_block_mask(mask_mod, 2, 4, queries, keys, device="cuda")
    qkv = operands(2, 4, 2, queries, keys, [256, 64, 128][seed % 3], rng.choice([BF16, F16]))
    check_passes(lambda q, k, v: flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True), *qkv)


@NO_GPU
def test_the_stages_can_be_executed_as_printed(path):
    mask = torch.rand(2, 1, 200, 200, device="cuda") < 0.5
    mask[0, 0, 7] = False
    compiled = strict(masked)
    qkv = [x.detach() for x in operands(2, 2, 2, 200, 200, 64)]
    got = compiled(*qkv, mask)
    trace = trace_after(compiled, "stages of flash attention")
    given = dict(zip(["q", "k", "v", "mask"], [*qkv, mask], strict=True))
    assert_same(trace.python_callable()(*(given[x.name] for x in trace.args)), [got], strides=False)


@NO_GPU
def test_one_compilation_serves_every_length_and_mask(path):
    compiled = strict(repeating)
    for length in (300, 301, 64, 1500, 2):
        mask = random_mask(random.Random(0), 1, 1, length, length).contiguous()
        check_passes(repeating, *operands(2, 4, 2, length, length, 64), mask, compiled=compiled)
    assert fulmen.cache_misses(compiled) <= 3


@NO_GPU
def test_a_cuda_graph_follows_new_operands_and_masks(path):
    compiled = strict(documents, cuda_graphs=True)
    for size in (100, 130, 500, 40, 260, 7):
        ids = torch.arange(500, device="cuda")[None] // size
        check_passes(documents, *operands(1, 4, 2, 500, 500, 64), ids, compiled=compiled)
    assert fulmen.cache_misses(compiled) == 1


@NO_GPU
def test_operands_at_any_address(path):
    q, k, v = (x.detach().contiguous() for x in operands(1, 2, 1, 150, 150, 64))
    compiled = strict(causal)
    for keys in (k, shifted(k)):
        check_passes(causal, *(x.requires_grad_() for x in (q, keys, v)), compiled=compiled)


@NO_GPU
@pytest.mark.parametrize("backend", [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], ids=str)
@pytest.mark.parametrize("fill", [None, -torch.inf, -1e9, torch.finfo(BF16).min])
def test_queries_that_see_no_key_give_what_eager_gives(fill, backend, path):
    def attend(q, k, v, mask):
        return masked(q, k, v, mask if fill is None else torch.where(mask, q.new_zeros(()), fill))

    qkv = operands(2, 2, 2, 384, 384, 64)
    mask = torch.ones(2, 1, 384, 384, dtype=torch.bool, device="cuda").tril()
    mask[1, ..., :150] = False
    bias = torch.where(mask, 0, fill or -torch.inf).to(BF16)
    for fn, given in [(attend, mask), (masked, bias), (masked, bias.repeat(1, 2, 1, 1))]:
        with sdpa_kernel(backend):
            compiled = strict(fn)
            got, want = compiled(*qkv, given), fn(*qkv, given)
        assert_same(got, want, strides=False)
        if fill != -1e9:  # PyTorch's own gradients then lose the log-sum-exp to rounding.
            assert_near(gradients(got, qkv), widened(gradients(want, qkv)), BF16)
        assert any(name.endswith("forward") for name in stages_run(fulmen.last_traces(compiled)))


@NO_GPU
def test_skipped_tiles_hide_no_nans(path):
    qkv = [x.detach() for x in operands(3, 2, 2, 300, 600, 64)]
    qkv[1][0, 1, -1, 5] = qkv[2][1, 0, -2, 7] = qkv[0][2, 1, 200, 0] = torch.nan
    qkv = [x.requires_grad_() for x in qkv]
    mask = torch.ones(300, 600, dtype=torch.bool, device="cuda").tril()
    compiled = strict(masked)
    got = compiled(*qkv, mask)
    with sdpa_kernel(SDPBackend.MATH):
        want = masked(*qkv, mask)
    for mine, theirs in zip([got, *gradients(got, qkv)], [want, *gradients(want, qkv)], strict=True):
        assert torch.equal(mine.isnan(), theirs.isnan())
    assert left_to_library(compiled) == []


@NO_GPU
def test_deterministic_mode_repeats_its_gradients():
    qkv = operands(2, 8, 8, 2048, 2048, 64)
    mask = torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril()
    compiled = strict(masked)
    check_passes(masked, *qkv, mask, compiled=compiled)
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (gradients(compiled(*qkv, mask), qkv) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@NO_GPU
def test_packed_documents_need_no_square_tensor():
    length = 1 << 16
    qkv = operands(1, 2, 2, length, length, 64)
    ids = torch.arange(length, device="cuda")[None] // 1000
    compiled = strict(documents)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = compiled(*qkv, ids)
    got = [got, *torch.autograd.grad(got[:, :, 5000:6000].sum(), qkv)]
    assert torch.cuda.max_memory_allocated() - before < length * length // 16
    exact = [x.detach()[:, :, 5000:6000].double().requires_grad_() for x in qkv]
    want = causal(*exact)
    assert_near([x[:, :, 5000:6000] for x in got], [want, *torch.autograd.grad(want.sum(), exact)], BF16)


@pytest.mark.parametrize(("features", "dtype", "kind"), [(64, BF16, "causal"), (80, F16, "bias"), (256, BF16, "plain")])
def test_both_passes_compile(features, dtype, kind, on_wgmma):
    qkv = operands(2, 2, 2, 130, 130, features, dtype, "cpu")
    compiled = strict(causal if kind == "causal" else masked)
    compiled(*qkv, *[torch.randn(130, 130).to(dtype)] * (kind == "bias")).sum().backward()
    assert stages_for(trace_after(compiled, "removal of mutation"))[-1] == "forward"
    assert stages_for(fulmen.last_backward_traces(compiled)[0])[-3:] == ["prepare", "backward", "query_gradients"]


def test_layers_share_the_work_on_their_mask(on_wgmma):
    def layers(q, k, v, mask):
        return filled(filled(q, k, v, mask), v, k, mask)

    compiled = strict(layers)
    with torch.no_grad():
        compiled(*operands(2, 2, 2, 130, 130, 64, BF16, "cpu"), torch.rand(2, 1, 130, 130) < 0.5)
    stages = stages_for(trace_after(compiled, "removal of mutation"))
    assert [stages.count(name) for name in FORWARD] == [1, 1, 2]


@pytest.mark.parametrize(
    ("architecture", "features", "dtype"),
    [("sm_75", 64, F16), ("sm_90", 12, BF16), ("sm_90", 264, F16), ("sm_90", 64, torch.float32)],
)
def test_what_it_cannot_do_stays_with_others(architecture, features, dtype, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "flash_attention")
    compiled = strict(causal)
    with torch.no_grad():
        compiled(*operands(1, 2, 2, 130, 130, features, dtype, "cpu"))
    assert stages_for(trace_after(compiled, "removal of mutation"), architecture) == []
