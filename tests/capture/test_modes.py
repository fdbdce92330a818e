"""Settings and modes around a compiled call, and inside it."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fulmen
from checks import assert_same, check, library_calls, strict


def test_autocast_inside(device):
    def fn(x, w, labels):
        with torch.autocast(device, torch.bfloat16):
            logits = x @ w
            with torch.autocast(device, enabled=False):
                exact = x @ w
            return logits, exact, F.cross_entropy(logits, labels)

    args = torch.randn(4, 8, device=device), torch.randn(8, 5, device=device), torch.arange(4, device=device)
    assert_same(strict(fn)(*args), fn(*args), dtype=torch.bfloat16)
    assert not torch.is_autocast_enabled(device)


def test_default_dtype_and_device(device):
    f = strict(lambda: torch.ones(2) / 3)
    assert f().dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device(device):
            assert (f().dtype, f().device.type) == (torch.float64, device)
    finally:
        torch.set_default_dtype(torch.float32)


def test_grad_mode_left_changed():
    f = strict(lambda: torch.set_grad_enabled(False) and None)
    for _ in range(2):
        with torch.enable_grad():
            f()
            assert not torch.is_grad_enabled()


def test_attention_backend_chosen_inside(device):
    def fn(q):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(q, q, q)

    compiled = check(fn, torch.randn(1, 2, 8, 16, device=device, requires_grad=True))
    assert library_calls(fulmen.last_traces(compiled)[-1]) == ["bmm", "bmm"]
    assert torch.backends.cuda.flash_sdp_enabled()


def test_kernel_settings_hold_while_their_ops_run():
    @torch.library.custom_op("fulmen_tests::cudnn_flag", mutates_args=())
    def cudnn_flag(x: torch.Tensor) -> torch.Tensor:
        return x + torch.backends.cudnn.enabled

    cudnn_flag.register_fake(torch.empty_like)

    def fn(x):
        before = cudnn_flag(x)
        with torch.backends.cudnn.flags(enabled=False):
            inside = cudnn_flag(x)
        return before, inside, cudnn_flag(x)

    assert [out.item() for out in check(fn, torch.zeros(1))(torch.zeros(1))] == [1, 0, 1]


def test_dispatch_modes_see_eager_ops():
    with FlopCounterMode(display=False) as counter, pytest.warns(fulmen.FallbackWarning, match="TorchDispatchMode"):
        fulmen.jit(lambda x: x @ x)(torch.ones(2, 2))
    assert counter.get_total_flops() == 16


def test_function_transforms_fall_back():
    with pytest.warns(fulmen.FallbackWarning, match="torch.func"):
        assert torch.func.grad(fulmen.jit(lambda x: x * x))(torch.tensor(3.0)) == 6


@pytest.mark.filterwarnings("ignore:.*prototype stage")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
        lambda: torch.ones(2, device="meta"),
    ],
)
def test_unusual_tensors_fall_back(make):
    f = fulmen.jit(lambda x: x * 2)
    f(torch.eye(2))
    with pytest.warns(fulmen.FallbackWarning):
        got = f(make())
    assert (type(got), str(got).partition("j")[0]) == (type(make() * 2), str(make() * 2).partition("j")[0])


def test_print_shows_values_as_they_were(capsys):
    def fn(x):
        print("before", x)
        x.add_(1)
        print("after", x * 2)

    f, x = strict(fn), torch.zeros(1)
    f(x), f(x)
    assert capsys.readouterr().out.split("\n")[2:4] == ["before tensor([1.])", "after tensor([4.])"]


def test_scripted_and_torch_compiled_callees_are_inlined():
    def double(x):
        return x * 2

    script = getattr(torch.jit, "script", None) or torch.jit._script.script
    callees = script(double), torch.compile(double), torch.compiler.disable(double)
    compiled, x = strict(lambda x: sum(callee(x) for callee in callees)), torch.ones(2)
    assert compiled(x).tolist() == [6, 6]
    assert len(fulmen.last_traces(compiled)[-1].bound_symbols) == 1


def test_vmap_inside(device):
    def fn(x, w):
        return torch.vmap(torch.vmap(lambda a, b: (a * b).sum().tanh(), (0, None)), (None, 0))(x, w)

    check(fn, *(torch.randn(n, 4, device=device, requires_grad=True) for n in (3, 5)), kernels=1)


def test_indexing_by_examples_as_transformers_does_for_masks(device):
    pytest.importorskip("torch", "2.6")
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    def fn(mask, rows, columns, scale=None):
        with TransformGetItemToIndex():
            picked = torch.vmap(torch.vmap(lambda i, j: mask[i, j] & (j <= i), (None, 0)), (0, None))(rows, columns)
            return picked if scale is None else picked * scale.item()

    args = torch.rand(3, 4, device=device) > 0.3, torch.arange(3, device=device), torch.arange(4, device=device)
    check(fn, *args, kernels=1)
    with pytest.warns(fulmen.FallbackWarning, match="needs real tensors"):
        assert torch.equal(fulmen.jit(fn)(*args, torch.tensor(3)), fn(*args) * 3)
    assert torch._C._len_torch_function_stack() == 0
