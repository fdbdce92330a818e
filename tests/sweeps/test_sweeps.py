"""A seeded sample of each sweep. The modules beside this one run them whole."""

import random

import pytest

from tests.sweeps import ops, programs

# The entries for which a wrong answer was once found, and a sample of the rest.
PINNED = [
    "fft.rfft",
    "masked.amax",
    "native_layer_norm",
    "pca_lowrank",
    "nn.functional.max_unpool2d",
    "nn.functional.pad.circular",
]
NEVER_COMPILED = ("sparse", "resize", "fft.ifft", "fft.ihfft", "jiterator", "_efficient_attention_forward")
CANDIDATES = [name for name in ops.ENTRIES if not any(word in name for word in NEVER_COMPILED)]


@pytest.mark.parametrize("name", sorted({*PINNED, *random.Random(0).sample(CANDIDATES, 80)}))
def test_opinfo_entry(name, device):
    for job in ops.jobs_for([name], device, most_samples=3):
        assert ops.check_entry(*job)[1] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(100))
def test_random_program(seed, device):
    assert programs.check_program(seed, device) == ""
