import json
import re
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import attention, chart, prompts
from benchmarks.__main__ import main
from benchmarks.runner import backends, report
from benchmarks.runner.isolation import measure_in_fresh_processes
from benchmarks.runner.measure import measure
from benchmarks.runner.records import Job, Result
from benchmarks.workloads.table import WORKLOADS


def small_job(workload, backend, **options):
    return Job(workload, backend, "cpu", small=True, duration=0, **options)


@pytest.mark.parametrize("backend", ["eager", "fulmen"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_workload_runs(workload, backend):
    result = measure(small_job(workload, backend))
    assert result.status == "ok", result.reason
    assert result.median_seconds is not None
    assert (result.error_against_eager is not None) == (backend == "fulmen")


@pytest.mark.parametrize("workload", [name for name, workload in WORKLOADS.items() if workload.symbolic])
def test_symbolic_row_keeps_its_symbols(workload):
    result = measure(small_job(workload, "fulmen-symbolic"))
    assert result.status == "ok", result.reason


def test_unknown_plugin_is_unavailable_in_fulmen():
    assert measure(small_job("mlp", "fulmen+no-such-plugin")).status == "unavailable"


def test_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(backends, "prepare", lambda backend, case: lambda a, b: a - b)
    monkeypatch.setattr(backends, "require_compiled", lambda compiled: None)
    result = measure(small_job("tiny-add", "fulmen"))
    assert (result.status, result.median_seconds) == ("failed", None)
    assert "differ from eager" in result.reason


def test_check_rejects_one_wrong_gradient():
    workload = WORKLOADS["train-1b"]
    case = workload.build("cpu", small=True)
    results = case.results(case.run(case.model))
    case.check(results, workload.tolerance)
    results["model.layers.0.self_attn.k_proj.weight.grad"] *= 1.2
    with pytest.raises(AssertionError, match="k_proj"):
        case.check(results, workload.tolerance)


@torch.no_grad()
def test_check_rejects_one_wrong_token():
    workload = WORKLOADS["generate-8b"]
    case = workload.build("cpu", small=True)
    tokens = case.run(case.model)
    case.check(case.results(tokens), workload.tolerance)
    tokens[0, -1] = case.model(tokens[:, :-1]).logits[0, -1].median(-1).indices
    with pytest.raises(AssertionError, match="short of eager's best"):
        case.check(case.results(tokens), workload.tolerance)


def test_table_compares_with_the_fastest_peer_of_the_same_workload():
    table = report.summary_table(
        [
            Result("bert", "eager", median_seconds=0.008),
            Result("bert", "graphs", median_seconds=0.003),
            Result("bert", "default", "failed", "out of memory\nmore detail"),
            Result("bert", "fulmen", median_seconds=0.002),
            Result("mlp", "eager", median_seconds=0.001),
        ]
    )
    assert "| bert | fulmen | 2 ms | 1.50x | 4.00x |" in table
    assert "| bert | default | failed: out of memory |" in table


def test_chart_draws_each_ratio_and_escapes_names():
    rows = [("a<b", "fulmen", 0.001), ("a<b", "eager", 0.004), ("a<b", "graphs", 0.003), ("alone", "fulmen", 0.002)]
    results = [Result(workload, backend, median_seconds=seconds) for workload, backend, seconds in rows]
    texts = [text.text for text in ElementTree.fromstring(chart.draw(results, "R&D")).findall("{*}text")]
    assert texts[1:] == ["a<b", "3.00x: 1 ms against 3 ms (graphs)"]


def test_row_that_takes_too_long_fails():
    (result,) = measure_in_fresh_processes([small_job("tiny-add", "eager")], timeout=0)
    assert (result.status, result.reason) == ("failed", "no result after 0 s")


def test_rows_that_take_turns_survive_a_failed_one():
    jobs = [small_job("no-such-workload", "eager", turns=3), small_job("tiny-add", "eager", turns=3)]
    assert [result.status for result in measure_in_fresh_processes(jobs, timeout=300)] == ["failed", "ok"]


def test_prompts_are_timed_for_each_format_and_length(capsys):
    assert prompts.main(["--formats", "int8", "--lengths", "3", "9", "--device", "cpu", "--duration", "0"]) == 0
    assert re.search(r"\| int8 \| [\d.]+x \| [\d.]+x \|", capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_attention_is_timed_only_where_fulmen_has_kernels(kind, capsys, monkeypatch):
    monkeypatch.setenv("FULMEN_CPU_PRODUCTS", "fulmen")
    assert attention.main(["--shape", "4", "4", "2", "100", "64", "--kind", kind, "--turns", "1"]) == 0
    assert re.search(r"\| 4 \| 4 \| 2 \| 100 \| 64 (\| [\d.]+ \w+, [\d.]+x ){2}\|", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="leaves attention of this shape to PyTorch"):
        attention.main(["--shape", "1", "1", "1", "8", "64"])


def test_command_line_prints_tables_and_writes_json(tmp_path, capsys):
    path = tmp_path / "results.json"
    arguments = ["-w", "tiny-add", "-b", "eager", "--device", "cpu", "--duration", "0", "--profile"]
    assert main([*arguments, "--json", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "| tiny-add | eager |" in printed
    assert "aten::add" in printed
    assert [row["status"] for row in json.loads(path.read_text())["results"]] == ["ok"]
