"""Builds the last commit as a user would get it, and tries it in new environments outside the checkout.

    python tools/check_install.py [PYTHON ...]

The sdist, the wheel and the git repository are each installed for the first interpreter, and run the README's example.
That one wheel then runs the smoke tests under every interpreter, which must all be of one minor version.
An environment inherits its interpreter's packages, so those decide the versions of torch and transformers.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SMOKE_TESTS = [
    *(f"tests/api/test_{name}.py" for name in ("api", "plugins")),
    *(f"tests/capture/test_{name}.py" for name in ("modes", "mutation", "result_layouts", "value_guards")),
    *(f"tests/fusion/test_{name}.py" for name in ("cpu_attention", "fusion")),
    *(f"tests/gradients/test_{name}.py" for name in ("autograd", "kinks", "whole_step")),
    "tests/generation/test_generation.py",
    "tests/project/test_package.py",
    "tests/conformance/test_programs.py",
    "tests/distributed/test_plugin_pairs.py",
    "--deselect=tests/generation/test_generation.py::test_pretrained_models_give_eagers_tokens",
]


def run(*command: object, folder: Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([str(word) for word in command], cwd=folder, env=variables, check=True)


def environment(base: str, folder: Path, *requirements: object) -> Path:
    """Gives its interpreter. The path file lets `base` be a virtual environment itself."""
    run(base, "-m", "venv", folder, folder=folder.parent)
    inherited = subprocess.check_output([base, "-c", "import site; print(*site.getsitepackages(), sep='\\n')"])
    next(folder.glob("lib/*/site-packages")).joinpath("inherited.pth").write_bytes(inherited)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *requirements, folder=folder)
    return python


def run_readme(python: Path, clone: Path, folder: Path) -> None:
    example = re.findall(r"^```python\n(.*?)^```", (clone / "README.md").read_text(), re.DOTALL | re.MULTILINE)[0]
    checks = "import sys\nassert fulmen.__file__.startswith(sys.prefix)\nassert fulmen.examine.get_fusions("
    script = folder / "readme.py"
    script.write_text(f"{example}{checks}fulmen.last_backward_traces(compiled)[-1])\n")
    run(python, "-W", "error:Fulmen", script, folder=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("interpreters", nargs="*", default=[sys.executable], metavar="PYTHON")
    interpreters = [os.path.abspath(path) for path in parser.parse_args().interpreters]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        clone, built = folder / "clone", folder / "dist"
        run("git", "clone", "--quiet", ROOT, clone, folder=folder)
        builder = environment(interpreters[0], folder / "builder", "build")
        run(builder, "-m", "build", "--quiet", "--outdir", built, clone, folder=folder)  # The wheel is the sdist's.
        (wheel,), (sdist,) = built.glob("*.whl"), built.glob("*.tar.gz")
        for route, source in {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}.items():
            run_readme(environment(interpreters[0], folder / route, source), clone, folder)
            print(f"Installed from the {route}, the README's example runs.", flush=True)
        for index, base in enumerate(interpreters):
            python = environment(base, folder / f"smoke{index}", wheel, "pytest", "transformers")
            run(python, "-m", "fulmen", folder=folder)
            run(python, "-m", "pytest", "--quiet", *SMOKE_TESTS, folder=clone)
            print(f"{wheel.name} passes the smoke tests under {base}.", flush=True)


if __name__ == "__main__":
    main()
