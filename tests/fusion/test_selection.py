"""Forcing templates and targets, and what `explain` says about the choice."""

import pytest
import torch
import torch.nn.functional as F

import fulmen
from checks import IS_HOPPER, assert_same, before_fusion, library_calls, on_hopper, strict


def layer(x, w):
    return F.linear(x, w).relu()


def run(fn, *arguments):
    compiled = strict(fn)
    assert_same(compiled(*arguments), fn(*arguments))
    return compiled


def test_a_forced_template_wins_and_a_forbidden_one_is_not_asked(monkeypatch):
    x, w = torch.randn(3, 20), torch.randn(7, 20)
    (usual,) = fulmen.explain(run(layer, x, w)).kernel_choices
    assert usual.winner.name.startswith("pytorch") and "blocked_matmul" in dict(usual.refusals)
    assert (usual.filename, usual.lineno) == (__file__, layer.__code__.co_firstlineno + 1)

    monkeypatch.setenv("FULMEN_TEMPLATES", "blocked_matmul,-small_cpu_matmul")
    compiled = run(layer, x, w)
    (forced,) = fulmen.explain(compiled).kernel_choices
    assert [candidate.name for candidate in forced.candidates] == ["blocked_matmul", usual.winner.name]
    assert "small_cpu_matmul" not in dict(forced.refusals)
    assert library_calls(fulmen.last_traces(compiled)[-1]) == []


@pytest.mark.parametrize("rows", [1, 300])
def test_pytorch_runs_packed_weights_if_their_templates_are_forbidden(rows, device, monkeypatch):
    forbidden = ("unpack", "small_cpu_matmul", "small_matmul", "warpgroup_matmul")
    monkeypatch.setenv("FULMEN_TEMPLATES", ",".join(f"-{name}" for name in forbidden))
    model, x = torch.nn.Linear(128, 16, device=device), torch.randn(rows, 128, device=device)
    compiled = fulmen.compile(model, plugins="quantize-int4", fullgraph=True)
    with torch.no_grad():
        assert_same(compiled(x), model(x))
    assert not {choice.winner.name for choice in fulmen.explain(compiled).kernel_choices} & {*forbidden}


def test_the_report_counts_equal_choices_and_covers_backward():
    def fn(x, w):
        for _ in range(3):
            x = layer(x, w)
        return x

    compiled = strict(fn)
    compiled(torch.randn(3, 8), torch.randn(8, 8, requires_grad=True)).sum().backward()
    report = fulmen.explain(compiled)
    assert [choice.operation.startswith("in backward") for choice in report.kernel_choices] == [False] * 3 + [True] * 5
    first = report.kernel_choices[0]
    assert f"{first.winner}, 3 times\n" in str(report)
    assert all(f"not {name}: {reason}" in str(report) for name, reason in first.refusals)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FULMEN_TEMPLATES", "hopper", "names 'hopper', which is none of .*hopper_matmul"),
        ("FULMEN_TEMPLATES", "-unpack:wide", "names 'unpack:wide'"),
        ("FULMEN_TEMPLATES", "unpack,,transpose", "names ''"),
        ("FULMEN_TARGET", "ampere", "must be an architecture such as 'sm_80', not 'ampere'"),
        ("FULMEN_TARGET", "sm_90a", "must be an architecture"),
    ],
)
def test_bad_settings_are_named(variable, value, message, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} {message}".replace("'", ".")):
        strict(layer)(torch.ones(2, 2), torch.ones(2, 2))


@pytest.mark.skipif(IS_HOPPER or not fulmen._C.cuda_compiler_available(), reason="needs NVRTC, and no sm_90 GPU")
def test_an_older_target_hides_instructions_and_a_newer_one_adds_none(monkeypatch):
    x, w = torch.randn(2, 64, 64, dtype=torch.bfloat16)
    (segment,) = before_fusion(fulmen.last_traces(run(F.linear, x, w)))._segments
    monkeypatch.setenv("FULMEN_TEMPLATES", "hopper_matmul")
    for target, architecture, kernels in (("", "sm_90", 1), ("sm_80", "sm_90", 0), ("sm_90", "sm_80", 0)):
        monkeypatch.setenv("FULMEN_TARGET", target)
        assert len(segment.compile_for_cuda(architecture)) == kernels


@on_hopper
@pytest.mark.parametrize("rows", [1, 64, 4096])
def test_hopper_runs_the_kernels_of_an_older_target(rows, monkeypatch):
    monkeypatch.setenv("FULMEN_TARGET", "sm_80")
    x, w = (torch.randn(count, 512, dtype=torch.bfloat16, device="cuda") / 4 for count in (rows, 1024))
    (choice,) = fulmen.explain(run(layer, x, w)).kernel_choices
    assert {"hopper_matmul", "warpgroup_matmul"} <= dict(choice.refusals).keys()
    assert (choice.winner.name == "small_matmul") == (rows == 1)
