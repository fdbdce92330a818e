"""Popular libraries' own loops around compiled models: eager's results, and an end to recompilation."""

import huggingface_hub.constants
import pytest
from library_programs import PROGRAMS, STEPS, seed

import fulmen
from checks import assert_same, kernel_count, names

pytestmark = pytest.mark.filterwarnings("ignore")

SETTLED_STEPS = 10
HEAVY_OPS = {"linear", "conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """TRL reports each trainer that is made."""
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(huggingface_hub.constants, name, True)


class Run:
    def __init__(self, program, compiles):
        self.compiles, self.compiled, self.results, self.hits, self.misses = compiles, [], [], [], []
        seed()
        program(self)

    def compile(self, model):
        if not self.compiles:
            return model
        self.compiled.append(fulmen.compile(model))
        return self.compiled[-1]

    def step(self, result):
        self.results.append(result)
        self.hits.append([fulmen.cache_hits(model) for model in self.compiled])
        self.misses.append([fulmen.cache_misses(model) for model in self.compiled])


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_librarys_loop_settles(program):
    got, want = Run(program, compiles=True), Run(program, compiles=False)
    assert len(got.results) == STEPS
    assert_same(got.results, want.results)
    before = -SETTLED_STEPS - 1
    assert got.misses[-1] == got.misses[before], [str(fulmen.explain(model)) for model in got.compiled]
    for model, earlier, later in zip(got.compiled, got.hits[before], got.hits[-1], strict=True):
        assert later - earlier >= SETTLED_STEPS
        assert HEAVY_OPS & set(names(fulmen.last_traces(model)[0]))
        assert kernel_count(model) > 0
