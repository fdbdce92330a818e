"""What an installation offers besides the compiler: a quiet import, a command, types and a reference."""

import ast
import importlib
import os
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import fulmen
from fulmen import _C
from fulmen.__main__ import main

ROOT = Path(__file__).parents[2]
PACKAGE = Path(fulmen.__file__).parent


def test_importing_loads_little_and_leaves_the_gpu_and_the_disk_alone(tmp_path):
    program = """
import sys, torch
def libraries():
    return {line.split()[-1] for line in open("/proc/self/maps") if "/" in line}
modules, mapped = set(sys.modules), libraries()
import fulmen
print({"modules": set(sys.modules) - modules, "libraries": libraries() - mapped, "cuda": torch.cuda.is_initialized()})
"""
    environment = os.environ | {"FULMEN_CACHE_DIR": str(tmp_path / "cache")}
    added = ast.literal_eval(subprocess.check_output([sys.executable, "-c", program], env=environment, text=True))
    assert {name.partition(".")[0] for name in added["modules"]} - sys.stdlib_module_names == {"fulmen"}
    assert not {"fulmen.distributed", "fulmen.dynamo", "fulmen.precision"} & added["modules"]
    assert not [path for path in added["libraries"] if re.search(r"cuda|nvrtc|nvidia", Path(path).name)]
    assert not added["cuda"] and not list(tmp_path.iterdir())


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("FULMEN_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def report(capsys):
    main([])
    return {line[:14].strip(): line[14:] for line in capsys.readouterr().out.splitlines()}


def test_the_command_reports_the_machine(kernels, capsys):
    rows = report(capsys)
    assert rows["Fulmen"].startswith(fulmen.__version__) and rows["torch"].startswith(torch.__version__)
    assert ("GPU 0" if torch.cuda.is_available() else "GPU") in rows
    assert re.match(r"\d+\.\d+, in .*libnvrtc" if _C.cuda_compiler_available() else "none that works", rows["NVRTC"])
    assert rows["C++ compiler"].endswith(" ".join(_C.cpu_compiler()))
    assert re.fullmatch(rf"{re.escape(str(kernels))}, 1 kernel, [\d.]+ KiB of 512.0 MiB", rows["Cache"])


def test_the_command_reports_what_is_wrong(kernels, capsys, monkeypatch):
    kernels.mkdir()
    kernels.chmod(0o777)
    monkeypatch.setenv("CXX", "no such compiler")
    rows = report(capsys)
    assert rows["C++ compiler"] == 'none that works: CXX is "no such compiler", which is not a program'
    assert rows["Cache"] == f"{kernels}, not used: other users can write to it"
    with pytest.raises(SystemExit, match=r"Cannot clear the cache .*: other users can write to it"):
        main(["--clear-cache"])
    monkeypatch.setenv("FULMEN_CACHE_SIZE", "much")
    with pytest.raises(SystemExit, match="FULMEN_CACHE_SIZE must be"):
        main([])


def test_clearing_the_cache_removes_nothing_else(kernels, capsys):
    assert _C.cpu_compiler_available()
    mine = [kernels / "notes.txt", kernels / "fulmen-master", kernels / ("a" * 16) / "notes.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    main(["--clear-cache"])
    assert capsys.readouterr().out.startswith("Removed 1 kernel, ")
    assert {path for path in kernels.rglob("*") if path.is_file()} == set(mine)


def test_there_is_one_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == fulmen.__version__


def test_types_are_shipped():
    assert (PACKAGE / "py.typed").is_file()
    stub = ast.parse((PACKAGE / "_C.pyi").read_text())
    names = {
        getattr(node, "name", None) or node.target.id
        for node in stub.body
        if not isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert names == {name for name in vars(_C) if not name.startswith("__")}, "run tools/write_stub.py"


def test_the_stub_has_the_extensions_signatures():
    pytest.importorskip("nanobind")
    pytest.importorskip("ruff")
    written = runpy.run_path(str(ROOT / "tools" / "write_stub.py"))["stub_text"]()
    assert (PACKAGE / "_C.pyi").read_text() == written, "run tools/write_stub.py"


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs" / "reference" / "api.md").read_text()
    sections = dict(re.findall(r"^## `([\w.]+)`\n(.*?)(?=^## |\Z)", page, re.DOTALL | re.MULTILINE))
    assert "fulmen" in sections
    for module, text in sections.items():
        named = {f"{module}.{name}" for name in re.findall(r"`(\w+)[`(]", text)}
        public = importlib.import_module(module)
        assert all(hasattr(public, name) and name in dir(public) for name in public.__all__)
        assert {f"{module}.{name}" for name in public.__all__} - named - sections.keys() == set()
