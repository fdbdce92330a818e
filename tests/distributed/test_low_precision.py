import copy
import warnings

import pytest
import torch
from ranks import on_ranks
from training import STEPS, Net, adam, assert_same_state, forward_names, strict, train

import fulmen
from checks import assert_same
from fulmen.plugins import FP8


@pytest.mark.parametrize(
    ("strategy", "scaling"), [("ddp", "delayed"), ("fsdp", "current"), ("fsdp", "delayed"), ("tp", "rowwise")]
)
@on_ranks(2)
def test_fp8_trains_as_in_one_process(strategy, scaling):
    """Scales are each rank's own, so all ranks get the whole batch."""
    warnings.filterwarnings("ignore", "PyTorch has no FP8")
    model = Net(width=16, depth=2)
    reference = strict(copy.deepcopy(model), FP8(scaling, force=True))
    compiled = strict(model, strategy, FP8(scaling, force=True))
    assert_same(*(train(each, adam(each), range(STEPS)) for each in (compiled, reference)))
    assert_same_state(compiled, reference)
    assert "in emulated FP8" in str(fulmen.explain(compiled))
    assert strategy == "ddp" or "all_gather" in forward_names(compiled)


@on_ranks(2)
def test_a_pipeline_in_fp8():
    warnings.filterwarnings("ignore", "PyTorch has no FP8")
    model, tokens = Net(width=16), torch.randint(24, (4, 6))
    reference = strict(copy.deepcopy(model), FP8("rowwise", force=True))
    with torch.no_grad():
        plain = model(tokens)
        got = strict(model, "pp", FP8("rowwise", force=True))(tokens)
        assert_same(got, reference(tokens))
    assert not torch.allclose(got, plain, atol=1e-3)
