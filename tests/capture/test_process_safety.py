"""Tracing neither crashes the process, nor changes what a forked child can do, nor leaves memory behind."""

import gc
import itertools
import subprocess
import sys

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fulmen
import fulmen.torch as ltorch
from checks import assert_same, gradients, strict
from fulmen._ops import inference
from fulmen._pytorch import private
from fulmen.extend import OperatorExecutor


@pytest.fixture(params=["as built", "without CUDA"])
def build_of_torch(request, monkeypatch):
    if request.param == "without CUDA":
        monkeypatch.setattr(private, "forbid_data_access", None)


@pytest.mark.usefixtures("build_of_torch")
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_on_packed_sequences(layer, device):
    rnn = layer(4, 3, bidirectional=True, device=device)

    def encode(x, lengths):
        return pad_packed_sequence(rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])

    compiled = strict(encode)
    for lengths in [2, 4, 3], [5, 1, 3], [6, 6], [2, 7, 7, 1]:
        args = torch.randn(max(lengths), len(lengths), 4, device=device, requires_grad=True), torch.tensor(lengths)
        got, want = compiled(*args), encode(*args)
        assert_same(got, want)
        assert_same(*(gradients(each, [args[0], *rnn.parameters()]) for each in (got, want)))


READERS_OF_MEMORY = {
    "tensor_split": lambda x, n: x.tensor_split(n.cumsum(0)[:2]),
    "pad_packed": lambda x, n: torch._pad_packed_sequence(x, n, False, 0.0, -1),
    "ctc_loss": lambda x, n: torch.ctc_loss(x[:, None].expand(-1, n.size(0), -1), n.clamp(max=1), n, n.clamp(max=1)),
    "quantile": lambda x, n: x.quantile(1 / n),
    "repeat_interleave": lambda x, n: n.repeat_interleave(n),
}


@pytest.mark.usefixtures("build_of_torch")
@pytest.mark.parametrize("name", READERS_OF_MEMORY)
def test_composites_that_read_an_operand_of_changing_size(name):
    compiled = strict(READERS_OF_MEMORY[name])
    for sizes in [3, 2], [4, 2, 1], [2, 2, 2, 1], [5, 4, 3, 2, 1]:
        args = torch.randn(sum(sizes), 2), torch.tensor(sizes)
        assert_same(compiled(*args), READERS_OF_MEMORY[name](*args))


FORKS_AFTER_FORWARD = """
import os, torch, fulmen

torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.

@torch.library.custom_op("forked::scale", mutates_args=())
def scale(factor: float, x: torch.Tensor) -> torch.Tensor:
    return x * factor

scale.register_fake(lambda factor, x: torch.empty_like(x))
scale.register_autograd(lambda ctx, gradient: (None, gradient * 2))

layer, x = torch.nn.Conv2d(2, 2, 1), torch.rand(2, 2, 2, 2)
fn = lambda x: scale(2.0, layer(x)).cumprod(0).sort()[0].sum()
result = fulmen.jit(fn, fullgraph=True)(x)
if not (child := os.fork()):
    torch.testing.assert_close(*(torch.autograd.grad(each, layer.weight) for each in (result, fn(x))))
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_child_can_differentiate_after_a_compiled_forward():
    subprocess.run([sys.executable, "-c", FORKS_AFTER_FORWARD], check=True, timeout=240)


def test_failing_calls_leave_no_objects_behind(monkeypatch):
    def objects_after(count):
        for _ in range(count):
            with pytest.raises(RuntimeError, match="must match"):
                compiled(torch.ones(next(sizes)), torch.ones(2))
        gc.collect()
        return len(gc.get_objects())

    monkeypatch.setattr(inference, "_MOST_REMEMBERED", 1)
    compiled, sizes = strict(lambda x, y: x + y), itertools.count(3)
    before = objects_after(10)
    assert objects_after(100) - before < 100


SAME_ARRAYS = {
    "out": lambda a: numpy.exp(a, out=a) is a,
    "a copy": lambda a: numpy.exp(a) is a,
    "converted": lambda a: numpy.asarray(a, dtype="float32") is a,
    "base": lambda a: a[1:].base is a,
    "in a list": lambda a: numpy.asarray(a) in [a],
}


@pytest.mark.parametrize("name", SAME_ARRAYS)
def test_numpy_may_give_back_the_array_that_it_was_given(name):
    def fn(x):
        return x + SAME_ARRAYS[name](x.numpy().copy())

    compiled = strict(fn)
    for x in torch.rand(3), torch.rand(3), torch.rand(3).double():
        assert_same(compiled(x), fn(x))


def test_an_operator_that_writes_to_its_argument_is_reported():
    executor = OperatorExecutor("writing")
    executor.register_implementation(ltorch.relu, executor.register_operator("relu", like=ltorch.relu, fn=torch.relu_))
    with pytest.raises(fulmen.TransformError, match="wrote to one of its arguments"):
        strict(lambda x: x.sin().relu() + x.sin(), executors=[executor])(torch.randn(3))
