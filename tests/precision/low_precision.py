"""What the tests of low precision share."""

import itertools
import re

import pytest
import torch
import transformers

import fulmen
from checks import before_fusion

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
quiet = pytest.mark.filterwarnings("ignore:PyTorch has no .* matrix product")

# For each format: rows, depth, columns and dtype.
PRODUCTS = {
    "int8": (1, 1100, 9, F32),
    "int4": (1, 2304, 44, BF16),
    "nf4": (11, 776, 21, BF16),
    "fp8": (3, 8, 1, F16),
    "mxfp8": (16, 64, 16, BF16),
    "mxfp6": (2, 200, 13, F32),
    "mxfp6-e3m2": (5, 5008, 8, F16),
    "mxfp4": (4, 128, 3, F32),
    "nvfp4": (1, 9288, 10, BF16),
}


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def compiled_with(model, *plugins):
    return fulmen.compile(model, plugins=list(plugins), fullgraph=True)


def _name(source):
    return re.search(r"fulmen_(\w+)\(", source)[1]


def kernels(trace):
    return [_name(op.kernel_source()) for segment in trace._segments for op in segment.ops if op.is_fusion]


def kernels_for_cuda(traces, architecture="sm_90"):
    """Those that a trace would have on a GPU, which are compiled and not run."""
    if not fulmen._C.cuda_compiler_available():
        pytest.skip("needs NVRTC")
    return [
        _name(source)
        for segment in before_fusion(traces)._segments
        for source in segment.compile_for_cuda(architecture)
    ]


def mlp(*widths, device="cpu", dtype=F32):
    layers = [torch.nn.Linear(*pair, device=device, dtype=dtype) for pair in itertools.pairwise(widths)]
    return torch.nn.Sequential(*[each for layer in layers for each in (layer, torch.nn.Tanh())][:-1])


def language_model(kind="llama", layers=1, **changes):
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": layers, "num_attention_heads": 2}
    tokens = {"bos_token_id": None, "eos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **sizes | tokens | {"intermediate_size": 64} | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
