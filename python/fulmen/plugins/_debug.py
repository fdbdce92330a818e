"""The plugin "debug"."""

import weakref
from collections.abc import Callable
from typing import Any

from fulmen._jit import jit
from fulmen._trace import op_facts
from fulmen._trace.op_facts import facts
from fulmen.core.recipe import Plugin
from fulmen.core.transform_common import Transform
from fulmen.plugins._departures import EagerRun, check_kernel
from fulmen.plugins._evaluation import Values, named
from fulmen.plugins._nans import check_for_nans


class Debug(Plugin, Transform):
    """Watches compiled code as it runs, forward and backward, and raises `DebugError` at the first fault.

    Args:
        before: called with each op and the tensors that it is about to read.
        after: called with each op, those tensors, and its results.
        find_nans: stop at the op that makes the first NaN.
        compare_with_eager: stop at the first op whose result or gradient is not eager's, beyond rounding.
    """

    changes_results = False

    def __init__(
        self,
        before: Callable[[Any, list[Any]], object] | None = None,
        after: Callable[[Any, list[Any], list[Any]], object] | None = None,
        *,
        find_nans: bool = True,
        compare_with_eager: bool = True,
    ) -> None:
        for name, callback in (("before", before), ("after", after)):
            if callback is not None and not callable(callback):
                raise TypeError(f"{name} must be a function or None, not {callback!r}")
        self.before, self.after = before, after
        self.find_nans, self.compare_with_eager = find_nans, compare_with_eager
        self._operands: weakref.WeakKeyDictionary[Any, Values] = weakref.WeakKeyDictionary()
        self._eager: weakref.WeakKeyDictionary[Any, EagerRun] = weakref.WeakKeyDictionary()
        self._awaiting_backward: weakref.WeakKeyDictionary[Any, EagerRun] = weakref.WeakKeyDictionary()
        self._compiled_ops: dict[tuple[Any, ...], Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        switches = {"find_nans": self.find_nans, "compare_with_eager": self.compare_with_eager}
        return type(self), (self.before, self.after), switches

    def setup_transforms(self) -> list[Transform]:
        return [self]

    def before_run(self, run: Any, inputs: list[Any]) -> None:
        if not self.compare_with_eager:
            return
        if run.is_backward:
            while self._awaiting_backward:
                self._awaiting_backward.popitem()[1].check_gradients(self._compile_alone)
            return
        eager = self._eager[run] = EagerRun(run, inputs)
        eager.check_ops()

    def before_op(self, run: Any, op: Any, inputs: list[Any]) -> None:
        if self.before:
            self.before(op, inputs)
        if self.find_nans or self.compare_with_eager:
            native = op_facts.native_op(op)
            kept = [None if x is None else x.clone() for x in inputs] if facts.overwrites(native) else inputs
            self._operands[run] = named(op_facts.operands(native), kept)

    def after_op(self, run: Any, op: Any, inputs: list[Any], outputs: list[Any]) -> None:
        native, operands = op_facts.native_op(op), self._operands.pop(run, {})
        if self.compare_with_eager and native.is_fusion:
            check_kernel(run, native, operands, outputs)
        if self.find_nans:
            check_for_nans(run, native, operands, outputs)
        if self.after:
            self.after(op, inputs, outputs)

    def after_run(self, run: Any, outputs: list[Any]) -> None:
        if eager := self._eager.pop(run, None):
            if not self.after:  # It may have changed a tensor.
                eager.check_outputs(outputs)
            if eager.has_backward:
                self._awaiting_backward[run.traces[-1]] = eager

    def _compile_alone(self, overload: Any, executors: Any) -> Any:
        key = overload, *map(id, executors)
        if key not in self._compiled_ops:
            self._compiled_ops[key] = jit(overload, executors=executors, cuda_graphs=False, recompile_limit=10_000)
        return self._compiled_ops[key]
