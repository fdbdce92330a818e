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
from fulmen._capture.function_transforms import call_closed_compiled
from fulmen._ops.operators import overload_of
from fulmen._pytorch import private

aten = torch.ops.aten

_DEVICE_TYPES = ("cpu", "cuda")


def open_region(is_reentrant: bool) -> bool:
    """Tells the tracer, which answers whether a rerun will need the generators' states."""
    raise NotImplementedError


def close_region(outputs: list[Tensor], stops_early: bool, has_context: bool, preserves_draws: bool) -> Any:
    """Tells the tracer, which answers what there is to repeat: see `src/driver/tracer/checkpoints.cpp`."""
    raise NotImplementedError


def region_operations(start: Any) -> Any:
    """With None, the tracer answers where it is. Otherwise it lists the target and arguments of ops since then."""
    raise NotImplementedError


def save_operations(choices: list[bool]) -> None:
    """Tells the tracer which of those are not to be recomputed."""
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
        call_closed_compiled(code, operands, numbers)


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
            if isinstance(first, _Selection):
                first.choose()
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


def _as_dispatched(target: str, args: Any) -> tuple[Any, ...]:
    """The operator that a policy sees in eager, and its arguments."""
    if target == "aten::linear":
        factors = args[0].reshape(-1, args[0].shape[-1]), args[1].t()
        has_bias = len(args) > 2 and args[2] is not None
        return (aten.addmm.default, args[2], *factors) if has_bias else (aten.mm.default, *factors)
    if target == "aten::batch_norm":
        return (aten.cudnn_batch_norm if args[0].is_cuda else aten.native_batch_norm).default, *args[:8]
    return overload_of(target), *args


class _Selection:
    """Asks a policy about the ops that are costly to recompute. Compiled code chooses for the others."""

    def __init__(self, policy: Callable[..., Any]) -> None:
        self.policy = policy

    def __enter__(self) -> None:
        self.start = region_operations(None)

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None and self.start is not None:
            self.choose()

    def choose(self) -> None:
        """Best before the region is closed, which may open its ops up."""
        module = private.checkpoint_module()
        saving = module.CheckpointPolicy.MUST_SAVE, module.CheckpointPolicy.PREFER_SAVE
        choices = []
        for target, args, kwargs in region_operations(self.start):
            context = module.SelectiveCheckpointContext(is_recompute=False)
            choice = self.policy(context, *_as_dispatched(target, args), **kwargs)
            choices.append(choice is True or choice in saving)
        save_operations(choices)
        self.start = None


def _selective_contexts(policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False) -> tuple[Any, Any]:
    if not isinstance(policy_fn_or_list, list):
        if not callable(policy_fn_or_list):
            raise TypeError("policy_fn_or_list must be either a function or a list of ops.")
        return _Selection(policy_fn_or_list), contextlib.nullcontext()
    if not all(isinstance(op, (private.OpOverload, private.HigherOrderOperator)) for op in policy_fn_or_list):
        raise ValueError("Expected op in `op_list` to be an OpOverload")
    return _Selection(lambda context, op, /, *args, **kwargs: op in policy_fn_or_list), contextlib.nullcontext()


def lookasides() -> dict[Any, Callable[..., Any]]:
    module = private.checkpoint_module()
    region = getattr(module, "_checkpoint_impl", None)  # There since `checkpoint` became a decorator too.
    return {
        region or module.checkpoint: _run_region if region else _checkpoint,
        module.create_selective_checkpoint_contexts: _selective_contexts,
    }
