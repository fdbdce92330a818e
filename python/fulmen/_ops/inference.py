"""The result types of opaque operators, from their meta kernels."""

import contextlib
import dataclasses
import functools
import logging
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from fulmen._ops.operators import Facts
from fulmen._pytorch import private
from fulmen._pytorch.interrupts import deferring_ctrl_c
from fulmen._pytorch.modes import private_autograd
from fulmen._pytorch.private import DispatchKey
from fulmen._pytorch.settings import read_layout_settings
from fulmen._pytorch.trees import leaves, map_leaves

_INCLUDED_KEYS = private.key_set(DispatchKey.BackendSelect, DispatchKey.ADInplaceOrView)
_EXCLUDED_KEYS = private.key_set(DispatchKey.AutocastCPU, DispatchKey.AutocastCUDA)
_MOST_REMEMBERED = 4096


@dataclasses.dataclass
class Operand:
    """A tensor at sizes other than its own."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def stride(self) -> tuple[int, ...]:
        return self.strides


class MispredictionError(RuntimeError):
    """An operator's result has other sizes than those that a few examples suggested."""


_mispredicted: set[str] = set()
was_mispredicted = _mispredicted.__contains__


def report_misprediction(target: str) -> NoReturn:
    _mispredicted.add(target)
    raise MispredictionError(f"the sizes of {target}'s results were mispredicted; later compilations will pin them")


_fake_mode = functools.cache(private.new_fake_mode)
_remembered: dict[tuple[Facts, str], Any] = {}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A failure here only means that the operator runs for real, and reports its own errors."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.disabled = was_disabled


def _run_fake(facts: Facts, args: Any, kwargs: Any, with_grad: bool) -> Any:
    def fake(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor | Operand):
            return leaf
        tensor = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=leaf.device)
        return tensor.requires_grad_(with_grad and leaf.requires_grad)

    with (
        private.ForceKeys(_INCLUDED_KEYS, _EXCLUDED_KEYS),
        private.InferenceMode(False),
        private_autograd(),
        _quietly(),
        _fake_mode(),
    ):
        args, kwargs = map_leaves(fake, (args, kwargs))
        result = facts.function(*args, **kwargs)
    operands = {id(leaf) for leaf in leaves((args, kwargs))}
    for leaf in leaves(result):
        if isinstance(leaf, torch.Tensor) and (
            leaf.layout != torch.strided or leaf.is_nested or leaf.is_quantized or id(leaf) in operands
        ):
            return NotImplemented
    return result


def infer(facts: Facts, args: Any, kwargs: Any, with_grad: bool) -> Any:
    """What the operator returns, with fake tensors, or NotImplemented if only running it would tell."""

    def signature(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor | Operand):
            return tuple(leaf.shape), leaf.stride(), leaf.dtype, leaf.device, with_grad and leaf.requires_grad
        return type(leaf) if isinstance(leaf, torch.Generator) else leaf

    if with_grad and facts.has_sparse_gradient(args, kwargs):
        return NotImplemented
    key = facts, repr((map_leaves(signature, (args, kwargs)), torch.get_default_dtype(), read_layout_settings()))
    if key not in _remembered:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        with deferring_ctrl_c():  # An interrupted fake mode stays in its meta kernel for good, or aborts.
            try:
                _remembered[key] = _run_fake(facts, args, kwargs, with_grad)
            except Exception:
                _remembered[key] = NotImplemented
    return _remembered[key]
