"""Runs clang-tidy, in parallel, on the project's own files in a build's compilation database.

Most of its time goes to the standard headers, so several files are checked as one translation unit.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BATCH_SIZE = 16
DEFINITION = re.compile(r"^(?!(?:using )?namespace|TEST)\w[^\n(={;]*?\b(\w+)(?:\[\w*\])? *(?:[(={;]|: )", re.MULTILINE)
PRECOMPILED_HEADER = re.compile(r" -Winvalid-pch .*cmake_pch\.hxx\S*")  # Clang cannot read GCC's.
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)


@dataclass
class Batch:
    flags: tuple[str, ...]
    folder: str
    sources: list[Path] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


def own_sources(build: Path) -> dict[Path, tuple[str, ...]]:
    """The flags of each. Leaves out nanobind, GoogleTest and generated files."""
    found = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file, words = Path(entry["file"]).resolve(), shlex.split(PRECOMPILED_HEADER.sub("", entry["command"]))
        if file.is_relative_to(ROOT / "src") or file.is_relative_to(ROOT / "tests"):
            found[file] = tuple(words[1 : words.index("-o")])
    return dict(sorted(found.items()))


def make_batches(sources: dict[Path, tuple[str, ...]]) -> list[Batch]:
    """Keeps apart the files that seem to define the same private name."""
    batches: list[Batch] = []
    for source, flags in sources.items():
        folder = source.relative_to(ROOT).parts[1]
        names = set(DEFINITION.findall("".join(UNNAMED_NAMESPACE.findall(source.read_text()))))
        alike = (x for x in batches if (x.flags, x.folder) == (flags, folder) and len(x.sources) < BATCH_SIZE)
        batch = next((x for x in alike if x.names.isdisjoint(names)), None)
        if batch is None:
            batches.append(batch := Batch(flags, folder))
        batch.sources.append(source)
        batch.names |= names
    return batches


def count_failures(sources: list[Path], flags: tuple[str, ...]) -> int:
    """Files may fail only because they are together, so a finding counts once it shows in a file alone."""
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{source}"\n' for source in sources)
        unit.flush()
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", unit.name, "--", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 0:
        return 0
    if len(sources) == 1:
        print(result.stdout or result.stderr, flush=True)
        return 1
    named = [source for source in sources if f"{source}:" in result.stdout]
    others = [source for source in sources if source not in named]
    parts = [[source] for source in named] + [others] if 0 < len(named) <= 3 else [sources[::2], sources[1::2]]
    return sum(count_failures(part, flags) for part in parts if part)


def main(build: str, *files: str) -> int:
    sources = own_sources(Path(build))
    sources = {file: sources[file] for file in (Path(name).resolve() for name in files)} or sources
    batches = sorted(make_batches(sources), key=lambda batch: -len(batch.sources))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = sum(pool.map(lambda batch: count_failures(batch.sources, batch.flags), batches))
    print(f"clang-tidy: findings in {failures} of {len(sources)} files")
    return 1 if failures else 0


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: tidy.py BUILD_FOLDER [FILE...]")
    sys.exit(main(*sys.argv[1:]))
