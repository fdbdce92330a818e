"""Runs clang-tidy, in parallel, on the project's own files in a build's compilation database."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def own_sources(build: Path) -> list[Path]:
    """Leaves out nanobind, GoogleTest and generated files."""
    entries = json.loads((build / "compile_commands.json").read_text())
    files = {Path(entry["file"]).resolve() for entry in entries}
    return sorted(file for file in files if file.is_relative_to(ROOT / "src") or file.is_relative_to(ROOT / "tests"))


def passes(build: Path, source: Path) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", "-p", build, source], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main(build: str, *files: str) -> int:
    sources = [Path(file) for file in files] or own_sources(Path(build))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(lambda source: passes(Path(build), source), sources)).count(False)
    print(f"clang-tidy: findings in {failures} of {len(sources)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: tidy.py BUILD_FOLDER [FILE...]")
    sys.exit(main(*sys.argv[1:]))
