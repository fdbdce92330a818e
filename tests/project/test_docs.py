"""Runs the Python blocks of the manual's pages, each page as one script."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs" / "guide"
PAGES = [
    "inspecting.md",
    "profiling.md",
    "executors.md",
    "function-transforms.md",
    "plugins.md",
    "precision.md",
    "torch-compile.md",
    "training.md",
    "transforms.md",
]


@pytest.mark.filterwarnings("error::fulmen.FallbackWarning")
@pytest.mark.parametrize("page", PAGES)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert any("assert" in block for block in blocks)
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
