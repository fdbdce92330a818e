"""The weights of torchao, which are wrapper subclasses."""

import pytest
import torch
from torch import nn
from torchao import quantization
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

import fulmen
from checks import assert_same, check, gradients, library_calls, segment_count, strict

CONFIGS = {
    "int8": quantization.Int8WeightOnlyConfig,
    "int8 with int8 activations": quantization.Int8DynamicActivationInt8WeightConfig,
    "int4": lambda: quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=quantization.PerGroup(32)),
    "float8": quantization.Float8WeightOnlyConfig,
}


def layers():
    return nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 16))


@pytest.mark.parametrize("name", CONFIGS)
def test_quantized_weights_are_traced_through(name):
    model = layers()
    quantization.quantize_(model, CONFIGS[name]())
    compiled = check(model, torch.randn(4, 64, requires_grad="activations" not in name))
    assert segment_count(compiled) == 1
    assert not {"mul", "add", "gelu"} & set(library_calls(fulmen.last_traces(compiled)[-1]))


def test_a_quantized_tensor_is_a_result():
    def fn(x):
        return quantization.Int8Tensor.from_hp(x * 2, quantization.PerRow())[:2]

    x = torch.randn(4, 8)
    got, want = strict(fn)(x), fn(x)
    assert (type(got), got.shape, got.block_size) == (type(want), want.shape, want.block_size)
    assert_same(got.dequantize(), want.dequantize())


def test_training_in_float8():
    model = convert_to_float8_training(layers(), config=Float8LinearConfig(emulate=True))
    compiled, x = strict(model), torch.randn(16, 64)
    for _ in range(2):
        results = [(y := function(x), gradients(y, list(model.parameters()))) for function in (compiled, model)]
        assert_same(*results, strides=False, dtype=torch.bfloat16)
