"""A large sum of a broadcast product is a matmul, with the precision of the sum."""

import random

import pytest
import torch

import fulmen
from checks import check, gradients, names, strict


def matmuls(traces):
    return names(traces[-1]).count("exact_bmm")


def random_operands(chance, device):
    """Each dimension is in both factors or in one, and is summed or kept."""
    roles = [("ab", True, 32), ("a", False, 64), ("b", False, 32), ("ab", False, 16)]
    roles += [(chance.choice(["a", "b", "ab"]), chance.random() < 0.5, 2) for _ in range(2)] + [("ab", False, 1)]
    chance.shuffle(roles)

    def factor(name):
        sizes = [size if name in owners else 1 for owners, _, size in roles]
        order = chance.sample(range(len(sizes)), len(sizes))
        return torch.empty_permuted(sizes, order, device=device).normal_().requires_grad_()

    return factor("a"), factor("b"), [dim for dim, (_, is_summed, _) in enumerate(roles) if is_summed]


@pytest.mark.parametrize("seed", range(8))
def test_any_arrangement_of_dimensions_and_its_gradients(seed, device):
    a, b, dims = random_operands(random.Random(seed), device)
    compiled = check(lambda a, b: (a.tanh() * b).sum(dims, keepdim=seed % 2 == 0) / 16, a, b)
    assert (matmuls(fulmen.last_traces(compiled)), matmuls(fulmen.last_backward_traces(compiled))) == (1, 2)


def scores(queries, keys):
    return (queries[:, :, None] * keys[:, None]).sum(-1)


def test_symbolic_sizes_share_a_compilation(device):
    compiled = strict(scores, dynamic=True)
    for length in (130, 77, 2):
        queries, keys = (torch.randn(5, length + extra, 64, device=device).requires_grad_() for extra in (0, 9))
        got, want = compiled(queries, keys), scores(queries, keys)
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(*(gradients(y, [queries, keys]) for y in (got, want)), atol=1e-4, rtol=1e-4)
    assert fulmen.cache_misses(compiled) == matmuls(fulmen.last_traces(compiled)) == 1


def test_allowing_tf32_costs_no_precision(device):
    queries, keys = torch.randn(2, 4, 128, 128, device=device)
    compiled, want = strict(scores), scores(queries.double(), keys.double())
    try:
        for precision in ("highest", "medium"):
            torch.set_float32_matmul_precision(precision)
            for _ in range(4):  # Until a CUDA graph runs.
                torch.testing.assert_close(compiled(queries, keys).double(), want, atol=1e-4, rtol=1e-5)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert matmuls(fulmen.last_traces(compiled)) == 1


def test_bfloat16_is_no_further_from_the_truth_than_eager(device):
    queries, keys = torch.randn(2, 4, 128, 128, device=device).bfloat16()
    compiled, want = strict(scores), scores(queries.double(), keys.double())
    assert (compiled(queries, keys) - want).norm() <= (scores(queries, keys) - want).norm()
    assert matmuls(fulmen.last_traces(compiled)) == 1


def test_float16_overflows_as_in_eager(device):
    queries, keys = torch.zeros(2, 4, 128, 128, device=device, dtype=torch.float16)
    queries[0, 0, :2], keys[0, 0, 0], keys[0, 0, 1] = 300, 300, -300
    assert strict(scores)(queries, keys)[0, 0, 0].isnan()


def test_a_sum_with_no_reuse_stays_one_kernel(device):
    matrix = torch.randn(1024, 4096, device=device)
    check(lambda a, b: (a * b).sum(-1) / 64, matrix, matrix[0].clone(), kernels=1)
