"""Adds runs to the published figures, and rewrites the README's rows, the docs' tables and the chart from them."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks import chart
from benchmarks.figures.blocks import H100, blocks, suite_on_h100
from benchmarks.figures.store import PATH, Store, read_run
from benchmarks.runner.isolation import ROOT

PAGES = (Path("README.md"), Path("docs/performance.md"))
CHART = Path("docs/h100.svg")
BLOCK = re.compile(r"<!-- figures: ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def derived_files(root: Path) -> dict[Path, str]:
    """What each file should hold, given the stored figures."""
    store = Store.load(root)
    texts = blocks(store)

    def fill(block: re.Match[str]) -> str:
        return f"<!-- figures: {block[1]} -->\n{texts[block[1]]}\n<!-- end -->"

    files = {page: BLOCK.sub(fill, (root / page).read_text()) for page in PAGES}
    return files | {CHART: chart.draw(suite_on_h100(store, "wide"), H100) + "\n"}


def main(arguments: list[str] | None = None, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, metavar="FILE", help="written by python -m benchmarks --json")
    store = Store.load(root)
    for path in parser.parse_args(arguments).runs:
        try:
            store = store.updated(read_run(path))
        except (OSError, ValueError) as error:
            parser.error(f"cannot publish {path}: {error}")
        except (KeyError, TypeError):
            parser.error(f"cannot publish {path}: python -m benchmarks --json did not write it")
    (root / PATH).write_text(store.text())
    for path, text in derived_files(root).items():
        (root / path).write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
