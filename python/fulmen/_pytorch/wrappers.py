"""Wrapper subclasses, whose `__torch_dispatch__` computes with the tensors that they hold.

The interpreter follows that method. What PyTorch does above it is found here, by running PyTorch itself and answering
the operators that come down: on *outlines*, which have no data, and for autograd's sake on the real tensors.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fulmen._pytorch import private
from fulmen._pytorch.modes import autocast_settings_kept, private_autograd
from fulmen._pytorch.private import DispatchKey, TensorBase
from fulmen._pytorch.proxies import ABOVE_DISPATCH_KEYS, NO_DATA, Proxy
from fulmen._pytorch.subclasses import is_plain_beneath
from fulmen._pytorch.trees import leaves, map_leaves

aten = torch.ops.aten

_VIEW_KEYS = private.key_set(DispatchKey.ADInplaceOrView)
_AUTOCAST_KEYS = private.key_set(DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)

# PyTorch's own conversion would pin a symbolic number.
NUMBER_READERS: dict[Any, Callable[[Any], Any] | None] = {
    TensorBase.item: None,
    TensorBase.__bool__: bool,
    TensorBase.__float__: float,
    TensorBase.__int__: int,
}


def metadata_of(wrapper: Tensor) -> dict[str, Any]:
    """A dict, so that sizes which change become symbolic."""
    with private.DisableTorchFunctionSubclass():
        if not is_plain_beneath(wrapper):
            raise TypeError("it cannot be traced")
        offset = wrapper.storage_offset()
        return {
            "sizes": tuple(wrapper.shape),
            "strides": None if wrapper.is_contiguous() and not offset else wrapper.stride(),
            "offset": offset,
            "rest": (wrapper.dtype, wrapper.device, wrapper.requires_grad),
        }


def make(kind: type, sizes: Any, strides: Any, offset: Any, rest: Sequence[Any]) -> Any:
    dtype, device, requires_grad = rest
    options = {"storage_offset": offset, "dtype": dtype, "device": device, "requires_grad": requires_grad}
    return private.make_wrapper_subclass(kind, sizes, strides, **options)


def arguments_of(outline: Tensor) -> tuple[Any, ...]:
    """Those that `make` takes after the class."""
    rest = outline.dtype, outline.device, outline.requires_grad
    return tuple(outline.shape), outline.stride(), outline.storage_offset(), rest


def new_outline(args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """From the arguments of `_make_wrapper_subclass`. None if they leave some metadata to the subclass."""
    if any(value for name, value in kwargs.items() if "dispatch" in name):
        return None
    outline: Tensor = private.make_wrapper_subclass(Proxy, *args, **kwargs)
    return outline if is_plain_beneath(outline) else None


class _Twins:
    """Fresh copies of outlines and proxies, which PyTorch may do as it likes with."""

    def __init__(self, pins_sizes: bool = False) -> None:
        self._twins: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._pins_sizes = pins_sizes

    def of(self, tree: Any) -> Any:
        return private.pytree.tree_map(self._twin, tree)

    def originals(self, tree: Any) -> Any:
        return private.pytree.tree_map(lambda leaf: self._originals.get(id(leaf), leaf), tree)

    def _twin(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return self._pinned(leaf)
        if id(leaf) not in self._twins:
            twin = self._twins[id(leaf)] = make(Proxy, *self._pinned(arguments_of(leaf)))
            self._originals[id(twin)] = leaf
        return self._twins[id(leaf)]

    def _pinned(self, tree: Any) -> Any:
        pin = lambda leaf: int(leaf) if isinstance(leaf, torch.SymInt) else leaf  # noqa: E731
        return map_leaves(pin, tree) if self._pins_sizes else tree


class _Mode:
    def __init__(self, handler: Callable[[Any, Any, Any], Any]) -> None:
        self._handler = handler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handler(func, args, kwargs or {})

    def __enter__(self) -> None:
        private.push_dispatch_mode(self)

    def __exit__(self, *exception: object) -> None:
        private.pop_dispatch_mode()


class _UnansweredError(Exception):
    pass


class Probe:
    """Finds, one at a time, the operators that a call of PyTorch hands down. Each try starts the call again.

    Beneath autograd, as in inference mode, composite operators come down whole.
    """

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, is_beneath_autograd: bool) -> None:
        self._function, self._arguments = function, (args, kwargs)
        self._keys = ABOVE_DISPATCH_KEYS if is_beneath_autograd else _VIEW_KEYS
        self._pins_sizes = False
        self.answers: list[Any] = []
        self.new_leaves: list[Tensor] = []  # A factory sets `requires_grad` behind the dispatcher's back.

    def advance(self) -> tuple[Any, Any] | None:
        """The next operator and its arguments, or None and the call's result. None if the call needs real data."""
        try:
            return self._run()
        except Exception as error:
            if NO_DATA in str(error):
                return None
            if self._pins_sizes:
                raise
        self._pins_sizes = True
        return self.advance()

    def _run(self) -> tuple[Any, Any]:
        twins, answers = _Twins(self._pins_sizes), iter(self.answers)

        def answer(operator: Any, args: Any, kwargs: Any) -> Any:
            for known in answers:
                return twins.of(known)
            if operator is aten.lift_fresh.default and not isinstance(args[0], Proxy):
                options = {"dtype": args[0].dtype, "device": args[0].device}
                raise _UnansweredError(torch.tensor, ((args[0].tolist(),), options))
            raise _UnansweredError(operator, twins.originals((args, kwargs)))

        args, kwargs = twins.of(self._arguments)
        try:
            with autocast_settings_kept(), torch.no_grad(), private.ExcludeKeys(self._keys), _Mode(answer):
                torch.set_autocast_cache_enabled(False)
                result = self._function(*args, **kwargs)
        except _UnansweredError as step:
            return step.args[0], step.args[1]
        originals = twins.originals(result)
        for new, old in zip(leaves(result), leaves(originals), strict=True):
            if isinstance(new, Tensor) and new.requires_grad and not old.requires_grad:
                self.new_leaves.append(old)
        return None, originals


@contextlib.contextmanager
def _autograd_alone(with_grad: bool) -> Iterator[None]:
    with private.DisableTorchFunction(), private.ExcludeKeys(_AUTOCAST_KEYS), torch.set_grad_enabled(with_grad):
        yield


def _call(operator: Any, args: Any, kwargs: Any) -> Any:
    return operator(*args, **kwargs)


def attach(operator: Any, args: Any, kwargs: Any, result: Any, with_grad: bool = True, other: Any = _call) -> Any:
    """Gives a result that is already computed the history, and the base, that `operator` would.

    `other` runs the operators that autograd itself calls.
    """

    def own(leaf: Any) -> Any:
        is_new = type(leaf) is Tensor and not any(leaf is operand for operand in leaves((args, kwargs)))
        return leaf.detach() if is_new else leaf  # It may be a view here, where eager's is none.

    unanswered = [map_leaves(own, result)]

    def answer(called: Any, args: Any, kwargs: Any) -> Any:
        return unanswered.pop() if called is operator and unanswered else other(called, args, kwargs)

    with _autograd_alone(with_grad), _Mode(answer):
        return operator(*args, **kwargs)


def rehearse(operator: Any, args: Any, kwargs: Any, result: Any, non_leaves: Sequence[Tensor]) -> list[bool] | None:
    """`attach` on outlines, which raises what autograd would. Gives `requires_grad` for each leaf of the result.

    None if autograd copies an operand before it is overwritten.
    """
    twins, called = _Twins(), set()

    def other(operator: Any, args: Any, kwargs: Any) -> Tensor:
        called.add(operator)
        return _without_grad(args[0])

    with private_autograd():
        for twin in twins.of(list(non_leaves)):
            attach(aten.clone.default, (_Twins().of(twin),), {}, twin.requires_grad_(False))
        results = leaves(attach(operator, twins.of(args), twins.of(kwargs), twins.of(result), other=other))
    if aten.clone.default in called:
        return None
    return [isinstance(leaf, Tensor) and leaf.requires_grad for leaf in results]


def _without_grad(outline: Tensor) -> Any:
    sizes, strides, offset, _ = arguments_of(outline)
    return make(Proxy, sizes, strides, offset, (outline.dtype, outline.device, False))


def rebuild(kind: type, arguments: Sequence[Any], view: Any) -> Tensor:
    """A wrapper without its attributes. `view` is None, or the call that makes it a view of another."""
    wrapper: Tensor = make(kind, *arguments)
    if view is None:
        return wrapper
    operator, args, kwargs, with_grad = view
    return attach(operator, args, kwargs, wrapper, with_grad)


def same(wrapper: Tensor) -> Tensor:
    return wrapper


def count_write(wrapper: Tensor) -> None:
    torch.autograd.graph.increment_version(wrapper)


def is_plain_instance(value: object) -> bool:
    return type(value).__new__ is object.__new__ and hasattr(value, "__dict__")


state_of = object.__getstate__
new_instance = object.__new__


def fill(instance: Any, state: Any) -> Any:
    """`state` is from `state_of`."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(instance).update(attributes)
    for name, value in slots.items():
        object.__setattr__(instance, name, value)
    return instance


class ResultOf(int):
    """Stands, in the arguments of a step, for the result of the step at this position."""


def _resolved(tree: Any, results: list[Any]) -> Any:
    kind = type(tree)
    if kind is list or kind is tuple:
        return kind([_resolved(item, results) for item in tree])
    if kind is dict:
        return {key: _resolved(item, results) for key, item in tree.items()}
    return results[tree] if kind is ResultOf else tree


def run_steps(steps: list[tuple[Callable[..., Any], Any]], wanted: Any) -> Any:
    results: list[Any] = []
    for function, args in steps:
        results.append(function(*_resolved(args, results)))
    return _resolved(wanted, results)


map_tree = private.pytree.tree_map
