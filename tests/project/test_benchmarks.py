import json
import re
from xml.etree import ElementTree

import pytest
import torch

import fulmen
from benchmarks import attention, chart, hostile, prompts, speculation, survey
from benchmarks.__main__ import main
from benchmarks.runner import backends, report
from benchmarks.runner.isolation import measure_in_fresh_processes
from benchmarks.runner.measure import measure
from benchmarks.runner.records import Job, Result
from benchmarks.workloads.cases import Case, Training
from benchmarks.workloads.table import WORKLOADS

CORE = [name for name, workload in WORKLOADS.items() if workload.suite == "core"]
WIDE = [name for name, workload in WORKLOADS.items() if workload.suite == "wide"]


def small_job(workload, backend, **options):
    return Job(workload, backend, "cpu", small=True, duration=0, **options)


@pytest.mark.parametrize("backend", ["eager", "fulmen"])
@pytest.mark.parametrize("workload", [*CORE, "generate-beams", "generate-sampled", "train-graph", "train-lora"])
def test_workload_runs(workload, backend):
    result = measure(small_job(workload, backend))
    assert result.status == "ok", result.reason
    assert result.fallback is None
    assert None not in (result.median_seconds, result.slowest_early_seconds, result.error_against_eager)
    assert (result.error_against_float32 is None) == WORKLOADS[workload].large


@pytest.mark.parametrize("name", WIDE)
def test_wide_workload_passes_its_own_check(name):
    workload = WORKLOADS[name]
    case = workload.build("cpu", small=True)
    with torch.set_grad_enabled(isinstance(case, Training)):
        errors = case.check(case.eager_results(), workload.tolerance, case.in_float32())
    assert errors.against_float32 < workload.tolerance


@pytest.mark.parametrize("name", ["bert", "train-gpt2", "train-nerf"])
def test_reference_is_free_of_half_precision(name):
    case = WORKLOADS[name].build("cpu", small=True)
    reference, dtypes = case.in_float32(), set()
    for module in reference.model.modules():
        module.register_forward_hook(lambda module, inputs, output: dtypes.add(getattr(output, "dtype", None)))
    errors = case.check(case.eager_results(), 0.0, reference)
    assert dtypes - {None} == {torch.float32}
    assert errors.against_float32 == errors.eager_against_float32 > errors.against_eager == 0


def test_row_that_falls_back_is_timed_and_says_so(monkeypatch):
    monkeypatch.setattr(backends, "fallback_reason", lambda compiled: "a reason")
    result = measure(small_job("tiny-add", "fulmen"))
    assert result.median_seconds is not None
    assert report.progress_line(result).endswith("falls back: a reason")


def test_check_that_runs_out_of_memory_is_repeated_in_a_turn_of_its_own(monkeypatch):
    events, check = [], Case.check

    def check_once_there_is_memory(*arguments):
        events.append("check")
        if events.count("check") == 1:
            raise torch.OutOfMemoryError
        return check(*arguments)

    monkeypatch.setattr(Case, "check", check_once_there_is_memory)
    assert measure(small_job("tiny-add", "eager"), lambda: events.append("wait")).status == "ok"
    assert events == ["wait", "wait", "check", "wait", "check"]


@pytest.mark.parametrize("workload", [name for name, workload in WORKLOADS.items() if workload.symbolic])
def test_symbolic_row_keeps_its_symbols(workload):
    result = measure(small_job(workload, "fulmen-symbolic"))
    assert result.status == "ok", result.reason


def test_unknown_plugin_is_unavailable_in_fulmen():
    assert measure(small_job("mlp", "fulmen+no-such-plugin")).status == "unavailable"


def test_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(backends, "prepare", lambda backend, case: fulmen.jit(lambda a, b: a - b))
    result = measure(small_job("tiny-add", "fulmen"))
    assert (result.status, result.median_seconds) == ("failed", None)
    assert "differ from eager" in result.reason


@pytest.mark.parametrize("with_float32", [False, True])
def test_check_rejects_one_wrong_or_missing_gradient(with_float32):
    workload, name = WORKLOADS["train-1b"], "model.layers.0.self_attn.k_proj.weight.grad"
    case = workload.build("cpu", small=True)
    reference = case.in_float32() if with_float32 else None
    results = case.results(case.run(case.model))
    case.check(results, workload.tolerance, reference)
    gradient = results.pop(name)
    for wrong in ({name: gradient * 1.2}, {name: gradient * torch.nan}, {name: gradient.float()}, {}):
        with pytest.raises(AssertionError, match="k_proj"):
            case.check(results | wrong, workload.tolerance, reference)


@torch.no_grad()
@pytest.mark.parametrize(("name", "rank"), [("generate-8b", 128), ("generate-beams", 128), ("generate-sampled", 255)])
def test_check_rejects_one_wrong_token(name, rank):
    workload = WORKLOADS[name]
    case = workload.build("cpu", small=True)
    tokens = case.run(case.model)
    case.check(case.results(tokens), workload.tolerance)
    tokens[0, -1] = case.model(tokens[:, :-1]).logits[0, -1].argsort(descending=True)[rank]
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


def test_suite_is_summarised_by_its_geometric_mean_and_worst_row():
    times = {"a": (1, 8, 16), "b": (2, 4, 1)}
    results = [
        Result(workload, backend, median_seconds=seconds)
        for workload, row in times.items()
        for backend, seconds in zip(("fulmen", "eager", "default"), row, strict=True)
    ]
    results += [Result("a", "fulmen", median_seconds=9, is_baseline=True), Result("c", "fulmen", "failed")]
    assert (
        report.suite_summary("wide", results) == "wide suite: geometric mean 2.00x (rows: 2); worst b, 0.50x; without c"
    )


def test_baseline_runs_the_package_in_its_folder(tmp_path):
    (tmp_path / "fulmen").mkdir()
    (tmp_path / "fulmen" / "__init__.py").write_text("raise ImportError('the other build')")
    (result,) = measure_in_fresh_processes([small_job("tiny-add", "fulmen", baseline=str(tmp_path))], timeout=300)
    assert (result.is_baseline, result.reason) == (True, "ImportError: the other build")


def test_costs_are_shown_as_multiples_of_the_baselines():
    ours = Result("a", "fulmen", median_seconds=3, first_call_seconds=1, kernels=[("x", 2, 1.0), ("y", 4, 1.0)])
    baseline = Result("a", "fulmen", median_seconds=2, first_call_seconds=4, kernels=[("x", 3, 8.0)], is_baseline=True)
    assert "| a | fulmen | 1.500 | 0.250 |  | 2.000 | 0.250 |" in report.baseline_table([ours, baseline])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--baseline docs", "docs does not hold the package"), ("-s wide -w mlp", "none of these workloads")],
)
def test_bad_selection_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main([*arguments.split(), "--device", "cpu"])
    assert message in capsys.readouterr().err


def test_chart_draws_each_ratio_and_escapes_names():
    rows = [("a<b", "fulmen", 0.001), ("a<b", "eager", 0.004), ("a<b", "graphs", 0.003), ("alone", "fulmen", 0.002)]
    results = [Result(workload, backend, median_seconds=seconds) for workload, backend, seconds in rows]
    texts = [text.text for text in ElementTree.fromstring(chart.draw(results, "R&D")).findall("{*}text")]
    assert texts[1:] == ["a<b", "3.00x: 1 ms against 3 ms (graphs)"]


def test_row_that_takes_too_long_fails():
    (result,) = measure_in_fresh_processes([small_job("tiny-add", "eager")], timeout=0)
    assert (result.status, result.reason) == ("failed", "no result after 0 s")


def test_rows_that_take_turns_survive_a_failed_one_and_come_as_they_end():
    jobs = [small_job("tiny-add", "eager", turns=3), small_job("no-such-workload", "eager", turns=3)]
    assert [result.status for result in measure_in_fresh_processes(jobs, timeout=300)] == ["failed", "ok"]


def test_prompts_are_timed_for_each_format_and_length(capsys):
    assert prompts.main(["--formats", "int8", "--lengths", "3", "9", "--device", "cpu", "--duration", "0"]) == 0
    assert re.search(r"\| int8 \| [\d.]+x \| [\d.]+x \|", capsys.readouterr().out)


def test_a_step_with_a_tree_is_timed_beside_a_plain_one(capsys):
    assert speculation.main(["cost", "--nodes", "3", "--tokens", "20", "--device", "cpu"]) == 0
    assert re.search(r"\| 3 (\| [\d.]+ ms ){2}\| [\d.]+ \|", capsys.readouterr().out)


@pytest.mark.parametrize("kind", ["causal", "masked"])
def test_attention_is_timed_only_where_fulmen_has_kernels(kind, capsys, monkeypatch):
    monkeypatch.setenv("FULMEN_CPU_PRODUCTS", "fulmen")
    assert attention.main(["--shape", "4", "4", "2", "100", "64", "--kind", kind, "--turns", "1"]) == 0
    assert re.search(r"\| 4 \| 4 \| 2 \| 100 \| 64 (\| [\d.]+ \w+, [\d.]+x ){2}\|", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="leaves attention of this shape to PyTorch"):
        attention.main(["--shape", "1", "1", "1", "8", "64"])


@pytest.mark.filterwarnings("ignore::fulmen.FallbackWarning")
def test_a_hostile_program_is_timed_beside_eager():
    measured = hostile.measure(hostile.new_text_as_an_argument, seconds=0)
    assert measured.steps == hostile.TURNS > measured.misses > 0
    assert measured.whole_run > 0 and measured.last_quarter > 0


def test_the_survey_checks_a_model_and_lists_what_pytorch_runs(capsys):
    assert survey.main(["-m", "image-decoder", "--modes", "inference", "--device", "cpu", "--duration", "0"]) == 0
    printed = capsys.readouterr().out
    assert "| image-decoder | inference | f32 |" in printed and "| PyTorch's `convolution` |" in printed


def test_command_line_prints_tables_and_writes_json(tmp_path, capsys):
    path = tmp_path / "results.json"
    arguments = ["-w", "tiny-add", "-b", "eager", "--device", "cpu", "--duration", "0", "--profile"]
    assert main([*arguments, "--json", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "| tiny-add | eager |" in printed
    assert "aten::add" in printed
    assert [row["status"] for row in json.loads(path.read_text())["results"]] == ["ok"]
