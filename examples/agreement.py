"""Compares a compiled program's results with eager's. The benchmarks use it too."""

from collections.abc import Mapping

import torch

# Bounds on a tensor's relative error. A fused kernel rounds once where eager rounds after every op, so the two differ
# by about eager's own rounding error. In bf16 that reaches 0.05 in the gradients of a 16-layer Llama.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.1}


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Measured over the whole tensor, since single elements can cancel to nothing. NaN if `expected` is all zeros."""
    actual, expected = actual.detach().float(), expected.detach().float()
    scale = expected.norm().item()
    return (actual - expected).norm().item() / scale if scale else float("nan")


def check_agreement(
    actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], tolerance: float
) -> float:
    """Returns the largest relative error. Raises AssertionError if one is above `tolerance`, or not a number."""
    if actual.keys() != expected.keys():
        raise AssertionError(f"only one side has {sorted(actual.keys() ^ expected.keys())}")
    errors = {}
    for name, want in expected.items():
        got = actual[name]
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            raise AssertionError(f"{name} is {got.dtype} {list(got.shape)}; eager's is {want.dtype} {list(want.shape)}")
        errors[name] = relative_error(got, want)
    if wrong := [f"{name} by {error:.3g}" for name, error in errors.items() if not error <= tolerance]:
        raise AssertionError(
            f"{len(wrong)} of {len(errors)} tensors differ from eager by more than {tolerance}: {', '.join(wrong[:4])}"
        )
    return max(errors.values())


def token_shortfall(logits: torch.Tensor, chosen: torch.Tensor, least: torch.Tensor) -> float:
    """The most that a chosen token's logit is below `least`, in units of the best logit's lead over the average."""
    logits = logits.float()
    shortfall = (least - logits.gather(-1, chosen[..., None]).squeeze(-1)).clamp(min=0)
    return (shortfall / (logits.amax(-1) - logits.mean(-1))).max().item()


def check_tokens(logits: torch.Tensor, tokens: torch.Tensor, start: int, tolerance: float) -> float:
    """Scores each of the tokens from `start` on with eager's `logits` for the same sequences.

    Comparing sequences would not work: rounding decides a near tie, and everything after it differs. A token's error
    is 0 if it is eager's best and 1 if it is only as good as the average token. Returns the largest.
    """
    logits = logits[:, start - 1 : -1]
    error = token_shortfall(logits, tokens[:, start:], logits.amax(-1))
    if not error <= tolerance:
        raise AssertionError(f"a generated token falls {error:.3g} short of eager's best; the limit is {tolerance}")
    return error


def take_gradients(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Removes the gradients from the model, so that the next backward pass starts from none."""
    gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad()
    return gradients
