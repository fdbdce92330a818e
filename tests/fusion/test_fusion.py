"""What becomes one kernel, on each device and dtype."""

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

import fulmen
from checks import before_fusion, check, library_calls, names, strict
from fulmen.examine import get_fusions

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def rms_norm(x, w):
    wide = x.float()
    return w * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotary(x, w):
    first, second = x.chunk(2, -1)
    return x * w + torch.cat([-second, first], -1) * w


ONE_KERNEL = {
    "chain": lambda x, w: torch.where(x > 0, F.silu(x) * w, x.exp()) + 1,
    "views": lambda x, w: x.t()[::2].unsqueeze(0) * 2 + w[::2, None],
    "softmax": lambda x, w: (x * w).softmax(-1),
    "rms_norm": rms_norm,
    "layer_norm": lambda x, w: F.layer_norm(x + 1, w.shape, w, w),
    "rotary": rotary,
    "rows": lambda x, w: (x * w).amax(-1) + x.mean(-1),
    "columns": lambda x, w: x.abs().mean(0) * w,
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name, dtype, device):
    x, w = torch.randn(6, 96, dtype=dtype, device=device), torch.rand(96, dtype=dtype, device=device)
    if name == "rms_norm" and dtype == torch.float64:
        pytest.skip("it computes in float32")
    compiled = check(ONE_KERNEL[name], x.requires_grad_(), w, kernels=1)
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []
    assert library_calls(fulmen.last_backward_traces(compiled)[-1]) == []


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_integers(dtype, device):
    x = torch.randint(0, 100, (5, 37), dtype=dtype, device=device)
    compiled = check(lambda x: ((x * 7 + 3) // 5 % 11 ^ x).sum(-1) + (x * x).argmax(-1), x, kernels=1)
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


def test_bools(device):
    a, b = torch.rand(2, 9, 33, device=device) > 0.3
    check(lambda a, b: (a & ~b | (a + b)).all(0) ^ (a * b).any(0), a, b, kernels=1)


@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 3), (513, 1025)], ids=str)
def test_large_reductions(shape, device):
    x = torch.randn(shape, device=device, dtype=torch.float64, requires_grad=True)
    check(lambda x: (x.sum(), x.amax(0), x.logsumexp(1), x.var(0)), x)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32, torch.float64], ids=str)
def test_a_mask_that_alternates(dtype, device):
    x = torch.tensor([[3], [2]], dtype=dtype, device=device)
    assert strict(lambda x: F.pad(x[1], (1, 1)))(x).tolist() == [0, 2, 0]


def test_scratch_arrays_in_a_leaf_kernel_are_aligned(device):
    def fn(*parts):
        total = sum(parts[1:], parts[0])
        return total + (-total).sum(0) / 3

    check(fn, *torch.randn(6, 3, 4, device=device).unbind(), kernels=1)


def test_misaligned_input(device):
    f, pool = strict(lambda x: x * 2), torch.randn(70, device=device)
    for start in (0, 1, 4):
        torch.testing.assert_close(f(pool[start : start + 64]), pool[start : start + 64] * 2)
    assert fulmen.cache_misses(f) == 1


def test_cross_entropy_saves_no_wide_logits(device):
    logits = torch.randn(16, 1000, device=device, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.randint(1000, (16,), device=device).index_fill(0, torch.tensor([3], device=device), -100)
    compiled = check(lambda x, y: F.cross_entropy(x.float(), y), logits, labels)
    signature = str(fulmen.last_backward_traces(compiled)[-1]).partition("def ")[2].partition("\n\n")[0]
    assert "bf16[16, 1000]" in signature
    assert "f32[16, 1000]" not in signature


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("first", ["flash", "cudnn"])
def test_attention_follows_pytorchs_priorities(first):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    q, k, v = (torch.randn(2, n, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for n in (8, 2, 2))
    attend(q, k, v)  # PyTorch's first choice resets the priorities.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with sdpa_kernel(backends if first == "flash" else backends[::-1], set_priority=True):
        compiled = check(attend, q, k, v)
    kernel = f"_scaled_dot_product_{first}_attention"
    assert kernel in names(fulmen.last_traces(compiled)[-1])
    assert f"{kernel}_backward" in names(fulmen.last_backward_traces(compiled)[-1])


@pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_llamas_kernels_compile_for_cuda_without_a_gpu(dtype):
    config = LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=4
    )
    compiled, tokens = strict(LlamaForCausalLM(config).to(dtype)), torch.randint(256, (2, 16))
    compiled(input_ids=tokens, labels=tokens).loss.backward()
    for traces in (fulmen.last_traces(compiled), fulmen.last_backward_traces(compiled)):
        sources = [
            source for segment in before_fusion(traces)._segments for source in segment.compile_for_cuda("sm_90")
        ]
        assert len(sources) >= len(get_fusions(traces[-1])) // 2 > 0
        assert all("__global__" in source for source in sources)


def test_a_copy_back_into_the_first_layout_is_a_view(device):
    def there_and_back(x, weight):
        return (x @ weight).transpose(0, 1).contiguous().transpose(0, 1).contiguous() @ weight

    x, weight = (torch.randn(sizes, device=device, requires_grad=True) for sizes in [(5, 30, 8), (8, 8)])
    check(there_and_back, x, weight, kernels=0)


def test_a_result_that_is_copied_there_and_back_has_its_own_memory(device):
    def both(x):
        y = x + 1
        return y, y.T.contiguous().T.contiguous()

    first, second = strict(both)(torch.ones(3, 4, device=device))
    first.zero_()
    assert second.eq(2).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rows", [8, 128])
def test_large_cpu_doubles_leave_scalar_functions_to_pytorch(rows, dtype):
    def fn(x, y):
        return (x.T * 2).sin() + x.cos().T * (y / 4).tan() + (x.T.abs() + 1) ** y + 2**x.T + x.T % 0.3 + x.T.atan2(y)

    x, y = torch.randn(64, rows, dtype=dtype, requires_grad=True), torch.randn(64, dtype=dtype, requires_grad=True)
    left = set(names(fulmen.last_traces(check(fn, x, y))[-1])) & {"sin", "cos", "tan", "pow", "fmod", "atan2"}
    assert left == ({"sin", "cos", "pow", "fmod"} if (rows, dtype) == (128, torch.float64) else set())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_powers_of_integers_fuse_and_wrap_as_in_eager(dtype, device):
    def fn(x):
        return 2**x, (-1) ** x, x[:, None] ** x

    compiled = check(fn, torch.arange(-4, 40, dtype=dtype, device=device))
    assert not library_calls(fulmen.last_traces(compiled)[-1])
