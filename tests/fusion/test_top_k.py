"""`topk` on short rows. Without a GPU, the cases are still compiled for one."""

import pytest
import torch

from checks import strict
from gpu_kernels import BF16, F16, F32, cuda_kernels


@pytest.mark.parametrize(("largest", "is_sorted"), [(True, True), (False, True), (True, False)])
@pytest.mark.parametrize(
    ("rows", "length", "count", "dtype"),
    [(1, 128, 8, F32), (37, 8, 2, BF16), (5000, 60, 4, F32), (301, 1000, 32, F16), (9, 5, 5, F32), (70, 33, 1, BF16)],
    ids=str,
)
def test_ties_and_nans_go_as_in_eager(rows, length, count, dtype, largest, is_sorted, device):
    def fn(x):
        return x.topk(count, largest=largest, sorted=is_sorted)

    compiled = strict(fn)
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.0], device=device)
    distinct = torch.randn(rows, length, device=device)
    for x in (distinct, (distinct * 2).round() + 0.0, odd[torch.randint(len(odd), (rows, length))]):
        torch.testing.assert_close(compiled(x.to(dtype)), fn(x.to(dtype)), rtol=0, atol=0, equal_nan=True)
    assert cuda_kernels(compiled, device) == ["top_k"]


def test_pytorch_keeps_columns_and_long_rows(device):
    def fn(x):
        return x.topk(3, 0), x.topk(3)

    compiled, x = strict(fn), torch.randn(8, 2000, device=device)
    torch.testing.assert_close(compiled(x), fn(x))
    assert cuda_kernels(compiled, device) == []
