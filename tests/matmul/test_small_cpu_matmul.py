"""Tiny matmuls on the CPU, compiled for their sizes."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import check, library_calls


def layers(x, weights, bias):
    for weight in weights:
        x = F.linear(x, weight[1:, : x.shape[-1]], bias).tanh()
    return x


def calls_left(m, k, count, has_bias=False):
    weights = [torch.randn(k + 1, k + 2) / k**0.5 for _ in range(count)]
    compiled = check(layers, torch.randn(1, m, k), weights, torch.randn(k) if has_bias else None)
    return library_calls(fulmen.last_traces(compiled)[-1])


@pytest.mark.parametrize(("m", "k", "has_bias"), [(8, 64, False), (1, 3, True), (11, 37, True), (70, 130, True)])
def test_ragged_sizes_and_strided_weights(m, k, has_bias, monkeypatch):
    monkeypatch.setenv("FULMEN_TEMPLATES", "small_cpu_matmul")
    assert calls_left(m, k, 2, has_bias) == []


def test_a_kernel_is_compiled_only_for_sizes_that_come_often():
    assert calls_left(8, 64, 1) == ["linear"]
    assert calls_left(8, 64, 30) == []
