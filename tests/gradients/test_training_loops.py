"""Compiled training over many steps, and inside other people's loops."""

import copy
import gc
import statistics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulmen
from allocations import peak_bytes
from checks import assert_same, strict
from examples.text import VOCABULARY, windows


@pytest.fixture(autouse=True)
def one_thread():
    """Thousands of tiny ops crawl when their threads wait for a busy core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


class TinyTransformer(nn.Module):
    def __init__(self, width=32, length=16):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(length, width))
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1]) + self.positions
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return F.cross_entropy(self.head(x + self.mlp(x)).flatten(0, 1), tokens[:, 1:].flatten())


def step(model, optimizer, tokens):
    loss = model(tokens)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


WAYS = {
    "whole step": lambda model: (strict(step), model),
    "model only": lambda model: (step, strict(model)),
}


def loss_curve(way, seed, device):
    """The mean loss of each 20 steps."""
    torch.manual_seed(seed)
    model = TinyTransformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    function, module = way(model)
    losses = [function(module, optimizer, batch).item() for batch in windows(200 * 8, 17, seed).to(device).split(8)]
    return [statistics.fmean(losses[start : start + 20]) for start in range(0, 200, 20)]


def test_the_loss_curve_on_real_text_stays_within_eagers_spread(device):
    eager = [loss_curve(lambda model: (step, model), seed, device) for seed in range(3)]
    assert eager[0][-1] < 0.6 * eager[0][0]
    for way in WAYS.values():
        for mine, theirs in zip(loss_curve(way, 0, device), zip(*eager, strict=True), strict=True):
            assert abs(mine - theirs[0]) < 0.1 * (max(theirs) - min(theirs))


def live_memory():
    gc.collect()
    objects = gc.get_objects()
    storages = (x.untyped_storage() for x in objects if type(x) is torch.Tensor and x.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()), len(objects)


@pytest.mark.parametrize("way", WAYS)
def test_memory_is_flat_over_a_thousand_steps(device, way):
    model = TinyTransformer().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    function, module = WAYS[way](model)
    tokens = windows(8, 17).to(device)
    total = 0

    def train(steps):
        nonlocal total
        for _ in range(steps):
            optimizer.param_groups[0]["lr"] *= 0.999
            total = total + function(module, optimizer, tokens).detach()

    measures = []
    for steps in (10, 1000):
        train(steps)
        measures.append((peak_bytes(lambda: train(1), device), *live_memory()))
    (peak, tensors, objects), (later_peak, later_tensors, later_objects) = measures
    assert later_peak <= peak and later_tensors <= tensors and later_objects < objects + 500


class ScarceMemory:
    """An operator whose forward or backward runs out of memory on request, in eager too."""

    fails_in = None


@torch.library.custom_op("fulmen_tests::allocating", mutates_args=())
def allocating(x: torch.Tensor, phase: str) -> torch.Tensor:
    if ScarceMemory.fails_in == phase:
        raise torch.OutOfMemoryError("out of memory")
    return x.clone()


allocating.register_fake(lambda x, phase: torch.empty_like(x))
allocating.register_autograd(lambda ctx, grad: (allocating(grad, "backward"), None))


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("way", WAYS)
def test_running_out_of_memory_leaves_the_model_whole_and_the_callable_usable(device, way, phase, monkeypatch):
    class Network(nn.Sequential):
        def forward(self, x):
            return self[1](allocating(self[0](x), "forward").tanh()).square().mean()

    # Too large for a call to keep a copy.
    original = Network(nn.Linear(8, 512), nn.Linear(512, 1024)).to(device)
    x = torch.randn(4, 8, device=device)
    seen = []
    for prepare in (WAYS[way], lambda model: (step, model)):
        model = copy.deepcopy(original)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        function, module = prepare(model)
        for _ in range(3):
            before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
            with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
                patch.setattr(ScarceMemory, "fails_in", phase)
                function(module, optimizer, x)
            torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
            torch.testing.assert_close(optimizer.state_dict()["state"], before[1]["state"], rtol=0, atol=0)
            optimizer.zero_grad()
            function(module, optimizer, x)
        seen.append((model.state_dict(), function, module))
    assert_same(seen[0][0], seen[1][0])
    assert fulmen.cache_hits(seen[0][1 if way == "whole step" else 2]) > 0


def test_a_compiled_module_passes_for_its_original():
    compiled = strict(nn.Linear(2, 2))
    assert isinstance(compiled, nn.Linear) and isinstance(compiled, fulmen.ThunderModule)
    assert strict(lambda module: isinstance(module, nn.Linear))(compiled)


def test_forward_can_be_wrapped_for_mixed_precision_and_put_back():
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    exact = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(x).float()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=True)
        compiled = accelerator.prepare(strict(model))
        for call in (compiled, compiled.forward):
            torch.testing.assert_close(call(x), rounded, rtol=0, atol=1e-6)
        torch.testing.assert_close(accelerator.unwrap_model(compiled, keep_fp32_wrapper=False)(x), exact)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
