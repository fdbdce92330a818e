"""The README, the performance page and the chart show what the file of figures holds."""

import json
import shutil
from dataclasses import asdict

import pytest

from benchmarks import publish
from benchmarks.__main__ import published_peers
from benchmarks.figures.blocks import H100, blocks
from benchmarks.figures.store import PATH, Store
from benchmarks.runner.comparisons import with_fastest_peers
from benchmarks.runner.isolation import ROOT
from benchmarks.runner.records import Result
from benchmarks.workloads.table import WORKLOADS

FILES = (PATH, publish.CHART, *publish.PAGES)


@pytest.fixture
def root(tmp_path):
    for path in FILES:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, tmp_path / path)
    return tmp_path


def write_run(root, rows, **changes):
    run = {"machine": H100, "versions": {"torch": "9.9"}, "commit": "abc1234", "small": False}
    (root / "run.json").write_text(json.dumps(run | {"results": [asdict(row) for row in rows]} | changes))
    return str(root / "run.json")


def test_pages_and_chart_are_up_to_date():
    stale = [str(path) for path, text in publish.derived_files(ROOT).items() if (ROOT / path).read_text() != text]
    assert not stale, "run python -m benchmarks.publish"


def test_every_block_is_on_a_page():
    shown = [name for page in publish.PAGES for name in publish.BLOCK.findall((ROOT / page).read_text())]
    assert sorted(shown) == sorted(blocks(Store.load(ROOT)))


def test_mean_leaves_out_no_workload_of_the_wide_suite():
    compared = {row.ours.workload for row in with_fastest_peers(Store.load(ROOT).on(H100))}
    assert compared >= {name for name, workload in WORKLOADS.items() if workload.suite == "wide"}


def test_published_run_replaces_its_rows_everywhere(root):
    before = Store.load(root).figures
    slow = Result("train-nerf", "fulmen", median_seconds=77.7, first_call_seconds=1, fallback="a reason")
    baseline = Result("train-nerf", "fulmen", median_seconds=1e-6, is_baseline=True)
    assert publish.main([write_run(root, [slow, baseline])], root) == 0
    (changed,) = [new for new, old in zip(Store.load(root).figures, before, strict=True) if new != old]
    assert (changed.median_seconds, changed.commit, changed.versions) == (77.7, "abc1234", {"torch": "9.9"})
    for path in (publish.CHART, *publish.PAGES):
        assert "77.7 s" in (root / path).read_text()
    assert "Its worst, `train-nerf`" in (root / "README.md").read_text()
    assert "77.7 s, falls back" in (root / "docs/performance.md").read_text()


@pytest.mark.parametrize(
    ("results", "changes", "message"),
    [
        ([], {"small": True}, "--small"),
        ([], {"commit": None}, "names no commit"),
        ([], {"results": [{"name": "vit"}]}, "did not write it"),
        ([Result("vit", "fulmen", "failed")], {}, "no time for vit / fulmen"),
        ([Result("unknown", "fulmen", median_seconds=1)], {}, "'unknown'"),
    ],
)
def test_unfit_run_is_refused_and_changes_nothing(root, results, changes, message, capsys):
    with pytest.raises(SystemExit):
        publish.main([write_run(root, results, **changes)], root)
    assert message in capsys.readouterr().err
    assert all((root / path).read_text() == (ROOT / path).read_text() for path in FILES)


def test_published_peers_stand_in_only_where_none_ran():
    results = [Result("vit", "fulmen"), Result("bert", "fulmen"), Result("bert", "eager")]
    assert {(row.workload, row.backend) for row in published_peers(results, H100)} == {
        ("vit", "eager"),
        ("vit", "default"),
    }
    assert published_peers(results, "another card") == []
