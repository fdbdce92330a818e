import copy
import json

import pytest
import torch
from low_precision import compiled_with, error, mlp

from fulmen.precision import Plan, search


class Uneven(torch.nn.Module):
    """Its layers matter less and less."""

    def __init__(self):
        super().__init__()
        self.paths = torch.nn.ModuleList(torch.nn.Linear(128, 64) for _ in range(3))
        self.norm = torch.nn.BatchNorm1d(64)

    def forward(self, x):
        return self.norm(sum(layer(x) * size for layer, size in zip(self.paths, (1, 0.1, 0.001), strict=True)))


@pytest.mark.parametrize(
    ("budget", "formats"),
    [(0, [None] * 3), (0.002, [None, "int8", "int4"]), (0.02, ["int8", "int4", "int4"]), (1, ["int4"] * 3)],
)
def test_sensitive_layers_keep_more_bits(budget, formats):
    model, x = Uneven(), torch.randn(40, 128)
    before = copy.deepcopy(model.state_dict())
    plan = search(model, [x, (x * 2,), {"x": -x}], budget, timed=False)
    assert [plan.formats.get(f"paths.{i}") for i in range(3)] == formats
    assert model.training
    assert list(model.state_dict()) == list(before)
    assert all(map(torch.equal, model.state_dict().values(), before.values()))
    want = model.eval()(x)
    compiled_with(model, plan)
    assert error(model(x), want) <= budget


@torch.no_grad()
def test_a_saved_plan_is_a_plugin(tmp_path):
    def worst(output, original):
        return (output - original).abs().max()

    model, x = Uneven().eval(), torch.randn(40, 128)
    want, plan = model(x), search(model, [x], 0.03, formats=["int8", "nf4"], metric=worst)
    rows = [line.split() for line in str(plan).splitlines()[-4:]]
    assert [row[:-5] for row in rows] == [["unchanged"], ["all", "int8"], ["all", "nf4"], ["this", "plan"]]
    assert all(row[-1] in ("us", "ms", "s") for row in rows)
    plan.save(tmp_path / "plan.json")
    got = compiled_with(model, Plan.load(tmp_path / "plan.json"), "reduce-overhead")(x)
    assert 0 < worst(got, want) == pytest.approx(float(rows[-1][2]), rel=0.01)
    assert [hasattr(layer, "weight_nf4") for layer in model.paths] == [False, True, True]


def test_mistakes(tmp_path):
    model, x, path = mlp(32, 32), torch.randn(2, 32), tmp_path / "plan.json"
    with pytest.raises(TypeError, match="samples must be a list"):
        search(model, x, 0.1)
    with pytest.raises(ValueError, match="budget must be"):
        search(model, [x], float("nan"))
    with pytest.raises(ZeroDivisionError):
        search(model, [x], 0.1, metric=lambda *outputs: 0 / (type(model[0]) is torch.nn.Linear))
    with pytest.raises(ValueError, match="no linear layer named '1'"):
        compiled_with(model, Plan({"0": "int8", "1": "int8"}))
    assert type(model[0]) is torch.nn.Linear

    Plan({"0": "int8"}).save(path)
    text = path.read_text()
    changes = {"is not a precision plan": text[:-9], "format must be": text.replace("int8", "int7")}
    for message, changed in {**changes, "format version 2": json.dumps(json.loads(text) | {"version": 2})}.items():
        path.write_text(changed)
        with pytest.raises(ValueError, match=message):
            Plan.load(path)
