import inspect

import programs
import pytest
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

from checks import strict

CASES = {
    name: case
    for name, case in vars(programs).items()
    if inspect.isfunction(case) and list(inspect.signature(case).parameters) == ["jit"]
}


def observe(case, jit):
    torch.manual_seed(0)
    return {keystr(path): value for path, value in tree_flatten_with_path(case(jit))[0]}


@pytest.mark.filterwarnings("ignore:var_mean")
@pytest.mark.parametrize("name", CASES)
def test_program_behaves_as_in_eager(name):
    want = observe(CASES[name], lambda fn: fn)
    got = observe(CASES[name], strict)
    assert got.keys() == want.keys()
    for path, value in want.items():
        assert type(got[path]) is type(value), path
        if isinstance(value, torch.Tensor | float):
            torch.testing.assert_close(got[path], value, equal_nan=True, msg=lambda text, path=path: f"{path}: {text}")
        else:
            assert got[path] == value, path
