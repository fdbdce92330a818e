import inspect

import generation_programs
import programs
import pytest
import python_programs
import tensor_programs
import torch
import training_programs
from torch.utils._pytree import keystr, tree_flatten_with_path

import fulmen
from checks import strict

CASES = {
    name: case
    for module in (programs, generation_programs, python_programs, tensor_programs, training_programs)
    for name, case in vars(module).items()
    if inspect.isfunction(case) and list(inspect.signature(case).parameters) == ["jit"]
}

# PyTorch runs these, or some of their calls.
FALL_BACK = {
    "python_progress_bar_in_loop",
    "python_timer_in_forward",
}


def observe(case, jit):
    torch.manual_seed(0)
    return {keystr(path): value for path, value in tree_flatten_with_path(case(jit))[0]}


@pytest.mark.filterwarnings("ignore:var_mean", "ignore::fulmen.FallbackWarning")
@pytest.mark.parametrize("name", CASES)
def test_program_behaves_as_in_eager(name):
    want = observe(CASES[name], lambda fn: fn)
    got = observe(CASES[name], fulmen.jit if name in FALL_BACK else strict)
    assert got.keys() == want.keys()
    for path, value in want.items():
        assert type(got[path]) is type(value), path
        if isinstance(value, torch.Tensor | float):
            torch.testing.assert_close(got[path], value, equal_nan=True, msg=lambda text, path=path: f"{path}: {text}")
        else:
            assert got[path] == value, path
