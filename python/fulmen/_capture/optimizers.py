"""The parts of `torch.optim` that would otherwise cut a trace or hide from fusion."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private


def number_in(tensor: Tensor) -> Any:
    """Asks the tracer for the number in a CPU tensor, if the prologue can compute it. Otherwise None."""
    raise NotImplementedError


def round_to_float32(number: float) -> float:
    return ctypes.c_float(number).value


def _get_value(step: Any) -> Any:
    if not isinstance(step, Tensor):
        return step
    number = number_in(step)
    return step.item() if number is None else number


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _store(tensor: Tensor, value: Tensor, found_inf: Tensor | None) -> None:
    tensor.copy_(value if found_inf is None else torch.where(found_inf.reshape(()) == 1, _wide(tensor), value))


def _direction(gradient: Tensor, maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None) -> Tensor:
    wide = _wide(gradient)
    if grad_scale is not None:
        wide = wide / grad_scale.reshape(())
        _store(gradient, wide, found_inf)
    return -wide if maximize else wide


def _fused_adam(decouples_decay: bool) -> Callable[..., None]:
    def update(
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        means: Sequence[Tensor],
        squares: Sequence[Tensor],
        peaks: Sequence[Tensor],
        steps: Sequence[Tensor],
        *,
        lr: Any,
        beta1: Any,
        beta2: Any,
        weight_decay: float,
        eps: float,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Tensor | None = None,
        found_inf: Tensor | None = None,
    ) -> None:
        lr = lr.reshape(()) if isinstance(lr, Tensor) else lr
        for i, parameter in enumerate(parameters):
            weight = _wide(parameter)
            gradient = _direction(gradients[i], maximize, grad_scale, found_inf)
            if weight_decay != 0 and decouples_decay:
                weight = weight * (1 - lr * weight_decay)
            elif weight_decay != 0:
                gradient = gradient + weight * weight_decay
            mean = _wide(means[i]) * beta1 + gradient * (1 - beta1)
            square = _wide(squares[i]) * beta2 + gradient * gradient * (1 - beta2)
            _store(means[i], mean, found_inf)
            _store(squares[i], square, found_inf)
            if amsgrad:
                square = torch.maximum(_wide(peaks[i]), square)
                _store(peaks[i], square, found_inf)
            step = steps[i].double().reshape(())
            step_size = ((1 - torch.full_like(step, beta1) ** step).reciprocal() * lr).to(weight.dtype)
            correction = (1 - torch.full_like(step, beta2) ** step).sqrt().to(weight.dtype)
            _store(parameter, weight - step_size * mean / (square.sqrt() / correction + eps), found_inf)

    return update


def _fused_sgd(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    velocities: Sequence[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    lr = lr.reshape(()) if isinstance(lr, Tensor) else lr
    for i, parameter in enumerate(parameters):
        weight = _wide(parameter)
        gradient = _direction(gradients[i], maximize, grad_scale, found_inf)
        if weight_decay != 0:
            gradient = gradient + weight * weight_decay
        if velocities:
            velocity = gradient if is_first_step else _wide(velocities[i]) * momentum + gradient * (1 - dampening)
            _store(velocities[i], velocity, found_inf)
            gradient = gradient + velocity * momentum if nesterov else velocity
        _store(parameter, weight - gradient * lr, found_inf)


def _check_capture(optimizer: Any) -> None:
    """Eager then raises its own error."""
    is_capturing = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
    if is_capturing and not all(group["capturable"] for group in optimizer.param_groups):
        raise RuntimeError("this optimizer cannot be captured")


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    private.optimizer_number: _get_value,
    private.fused_adam: _fused_adam(decouples_decay=False),
    private.fused_adamw: _fused_adam(decouples_decay=True),
    private.fused_sgd: _fused_sgd,
}
# In later versions of torch it asks a stream object, which no guard can follow.
if private.capture_check and "current_stream" in private.capture_check.__code__.co_names:
    LOOKASIDES[private.capture_check] = _check_capture
