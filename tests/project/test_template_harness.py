"""`python -m benchmarks.templates` checks and times templates."""

import json

import pytest

from benchmarks import template_problems, templates
from checks import NO_GPU, on_hopper


def run(command, tmp_path):
    status = templates.main([*command.split(), "--duration", "0.001", "--output", str(tmp_path / "rows.json")])
    return status, json.loads((tmp_path / "rows.json").read_text())


@pytest.mark.parametrize(
    ("command", "rows"),
    [
        ("blocked_matmul --device cpu -s 5x40x33 70x17x9 -v plain mn", 4),
        ("small_cpu_matmul --device cpu -s 2x16x128 -v int4", 1),
        ("cpu_attention --device cpu -s 1x2x1x40x40x32 -v causal causal-backward", 2),
        ("unpack --device cpu -s 9x160 -v nvfp4 --dtypes bf16", 1),
        ("transpose --device cpu -s 32x48", 1),
        pytest.param("transpose -s 128x192", 3, marks=on_hopper),
        pytest.param("depthwise -s 2x32x9x9x3x2 -c 2x4x4", 2, marks=NO_GPU),
        pytest.param("sum_rows -s small", 2, marks=NO_GPU),
        pytest.param("hopper_matmul -s ragged-small -v gelu -c pingpong-128x128-2x1", 1, marks=on_hopper),
    ],
)
def test_each_family_runs_right(command, rows, tmp_path):
    status, records = run(command, tmp_path)
    assert status == 0 and [record.get("is_right") for record in records] == [True] * rows


def test_a_wrong_result_fails(tmp_path, monkeypatch, capsys):
    def make(*arguments):
        problem = template_problems.matmul(*arguments)
        return problem._replace(reference=lambda *x: (problem.function(*x)[0].roll(1),))

    monkeypatch.setitem(template_problems.FAMILIES, "matmul", template_problems.FAMILIES["matmul"]._replace(make=make))
    assert run("blocked_matmul --device cpu -s 5x40x33 -v plain", tmp_path)[0] == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_template_that_runs_nothing_fails_with_its_reason(tmp_path):
    status, (record,) = run("blocked_matmul --device cpu -s 5x40x33 -v plain --dtypes bf16", tmp_path)
    assert status == 1 and record["refusal"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fast_matmul", "none of"),
        ("scan", "problems only for"),
        ("unpack -s 3", "rows, depth"),
        ("unpack -v x", "int4"),
    ],
)
def test_bad_arguments_are_named(command, message, capsys):
    with pytest.raises(SystemExit):
        templates.main(command.split())
    assert message in capsys.readouterr().err
