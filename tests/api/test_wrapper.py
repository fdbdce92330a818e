"""A compiled module or method is, to its users and to other libraries, what was compiled."""

import copy
import functools
import gc
import inspect
import io
import pickle
import threading
import types
import warnings
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import fulmen
from fulmen.examine import get_fusions

pytestmark = pytest.mark.filterwarnings("error::fulmen.FallbackWarning")


class Autoencoder(nn.Module):
    """Has methods besides `forward`."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 4), nn.Tanh())
        self.decoders = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Sigmoid()) for _ in range(2))

    def forward(self, x, scale=1.0):
        return self.decode(self.encoder(x)) * scale

    def decode(self, z):
        for decoder in self.decoders:
            z = decoder(z)
        return z

    def embed(self, rows, between=lambda: None):
        """Takes lists, and gives arrays."""
        arrays = []
        for row in rows:
            arrays.append(self(torch.tensor(row)).detach().numpy())
            between()
        return arrays

    def saved(self):
        file = io.BytesIO()
        torch.save(self, file)
        return file.getvalue()

    def run(self, function):
        function()

    def part(self):
        return self.encoder


def strict(model, **options):
    return fulmen.compile(model, fullgraph=True, **options)


def names_in(model):
    return [sorted(vars(module)) for module in model.modules()]


def test_a_method_runs_the_submodules_that_it_calls_compiled(device):
    model, z = Autoencoder().to(device), torch.randn(3, 4, device=device)
    compiled = strict(model)
    for _ in range(3):
        got, want = compiled.decode(z), model.decode(z)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.sum(), list(model.decoders.parameters())) for y in (got, want)))
    assert (fulmen.cache_misses(compiled), fulmen.cache_hits(compiled)) == (2, 4)
    assert get_fusions(fulmen.last_traces(compiled)[-1])


def test_a_method_may_do_what_cannot_be_traced():
    model, rows = Autoencoder(), torch.randn(4, 8).tolist()
    compiled = strict(model)
    assert_close(compiled.embed(rows, io.StringIO().flush), model.embed(rows))
    assert (fulmen.cache_misses(compiled), fulmen.cache_hits(compiled)) == (1, 3)


def test_a_method_leaves_no_mark_on_the_model():
    model = Autoencoder()
    compiled, before = strict(model), names_in(model)
    assert compiled.part() is model.encoder
    assert b"fulmen" not in compiled.saved()
    with pytest.raises(ZeroDivisionError):
        compiled.embed([[0.0] * 8], lambda: 1 / 0)
    assert names_in(model) == before


def test_copies_that_a_method_makes_run_their_own_weights():
    model, x = Autoencoder(), torch.randn(8)

    def run_copies():
        shallow = model.encoder[0]._replicate_for_data_parallel()
        shallow.weight, shallow.bias = torch.zeros(4, 8), torch.ones(4)
        assert_close(shallow(x), torch.ones(4))
        assert_close(copy.deepcopy(model)(x), want)

    want = model(x)
    strict(model).embed([x.tolist()], run_copies)


def test_other_threads_keep_the_plain_model_while_a_method_runs():
    model, x, dtypes = Autoencoder(), torch.randn(3, 8), []
    compiled = fulmen.compile(model, plugins="autocast")

    def call_from_another_thread():
        thread = threading.Thread(target=lambda: dtypes.extend([model(x).dtype, compiled.decode(x[:, :4]).dtype]))
        thread.start()
        thread.join()
        dtypes.append(model.encoder(x).dtype)

    compiled.run(call_from_another_thread)
    assert dtypes == [torch.float32, torch.bfloat16, torch.bfloat16]


def test_a_replaced_submodule_is_followed_and_freed():
    model, z = Autoencoder(), torch.randn(3, 4)
    compiled = strict(model)
    compiled.decode(z)
    old = weakref.ref(model.decoders[0])
    model.decoders[0] = nn.ReLU()
    assert_close(compiled.decode(z), model.decode(z))
    gc.collect()
    assert old() is None


def test_a_method_is_traced_inside_compiled_code():
    model, z = Autoencoder(), torch.randn(3, 4)
    inner = strict(model)
    decode = inner.decode
    outer = fulmen.jit(lambda z: inner.decode(z) + decode(z), fullgraph=True)
    for _ in range(2):
        assert_close(outer(z), 2 * model.decode(z))
    assert (fulmen.cache_misses(outer), fulmen.cache_misses(inner)) == (1, 0)


def test_a_method_can_be_patched_around_its_compiled_self():
    compiled, z = strict(Autoencoder()), torch.randn(3, 4)
    want, old = compiled.decode(z), compiled.decode
    compiled.decode = lambda z: -old(z)
    assert_close(compiled.decode(z), -want)


def test_signatures_and_names_are_the_originals():
    model = Autoencoder()
    compiled = strict(model)
    for name in ("forward", "embed"):
        assert inspect.signature(getattr(compiled, name)) == inspect.signature(getattr(model, name))
        assert getattr(compiled, name).__doc__ == getattr(model, name).__doc__
    assert inspect.signature(type(compiled).forward) == inspect.signature(Autoencoder.forward)
    assert compiled.forward.__code__ is Autoencoder.forward.__code__
    for each in (compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled)), strict(compiled)):
        assert (each.__module__, type(each).__name__, each.__doc__) == (__name__, "Autoencoder", Autoencoder.__doc__)
        assert isinstance(each, fulmen.ThunderModule) and isinstance(each, Autoencoder)


def test_forward_can_be_wrapped_as_the_classs_function():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()
    prompt = torch.tensor([[3, 4]])
    want = model.generate(prompt, max_new_tokens=3)
    compiled = fulmen.jit(model, fullgraph=True)
    inner = compiled.forward
    wrapper = functools.wraps(type(compiled).forward)(lambda self, *args, **kwargs: inner(*args, **kwargs))
    compiled.forward = types.MethodType(wrapper, compiled)
    assert torch.equal(compiled.generate(prompt, max_new_tokens=3), want)
    assert fulmen.cache_misses(compiled) > 0


def test_a_pipeline_saves_the_model_inside(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(sample_size=8, block_out_channels=(8,), norm_num_groups=4, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipeline.unet = strict(unet)
    pipeline.save_pretrained(tmp_path)
    assert_close(diffusers.DDPMPipeline.from_pretrained(tmp_path).unet.state_dict(), unet.state_dict())


def test_export_gets_the_plain_model():
    model, x = Autoencoder(), torch.randn(3, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        exported = torch.export.export(strict(model), (x,))
    assert_close(exported.module()(x), model(x))
    assert exported.state_dict.keys() == model.state_dict().keys()


def test_original_undoes_compiling():
    model = Autoencoder()
    assert fulmen.original(strict(strict(model))) is fulmen.original(model) is model
    assert fulmen.original(fulmen.jit(torch.sin)) is torch.sin
    assert fulmen.original(strict(model).forward) == model.forward
    assert fulmen.original(fulmen.jit(model.decode)) == model.decode
    assert fulmen.original(fulmen.jit(Autoencoder.decode).__get__(model)) == model.decode


def test_a_compiled_method_is_a_method():
    model, z = Autoencoder(), torch.randn(3, 4)
    method = fulmen.jit(model.decode, fullgraph=True)
    assert inspect.ismethod(method) and method.__self__ is model and method.__name__ == "decode"
    assert inspect.signature(method) == inspect.signature(model.decode)
    holder = type("Holder", (), {"decode": method})()
    for form in (holder.decode, pickle.loads(pickle.dumps(method)), types.MethodType(method.__func__, model)):
        assert_close(form(z), model.decode(z))
        assert fulmen.cache_misses(form) == 1
