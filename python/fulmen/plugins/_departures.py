"""Finding the first op whose result is not eager's. Each op is judged on eager's inputs, so errors do not add up."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen._trace import op_facts
from fulmen._trace.op_facts import facts, operands, results
from fulmen.plugins._evaluation import (
    Values,
    difference,
    evaluate,
    is_uninitialised,
    named,
    names,
    pick_results,
    random_state_kept,
)
from fulmen.plugins._findings import finding

_FAULT = "departs from eager"
_LENIENCY_FOR_WHOLE_TRACES = 10


def _segments(run: Any) -> list[Any]:
    return [op_facts.segments_of(trace)[0] for trace in run.traces]


def _stage(run: Any, name: str) -> Any:
    return next(segment for segment in _segments(run) if op_facts.stage_name(segment) == name)


def _in_float64(ops: list[Any], values: Values, symbols: dict[str, Any], name: str) -> Callable[[], Any]:
    def exact() -> Tensor | None:
        with random_state_kept(ops):
            return evaluate(ops, dict(values), symbols, is_wide=True).get(name)

    return exact


def check_kernel(run: Any, kernel: Any, arguments: Values, outputs: list[Any]) -> None:
    """Compares generated code with its primitives."""
    if kernel.body[-1].name.startswith("flash_"):
        return  # Only the kernels agree on the tables between them. Their results are checked with the trace's.
    expected = evaluate(kernel.body, dict(arguments), run.symbols)
    actual = named(results(kernel), outputs)
    for op in kernel.body:
        for name in names(results(op)):
            exact = _in_float64(kernel.body, arguments, run.symbols, name)
            if found := difference(actual.get(name), expected.get(name), exact):
                raise finding(op, run.is_backward, _FAULT, f"in {kernel.name}, {found}")


class EagerRun:
    """A forward trace as the program gave it, run by PyTorch on the inputs that compiled code is about to get."""

    def __init__(self, run: Any, inputs: list[Any]) -> None:
        self._symbols, self._executors = run.symbols, run.executors
        self._program, self._compiled = _stage(run, "removal of mutation"), _stage(run, "operator executors")
        layouts = op_facts.inputs(self._compiled)
        self._inputs = {name: _copy(tensor) for name, tensor in named(layouts, inputs).items()}
        self._active = {name for name, tensor in zip(names(layouts), inputs, strict=True) if tensor.requires_grad}
        with random_state_kept(self._program.ops):
            self._values = evaluate(self._program.ops, dict(self._inputs), self._symbols)
        self._makers = {name: op for op in self._program.ops for name in names(results(op))}
        self._outputs: list[Any] = []
        self.has_backward = any(op_facts.stage_name(segment).startswith("autodiff") for segment in _segments(run))

    def check_ops(self) -> None:
        """Runs what transforms, executors and decompositions made of each op."""
        values = dict(self._inputs)
        kept = {name for op in op_facts.leaves(self._compiled.ops) for name in names(results(op))} | values.keys()
        with random_state_kept(self._program.ops):
            for op in op_facts.leaves(self._compiled.ops):
                evaluate([op], values, self._symbols)
                for name in filter(self._makers.__contains__, names(results(op))):
                    is_unchanged = str(op) == str(self._makers[name])
                    if not is_unchanged and not is_uninitialised(self._makers[name]):
                        self._compare(name, values.get(name), kept)
                    if name in self._values:
                        values[name] = self._values[name]
        given, made = names(op_facts.outputs(self._program)), names(op_facts.outputs(self._compiled))
        for name, replacement in zip(given, made, strict=True) if len(given) == len(made) else ():
            if name not in kept and name in self._makers:
                self._compare(name, values.get(replacement), kept)
        self._outputs = [(name, values.get(name)) for name in made]

    def _replaced_ancestor(self, op: Any, kept: set[str]) -> Any:
        """The first of the ops just before this one whose results have no counterpart in compiled code, if any."""
        while lost := [self._makers[name] for name in names(operands(op)) if name not in kept and name in self._makers]:
            op = lost[0]
        return op

    def _compare(self, name: str, actual: Tensor | None, kept: set[str]) -> None:
        op = self._makers[name]
        if found := difference(actual, self._values.get(name), _in_float64([op], self._values, self._symbols, name)):
            first = self._replaced_ancestor(op, kept)
            raise finding(
                first, False, _FAULT, found if first is op else f"it was replaced, and in `{op.name}` {found}"
            )

    def _is_received(self, name: str) -> bool:
        return name in self._makers and facts.communicates(self._makers[name])

    def check_outputs(self, outputs: list[Any]) -> None:
        """For what later passes may have done."""
        received = {name: x for name, x in self._values.items() if self._is_received(name)}
        for (name, expected), actual in zip(self._outputs, outputs, strict=False):
            op = self._makers.get(name)
            if op is None or is_uninitialised(op) or not isinstance(actual, Tensor) or not actual.is_floating_point():
                continue
            exact = _in_float64(self._program.ops, self._inputs | received, self._symbols, name)
            if found := difference(actual, expected, exact, _LENIENCY_FOR_WHOLE_TRACES):
                raise finding(op, False, _FAULT, f"{found}, though each op before it agrees when it runs alone")

    def check_gradients(self, compile_alone: Callable[[Any, Any], Any]) -> None:
        """Differentiates each op alone, for random cotangents, from the last to the first."""
        active, differentiable = set(self._active), []
        for op in self._program.ops:
            if active.intersection(names(operands(op))) and op.name != "detach":
                active.update(tensor.name for tensor in results(op) if tensor.dtype.is_floating_point)
                differentiable.append(op)
        for op in itertools.filterfalse(facts.communicates, reversed(differentiable)):
            if facts.target(op) and op.module != "ltorch.on_copies" and self._values.keys() >= {*names(operands(op))}:
                self._check_gradient(op, active, compile_alone)

    def _check_gradient(self, op: Any, active: set[str], compile_alone: Callable[[Any, Any], Any]) -> None:
        def gradients(function: Any, is_wide: bool = False) -> list[Any]:
            given = {name: self._values[name] for name in names(operands(op))}
            given = {name: x.double() if is_wide and x.is_floating_point() else x for name, x in given.items()}
            given = {name: x.detach().requires_grad_(name in active) for name, x in given.items()}
            args, kwargs = facts.arguments(op, given, self._symbols)
            with random_state_kept([op]), torch.enable_grad():
                made = [x for x in pick_results(op, function(*args, **kwargs)) if x is not None and x.requires_grad]
            generator = torch.Generator().manual_seed(0)
            cotangents = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in made]
            wanted = [x for x in given.values() if x.requires_grad]
            return list(torch.autograd.grad(made, wanted, cotangents, materialize_grads=True)) if made else []

        @functools.cache
        def reference(is_wide: bool) -> list[Any]:
            try:
                return gradients(_overload_of(op), is_wide)
            except RuntimeError:  # As for operands that autocast would have converted.
                return []

        if not reference(False):
            return
        actual = gradients(compile_alone(_overload_of(op), self._executors))
        for i, (got, expected) in enumerate(zip(actual, reference(False), strict=False)):
            if found := difference(got, expected, lambda i=i: (reference(True)[i:] or [None])[0]):  # type: ignore[misc]
                raise finding(op, True, _FAULT, found)


def _overload_of(op: Any) -> Any:
    path = facts.target(op).replace("::", ".")
    return operator.attrgetter(path if path.count(".") == 2 else f"{path}.default")(torch.ops)


def _copy(tensor: Tensor) -> Tensor:
    """Compiled code may overwrite an input, but only one that is dense."""
    copy = tensor.clone()
    return copy if copy.stride() == tensor.stride() else tensor
