"""A seeded sample of the chains of views."""

import pytest

from tests.sweeps import view_chains


@pytest.mark.parametrize("seed", range(12))
def test_random_chain_of_views(seed, device):
    assert view_chains.check_program(seed, device) == ""
