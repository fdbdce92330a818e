"""`torch.utils.checkpoint` inside compiled code. The interpreter runs these stand-ins.

Compiled backward recomputes a region's values by itself. A `Rerun` repeats its side effects, as eager's would.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._autograd import checkpoint_frames
from fulmen._autograd.result_hooks import BlindHook
from fulmen._capture.function_transforms import call_pullback
from fulmen._pytorch import private

_DEVICE_TYPES = ("cpu", "cuda")


def open_region(is_reentrant: bool) -> bool:
    """Tells the tracer, which answers whether a rerun will need the generators' states."""
    raise NotImplementedError


def close_region(outputs: list[Tensor], stops_early: bool, has_context: bool, preserves_draws: bool) -> Any:
    """Tells the tracer, which answers what there is to repeat: see `src/driver/tracer/checkpoints.cpp`."""
    raise NotImplementedError


def pending_reruns() -> list["Rerun"]:
    """Stands for the tracer's own list, and is never run."""
    raise NotImplementedError


def update_once(state: Tensor) -> Tensor:
    """Tells the tracer that a tensor is Fulmen's own bookkeeping, which a rerun leaves alone."""
    return state


class Rerun(BlindHook):
    """Runs `action(*arguments)` once in each backward pass that reaches one of the tensors."""

    def __init__(self, tensors: list[Tensor], action: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.tensors, self.action, self.arguments = tensors, action, arguments
        self.task = -1

    def run(self, keeps_graph: bool) -> None:
        arguments = self.arguments
        if not keeps_graph:
            self.tensors, self.arguments = [], ()
        if arguments:
            self.action(*arguments)

    def __call__(self, gradient: Tensor | None) -> None:
        task, self.task = self.task, private.current_graph_task()
        if task != self.task:
            self.run(private.keeps_graph())


def attach_reruns(reruns: list[Rerun]) -> None:
    """From the epilogue, where the tensors are real."""
    for rerun in reruns:
        tensors, rerun.tensors = rerun.tensors, []
        for tensor in tensors:
            if tensor.requires_grad:
                tensor.register_hook(rerun)


def _update(code: Any, operands: list[Tensor], numbers: tuple[Any, ...]) -> None:
    with torch.no_grad():
        call_pullback(code, operands, numbers)


def _generator_states() -> list[Tensor]:
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [torch.get_rng_state(), *[torch.cuda.get_rng_state(gpu) for gpu in gpus]]


def _set_generator_states(states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for gpu, state in enumerate(states[1:]):
        torch.cuda.set_rng_state(state, gpu)


def _call_again(function: Any, args: Any, kwargs: Any, contexts: list[Any], states: list[Tensor] | None) -> None:
    present = states and _generator_states()
    try:
        if states:
            _set_generator_states(states)
        _call_within([torch.enable_grad(), *contexts], function, args, kwargs)
    finally:
        if present:
            _set_generator_states(present)


def _call_within(contexts: list[Any], function: Any, args: Any, kwargs: Any) -> None:
    with contexts[0]:
        _call_within(contexts[1:], function, args, kwargs) if contexts[1:] else function(*args, **kwargs)


def _present_autocast() -> list[Any]:
    dtypes = {kind: torch.get_autocast_dtype(kind) for kind in _DEVICE_TYPES}
    return [torch.autocast(kind, dtype, torch.is_autocast_enabled(kind)) for kind, dtype in dtypes.items()]


def _without_history(argument: Any) -> Any:
    return argument.detach().requires_grad_(argument.requires_grad) if isinstance(argument, Tensor) else argument


def _call_detached(function: Any, *args: Any) -> None:
    function(*[_without_history(argument) for argument in args])


def _checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Any = None,
    determinism_check: object = None,
    debug: object = None,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    options = {"context_fn": context_fn, "early_stop": early_stop, "preserve_rng_state": preserve_rng_state}
    return _run_region(function, args, kwargs, use_reentrant=use_reentrant, **options)


def _run_region(
    function: Any,
    args: Any,
    kwargs: Any,
    *,
    use_reentrant: bool | None = None,
    context_fn: Any = None,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **options: object,
) -> Any:
    is_reentrant = use_reentrant is not False
    has_contexts = checkpoint_frames.has_contexts(context_fn)
    if is_reentrant and kwargs:
        raise ValueError("Unexpected keyword arguments: " + ",".join(kwargs))
    if is_reentrant and has_contexts:
        raise ValueError("Passing `context_fn` or `debug` is only supported when use_reentrant=False.")
    first, second = context_fn() if has_contexts else (contextlib.nullcontext(), contextlib.nullcontext())
    # The reentrant kind has a backward pass only if one of its own arguments needs it.
    if is_reentrant and not any(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        with torch.no_grad():
            return function(*args)
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)

    stops_early = checkpoint_frames.stops_early(early_stop)
    has_context = type(second) not in (contextlib.nullcontext, torch.autocast)
    outputs: list[Tensor] = []
    with first:
        states = _generator_states() if open_region(is_reentrant) else None
        try:
            result = function(*args, **kwargs)
            outputs = [x for x in (result if isinstance(result, tuple) else (result,)) if isinstance(x, Tensor)]
        finally:
            found = close_region(outputs, stops_early, has_context, preserve_rng_state)
    if found is not None and isinstance(found[1], tuple):
        pending_reruns().append(Rerun(found[0], _update, found[1]))
    elif found is not None:
        call = (_call_detached, (function, *args), {}) if is_reentrant else (function, args, kwargs)
        setting = [*_present_autocast(), second], states if found[1] else None
        pending_reruns().append(Rerun(found[0], _call_again, (*call, *setting)))
    return result


def _selective_contexts(*policy: Any, **options: Any) -> tuple[Any, Any]:
    """A policy changes only which values are kept."""
    return contextlib.nullcontext(), contextlib.nullcontext()


def lookasides() -> dict[Any, Callable[..., Any]]:
    module = private.checkpoint_module()
    region = getattr(module, "_checkpoint_impl", None)  # There since `checkpoint` became a decorator too.
    return {
        region or module.checkpoint: _run_region if region else _checkpoint,
        module.create_selective_checkpoint_contexts: _selective_contexts,
    }
