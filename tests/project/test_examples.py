import runpy
from pathlib import Path

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

from checks import NO_GPU
from examples.agreement import check_agreement

FOLDER = Path(__file__).parents[2] / "examples"
EXAMPLES = sorted({path.stem for path in FOLDER.glob("*.py")} - {"agreement", "common", "text"})


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_matches_eager_with_fused_kernels(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setattr("sys.argv", [name])
    try:
        runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
    except OSError as error:
        if isinstance(error.__cause__, LocalEntryNotFoundError):
            pytest.skip(f"its pretrained model cannot be had: {error}")
        raise
    assert "matches eager" in capsys.readouterr().out


def skip_unless_numba_compiles(cuda):
    def empty():
        pass

    try:
        cuda.jit(empty)[1, 1]()
    except AttributeError as error:
        pytest.skip(f"numba-cuda does not support this NumPy: {error}")


@NO_GPU
@pytest.mark.parametrize("library", ["triton", "cuda.bindings", "cupy", "numba.cuda", "pycuda.driver"])
def test_example_of_a_users_kernel_matches_eager(library, monkeypatch, capsys):
    module = pytest.importorskip(library)
    if library == "numba.cuda":
        skip_unless_numba_compiles(module)
    monkeypatch.syspath_prepend(FOLDER / "kernels")
    runpy.run_path(str(FOLDER / "kernels" / f"with_{library.partition('.')[0]}.py"), run_name="__main__")
    assert "matches eager" in capsys.readouterr().out


def test_agreement_returns_the_largest_error():
    ones = torch.ones(4)
    assert check_agreement({"a": ones, "b": ones * 1.01}, {"a": ones, "b": ones}, 0.02) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    "actual",
    [
        pytest.param({"a": torch.full((4,), 1.1)}, id="value"),
        pytest.param({"a": torch.tensor([1, 1, 1, torch.nan])}, id="nan"),
        pytest.param({"a": torch.ones(4, dtype=torch.float64)}, id="dtype"),
        pytest.param({"a": torch.ones(1, 4)}, id="shape"),
        pytest.param({}, id="missing"),
    ],
)
def test_agreement_rejects_a_difference(actual):
    with pytest.raises(AssertionError):
        check_agreement(actual, {"a": torch.ones(4)}, 0.02)


def test_agreement_with_zeros_proves_nothing():
    with pytest.raises(AssertionError):
        check_agreement({"a": torch.zeros(4)}, {"a": torch.zeros(4)}, 0.02)
