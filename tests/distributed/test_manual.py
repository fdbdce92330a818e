import os
import re
from pathlib import Path

from ranks import on_ranks

from benchmarks import distributed, distributed_scale
from benchmarks.workloads import models


@on_ranks(4)
def test_the_code_on_the_page_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "guide" / "distributed.md").read_text()
    script = tmp_path / f"page{os.getpid()}.py"
    script.write_text("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)))
    os.chdir(tmp_path)
    exec(compile(script.read_text(), script, "exec"), {"__name__": "page"})


@on_ranks(2)
def test_the_benchmark_agrees_with_pytorchs_wrappers():
    distributed.main(["--small", "--rounds", "1", "--device", "cpu", "--backends", "eager", "fulmen"])


@on_ranks(1, backend=None)
def test_the_needs_of_a_rank_are_computed_without_weights():
    shape = models.LLAMA_7B._replace(layers=2)
    whole = 2 * (2 * 32000 * 4096 + 2 * (4 * 4096 + 3 * 11008) * 4096)
    needs = distributed_scale.compute_needs(shape, 64, 1, 128, None)
    assert abs(needs.weights * 64 / whole - 1) < 1e-3 and 2 * whole < needs.sent < 3 * whole
