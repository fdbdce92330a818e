"""Each pair of plugins gives the right answer, or is refused at once. `--whole-matrix` runs all, and not a sample."""

import contextlib
import copy
import itertools
import random
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import launch, on_ranks
from torch import nn

import fulmen
from examples.agreement import relative_error
from fulmen import plugins
from fulmen.plugins import _departures

# By its name alone, "fp8" would leave such small layers as they are.
VARIANTS = {
    "fp8": lambda: plugins.FP8(force=True),
    "fp8-delayed": lambda: plugins.FP8("delayed", history=4, force=True),
    "mxfp8-training": lambda: plugins.BlockScaledTraining("mxfp8"),
    "mxfp8-activations": lambda: plugins.Quantize("mxfp8", activations=True),
}
BUILT_IN = [name for name in plugins.get_plugin_names() if "fulmen." in repr(plugins.get_plugin(name))]
NAMES = sorted({*BUILT_IN, *VARIANTS} - {"speculate"})  # It changes `generate` alone.
PARALLEL = {"ddp", "fsdp", "tp", "pp"}
SCALED = {"fp8", "fp8-delayed", "mxfp8-training"}
PACKED = {name for name in NAMES if name.startswith(("quantize", "mxfp", "nvfp"))} - SCALED
MODES = list(itertools.product(("inference", "training"), ("static", "symbolic")))
ONCE_WRONG = [("debug", "fsdp"), ("tp", "quantize-int8")]
WIDTH, VOCABULARY, BATCH = 64, 32, 8


def pytest_generate_tests(metafunc):
    if "pair" not in metafunc.fixturenames:
        return
    if metafunc.config.getoption("--whole-matrix"):
        cases = [(pair, MODES) for pair in itertools.combinations_with_replacement(NAMES, 2)]
    else:
        shuffled = random.Random(0).sample(NAMES, len(NAMES))
        pairs = [*zip(shuffled[::2], shuffled[1::2], strict=False), *ONCE_WRONG]
        cases = [(pair, [MODES[index % len(MODES)]]) for index, pair in enumerate(pairs)]
    metafunc.parametrize(("pair", "modes"), cases, ids=["+".join(pair) for pair, _ in cases])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (4, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, tokens):
        x = self.embed(tokens)
        return self.blocks(x) - x  # What the layers add is all that the plugins change.


def loss_of(output):
    return (output.float() - 0.1).square().mean()


def make(name, **arguments):
    return (VARIANTS.get(name) or plugins.get_plugin(name))(**arguments)


def must_be_refused(pair):
    first, second = pair
    if first == second:
        return first in {"autocast", *SCALED, *PARALLEL}
    return ("tp" in pair and bool(PACKED.intersection(pair))) or set(pair) <= PACKED or set(pair) <= SCALED


def reference_for(model, pair):
    """One process, and no fused kernel. It is eager unless products are rounded, which only compiled code does."""
    for name in PACKED.intersection(pair):
        fulmen.compile(model, plugins=make(name))
    if scaled := SCALED.intersection(pair):
        model = fulmen.compile(model, fulmen.recipes.BaseRecipe(fuser=None), make(*scaled), fullgraph=True)

    def run(tokens):
        with torch.autocast("cpu", torch.bfloat16) if "autocast" in pair else contextlib.nullcontext():
            return model(tokens)

    return run


def assert_agree(got, want, pair, what):
    """A difference in the last bit can move a number to the next of a coarse format's few values."""
    is_coarse = SCALED.intersection(pair) or "mxfp8-activations" in pair
    tolerance = 0.1 if is_coarse and "autocast" in pair else 0.03 if is_coarse or "autocast" in pair else 1e-4
    assert (got.dtype, got.shape) == (want.dtype, want.shape), what
    assert relative_error(got, want) < tolerance, (what, relative_error(got, want))


def check_refusal(model, pair, chosen):
    kinds, state = [type(x) for x in model.modules()], copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"two|twice|already|cannot divide quantized"):
        fulmen.compile(model, plugins=chosen, fullgraph=True)
    assert [type(x) for x in model.modules()] == kinds
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def check_training_step(compiled, plain, reference, pair, shares, own):
    pieces = [piece for share in shares for piece in share.chunk(2 if "pp" in pair else 1)]
    for piece in pieces:
        (loss_of(reference(piece)) / len(pieces)).backward()
    if "pp" in pair:
        fulmen.distributed.pipeline_step(compiled, own, loss_fn=loss_of)
    else:
        loss_of(compiled(own)).backward()
    held = dict(compiled.named_parameters())
    assert held and ("pp" in pair or held.keys() == dict(plain.named_parameters()).keys())
    for name, parameter in held.items():
        got = parameter.grad.full_tensor() if hasattr(parameter.grad, "full_tensor") else parameter.grad
        if not name.endswith("k.bias"):  # Softmax cancels it, which leaves only rounding.
            assert_agree(got, plain.get_parameter(name).grad, pair, name)
    compiled.zero_grad()
    plain.zero_grad()


def check_mode(pair, groups, is_training, is_symbolic):
    torch.manual_seed(0)
    model = Model().train(is_training)
    chosen = [make(name, process_group=groups[name]) if name in groups else make(name) for name in pair]
    if must_be_refused(pair):
        return check_refusal(model, pair, chosen)
    plain = copy.deepcopy(model)
    reference, compiled = reference_for(plain, pair), fulmen.compile(model, plugins=chosen, fullgraph=True)
    # Each rank has its own history of scales, which one process can follow only if all see the same batch.
    data = [] if "fp8-delayed" in pair else [groups[name] for name in ("ddp", "fsdp") if name in pair]
    place = sum(group.rank() << index for index, group in enumerate(data))
    misses = []
    for step, length in enumerate((6, 10, 14, 18) if is_symbolic else (6, 6, 6)):
        tokens = torch.randint(VOCABULARY, (BATCH, length), generator=torch.Generator().manual_seed(step))
        shares = tokens.chunk(1 << len(data))
        if is_training:
            check_training_step(compiled, plain, reference, pair, shares, shares[place])
        else:
            with torch.no_grad():
                assert_agree(compiled(shares[place]), reference(shares[place]), pair, "the output")
        misses.append(fulmen.cache_misses(compiled))
    assert misses[-1] == misses[-2], f"it still compiles: {fulmen.explain(compiled)}"
    assert fulmen.examine.get_fusions(fulmen.last_traces(compiled)[-1])


def check_pair(pair, modes):
    warnings.filterwarnings("ignore", "PyTorch has no .* matrix product")
    strategies = sorted(PARALLEL.intersection(pair))
    mesh = strategies and dist.init_device_mesh("cpu", (2,) * len(strategies))
    groups = {name: mesh.get_group(index) for index, name in enumerate(strategies)}
    for purpose, sizes in modes:
        is_training, is_symbolic = purpose == "training", sizes == "symbolic"
        ordered = pair if is_training == is_symbolic else pair[::-1]
        try:
            check_mode(ordered, groups, is_training, is_symbolic)
        except Exception as error:
            error.add_note(f"with {ordered}, for {purpose} at {sizes} sizes")
            raise


def test_a_pair_works_or_is_refused(pair, modes):
    if count := len(PARALLEL.intersection(pair)):
        assert set(launch(check_pair, 2**count, pair=pair, modes=modes)) == {0}
    else:
        check_pair(pair, modes)


@on_ranks(2)
def test_one_rank_may_debug_more_closely_than_the_others():
    """It asks for a second opinion in float64 only where its own results are a close case."""
    usual = _departures.difference
    if dist.get_rank() == 0:
        _departures.difference = lambda got, want, exact, *rest: (exact(), usual(got, want, exact, *rest))[1]
    plain, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled = fulmen.compile(copy.deepcopy(plain), plugins=["debug", "fsdp"], fullgraph=True)
    for model in (compiled, plain):
        loss_of(model(x)).backward()
    torch.testing.assert_close(compiled.weight.grad.full_tensor(), plain.weight.grad)
