"""A seeded sample of each sweep. The modules beside this one run them whole."""

import random

import pytest
import torch

from tests.sweeps import function_transforms, ops, pieces, programs, steps, symbolic_ops, symbolic_programs

# The entries for which a wrong answer was once found, and a sample of the rest.
PINNED = [
    "fft.rfft",
    "masked.amax",
    "native_layer_norm",
    "pca_lowrank",
    "nn.functional.max_unpool2d",
    "nn.functional.pad.circular",
]
NEVER_COMPILED = ("sparse", "jiterator", "_efficient_attention_forward")
CANDIDATES = [name for name in ops.ENTRIES if not any(word in name for word in NEVER_COMPILED)]


@pytest.mark.parametrize("name", sorted({*PINNED, *random.Random(0).sample(CANDIDATES, 80)}))
def test_opinfo_entry(name, device):
    for job in ops.jobs_for([name], device, most_samples=3):
        assert ops.check_entry(*job)[1] == []


PERMUTED = [
    "stack",
    "cat",
    "_native_batch_norm_legit",
    *(f"nn.functional.{name}" for name in ("avg_pool1d", "max_unpool1d", "nll_loss")),
]


@pytest.mark.parametrize("name", PERMUTED)
def test_opinfo_entry_in_other_layouts(name):
    for job in ops.jobs_for([name], "cpu", most_samples=10, dtypes=[torch.float32], is_permuted=True):
        assert ops.check_entry(*job)[1] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(100))
def test_random_program(seed, device):
    assert programs.check_program(seed, device) == ""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(15))
def test_random_program_as_a_whole_step(seed, device):
    assert steps.check_step(seed, device) == ""


@pytest.mark.parametrize("seed", range(40))
def test_random_program_in_pieces(seed, device):
    assert pieces.check_pieces(seed, device) == ""


# Again those that were once wrong, and a sample.
SYMBOLIC = [
    "narrow_copy",
    "norm",
    "linalg.norm.subgradients_at_zero",
    "nn.functional.pixel_unshuffle",
    *random.Random(1).sample(CANDIDATES, 20),
]


@pytest.mark.parametrize("is_derived", [False, True])
@pytest.mark.parametrize("name", SYMBOLIC)
def test_opinfo_entry_with_symbolic_sizes(name, is_derived, device):
    for job in symbolic_ops.jobs_for([name], device, most_samples=2, is_derived=is_derived):
        assert [problem for problem in symbolic_ops.check_entry(*job)[1] if problem[0] != "pins"] == []


@pytest.mark.parametrize("seed", range(30))
def test_random_program_with_symbolic_sizes(seed, device):
    assert symbolic_programs.check_program(seed, device)[0] == ""


TRANSFORMED = ["var", "prod", "index_select", "addmm", "nn.functional.interpolate.bilinear", "nn.functional.nll_loss"]


@pytest.mark.parametrize("name", [*TRANSFORMED, *random.Random(2).sample(function_transforms.candidates("cpu"), 8)])
def test_opinfo_entry_under_function_transforms(name, device):
    chance = random.Random(name)
    checks, is_symbolic = chance.sample(list(function_transforms.CHECKS), 3), chance.random() < 0.5
    agreed, problems = function_transforms.check_entry(name, device, 1, is_symbolic, checks)
    assert [problem for problem in problems if problem[0] == "wrong" or name in TRANSFORMED] == []
    assert agreed or name not in TRANSFORMED
