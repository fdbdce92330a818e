"""Kernels that rely on a newer GPU leave their work to PyTorch on an older one. They are compiled here, and not run."""

import re

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import before_fusion, strict

pytestmark = pytest.mark.skipif(not fulmen._C.cuda_compiler_available(), reason="needs NVRTC")


def kernels(architecture, fn, *sizes):
    compiled = strict(lambda *args: fn(*args))
    compiled(*(torch.randn(each).half() for each in sizes))
    sources = before_fusion(fulmen.last_traces(compiled))._segments[0].compile_for_cuda(architecture)
    return [re.search(r"fulmen_(\w+)\(", source)[1] for source in sources]


@pytest.mark.parametrize(
    ("architecture", "rows", "expected"), [("sm_75", 4, ["product"]), ("sm_75", 16, []), ("sm_80", 16, ["product"])]
)
def test_more_rows_need_tensor_cores(architecture, rows, expected):
    assert kernels(architecture, F.linear, (rows, 512), (64, 512)) == expected


@pytest.mark.parametrize(
    ("architecture", "batch", "queries", "keys", "expected"),
    [
        ("sm_75", 1, 64, 64, []),
        ("sm_80", 1, 64, 64, ["tiled_attention"]),
        ("sm_80", 1, 1, 512, ["attention"]),
        ("sm_80", 1, 1, 2048, []),
        ("sm_80", 32, 1, 2048, ["attention"]),
        ("sm_90", 1, 1, 2048, ["attention"]),
    ],
)
def test_attention_needs_tensor_cores_or_clusters(architecture, batch, queries, keys, expected):
    sizes = [(batch, 4, positions, 16) for positions in (queries, keys, keys)]
    assert kernels(architecture, F.scaled_dot_product_attention, *sizes) == expected
