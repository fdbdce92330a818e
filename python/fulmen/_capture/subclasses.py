"""Stand-ins for the C functions that make instances of `Tensor`'s subclasses, and that turn their overrides off."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._lookasides.intrinsics import untraceable
from fulmen._ops.operators import describe_operator
from fulmen._pytorch import private
from fulmen._pytorch.private import C, TensorBase

_alias = torch.ops.aten.alias.default


def give_class(tensor: Tensor, kind: type) -> Tensor:
    """Has the tracer take a tensor that was just made for one of that class. Never run."""
    raise NotImplementedError


def swap_overrides_off(are_off: bool) -> bool:
    """Stands for the tracer's own flag, and is never run."""
    raise NotImplementedError


def written_arguments(operator: Any) -> tuple[tuple[int, str], ...] | None:
    """The position and the name of each one that it also returns. None if it changes more than their values."""
    facts = describe_operator(operator)
    return None if facts.changes_metadata else tuple(facts.written if private.schema_of(operator).returns else ())


class _OverridesOff:
    """Its methods are the real ones, for when it has outlived the piece that made it."""

    guard: Any = None
    were_off = False

    def __enter__(self) -> None:
        self.guard = C.DisableTorchFunctionSubclass()
        self.guard.__enter__()

    def __exit__(self, *exception: object) -> None:
        vars(self).pop("guard").__exit__(*exception)


def _turn_off(self: _OverridesOff) -> None:
    self.were_off = swap_overrides_off(True)


def _turn_on(self: _OverridesOff, *exception: object) -> None:
    if self.guard is not None:
        untraceable()
    swap_overrides_off(self.were_off)


def _all_overrides_off() -> _OverridesOff:
    if private.function_mode_count():
        untraceable("it turns off a default device")
    return _OverridesOff()


def _without_overrides(function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with _OverridesOff():
        return function(*args, **kwargs or {})


def _check_class(kind: object) -> None:
    if not isinstance(kind, type):
        raise TypeError(f"cls must be a type (got {type(kind).__name__})")
    if not issubclass(kind, TensorBase):
        raise RuntimeError("Creating a Tensor subclass from a class that does not inherit from Tensor is not possible.")


def _as_subclass(tensor: Tensor, cls: type) -> Tensor:
    _check_class(cls)
    with _OverridesOff():
        return give_class(_alias(tensor), cls)


def _make_subclass(cls: type, data: Tensor, require_grad: bool = False, **options: Any) -> Tensor:
    _check_class(cls)
    if any(options.values()):
        untraceable(f"it makes a tensor of the subclass {cls.__name__}, which computes its own sizes or device")
    with _OverridesOff():
        return give_class(TensorBase.requires_grad_(TensorBase.detach(data), require_grad), cls)


def _new(cls: type, /, *args: Any, **kwargs: Any) -> Tensor:
    with _OverridesOff():
        return give_class(Tensor(*args, **kwargs), cls)


def _return_written(operator: Any, args: Any, kwargs: Any, result: Any) -> Any:
    """Which wrappers share a storage is of no matter while tracing, since that storage is empty."""
    written = written_arguments(operator)
    if written is None:
        return untraceable("it changes the shape of a tensor of a subclass in place")
    targets = tuple(args[position] if position < len(args) else kwargs[name] for position, name in written)
    return result if not targets else targets[0] if len(targets) == 1 else targets


def _initialize_lazy_module(*args: Any) -> None:
    """It happens once, so it is no fallback."""
    untraceable()


LOOKASIDES: dict[Any, Callable[..., Any]] = {
    C.DisableTorchFunctionSubclass: lambda: _OverridesOff(),
    _OverridesOff.__enter__: _turn_off,
    _OverridesOff.__exit__: _turn_on,
    C.DisableTorchFunction: _all_overrides_off,
    private.disabled_torch_function: _without_overrides,
    private.return_and_correct_aliasing: _return_written,
    private.initialize_lazy_module: _initialize_lazy_module,
    TensorBase.as_subclass: _as_subclass,
    private.fake_tensors.is_fake: lambda tensor: isinstance(tensor, private.fake_tensors.FakeTensor),
    private.make_subclass: _make_subclass,
    TensorBase.__new__: _new,
}
