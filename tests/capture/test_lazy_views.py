"""Lazily conjugated and negated views."""

import pytest
import torch

from checks import assert_same, gradients, segment_count, strict

PROGRAMS = {
    "a product": lambda z: (z * z.conj()).real + (z.mH @ z).imag.sum(),
    "parts": lambda z: (z.conj().real * 2, z.conj().imag.relu(), z.conj().conj() + 1),
    "views are returned": lambda z: (z.conj(), z.conj().imag, z.mH[1:], z.conj().resolve_conj()),
    "bits": lambda z: (z.conj().is_conj(), z.conj().imag.is_neg(), z.conj().reshape(-1).is_conj(), z.mH.contiguous()),
    "a write to the base": lambda z: ((y := z * 2).conj(), (view := y.conj().imag), y.mul_(2j), view + 1),
    "a write to the view": lambda z: ((y := z * 2).conj().imag.add_(1), y.conj().mul_(1j), y * 1),
    "an inverse transform": lambda z: torch.fft.ifft(z).imag.exp() + torch.fft.ihfft(z.real).real.sum(),
    "across a value read": lambda z: (view := z.conj().imag, view.sum().item(), view.sin(), view.data.t()),
}


def bits(results):
    return [(x.is_conj(), x.is_neg()) for x in results if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_on_plain_and_conjugated_inputs(name, grad, device):
    fn = PROGRAMS[name]
    compiled = strict(fn)
    for is_lazy in (False, True, False, True):
        z = torch.randn(3, 4, dtype=torch.cfloat, device=device, requires_grad=grad)
        got, want = (function(z.conj() if is_lazy else z) for function in (compiled, fn))
        torch.testing.assert_close(got, want)
        assert bits(got) == bits(want)
        torch.testing.assert_close(gradients(got, z), gradients(want, z))


def test_a_conjugate_needs_no_segment_of_its_own():
    compiled = strict(PROGRAMS["a product"])
    compiled(torch.randn(3, 4, dtype=torch.cfloat))
    assert segment_count(compiled) == 1


def test_a_negated_input_is_read_and_written(device):
    def fn(x):
        return x.t().sin() + 1, x[0].mul_(2).add_(1), x.sum()

    compiled = strict(fn)
    for negates in (False, True, True):
        z = torch.randn(3, 4, dtype=torch.cfloat, device=device)
        mine, theirs = z.clone(), z.clone()
        got, want = (f((x.conj() if negates else x).imag) for f, x in ((compiled, mine), (fn, theirs)))
        assert_same((got, mine), (want, theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32, torch.float32])
def test_a_negated_view_after_a_plain_input(dtype, device):
    compiled, x = strict(lambda x: x + 1), torch.arange(6, device=device).to(dtype)
    for given in (x, torch._neg_view(x), x):
        assert_same(compiled(given), given + 1)


def test_a_conjugate_cannot_be_viewed_as_real():
    with pytest.raises(RuntimeError, match="unresolved conjugated"):
        strict(lambda z: torch.view_as_real(z.conj()))(torch.ones(2, dtype=torch.cfloat))
