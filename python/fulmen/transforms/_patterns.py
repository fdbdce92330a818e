"""Replacing one sequence of ops by another, both written as PyTorch functions."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import fulmen.torch as ltorch
from fulmen._errors import TransformError
from fulmen.core.proxies import TensorProxy
from fulmen.core.symbol import BoundSymbol
from fulmen.core.trace import TraceCtx, from_trace, trace, tracectx
from fulmen.core.transform_common import Transform
from fulmen.core.transforms import VISIT_TYPE, visitor_transform
from fulmen.core.utils import consumers, producers

_COMMUTATIVE = tuple(getattr(ltorch, name) for name in ("add", "mul", "maximum", "minimum"))
_Pairs = dict[int, Any]  # From the id of a proxy or number of the pattern to its counterpart.


def _is_same_constant(a: Any, b: Any) -> bool:
    """Comparing symbolic numbers would guard."""
    if isinstance(a, torch.SymInt | torch.SymFloat) or isinstance(b, torch.SymInt | torch.SymFloat):
        return repr(a) == repr(b)
    return not isinstance(b, TensorProxy) and bool(a == b)


@dataclasses.dataclass
class _Matcher:
    """A pattern traced on examples matches by its form alone. Traced on a candidate's operands, it matches exactly."""

    parameters: Sequence[Any]
    result: TensorProxy
    pattern: dict[TensorProxy, BoundSymbol]
    program: dict[TensorProxy, BoundSymbol]
    is_exact: bool

    def values(self, ours: TensorProxy, theirs: Any, pairs: _Pairs) -> Iterator[_Pairs]:
        if not isinstance(theirs, TensorProxy) or pairs.get(id(ours), theirs) is not theirs:
            return
        if self.is_exact and (
            ours.requires_grad != theirs.requires_grad or (ours not in self.pattern) > (ours is theirs)
        ):
            return
        if id(ours) in pairs or ours not in self.pattern:
            yield pairs | {id(ours): theirs}
            return
        mine, line = self.pattern[ours], self.program.get(theirs)
        if line is None or line.sym != mine.sym or mine.flat_outs.index(ours) != line.flat_outs.index(theirs):
            return
        orders = [line]
        if line.sym in _COMMUTATIVE and not line.kwargs and len(line.flat_proxy_args) == 2:
            orders.append(line.from_bsym(args=line.args[::-1]))
        for order in orders:
            yield from self._arguments(mine, order, pairs | {id(ours): theirs})

    def _arguments(self, mine: BoundSymbol, line: BoundSymbol, pairs: _Pairs) -> Iterator[_Pairs]:
        is_aligned = len(mine.flat_args) == len(line.flat_args) and list(mine.kwargs) == list(line.kwargs)
        if len(mine.flat_proxy_args) != len(line.flat_proxy_args) or (self.is_exact and not is_aligned):
            return
        for ours, theirs in zip(mine.flat_args, line.flat_args, strict=True) if is_aligned else ():
            if isinstance(ours, TensorProxy):
                continue
            if self.is_exact and not _is_same_constant(ours, theirs):
                return
            for number in () if self.is_exact else self.parameters:
                if type(number) is type(ours) and number == ours:
                    pairs = {id(number): theirs} | pairs
        yield from self._all(list(zip(mine.flat_proxy_args, line.flat_proxy_args, strict=True)), pairs)

    def _all(self, operands: list[tuple[TensorProxy, TensorProxy]], pairs: _Pairs) -> Iterator[_Pairs]:
        if not operands:
            yield pairs
        for found in self.values(*operands[0], pairs) if operands else ():
            yield from self._all(operands[1:], found)


class ReplacePattern(Transform):
    """Wherever a trace computes `pattern(a, b, ...)`, it computes `replacement(a, b, ...)` instead.

    The pattern returns one tensor. It matches at any shape, with its constants as written. A parameter that is
    annotated `float`, or whose example is a number, matches any number. Give `example_inputs` if the pattern
    cannot run on small square tensors of one rank and dtype.
    """

    def __init__(
        self, pattern: Callable[..., Any], replacement: Callable[..., Any], example_inputs: Sequence[Any] | None = None
    ) -> None:
        if not callable(pattern) or not callable(replacement):
            raise TypeError(f"ReplacePattern takes two functions, not {pattern!r} and {replacement!r}")
        self.pattern, self.replacement, self.example_inputs = pattern, replacement, example_inputs
        self.count = 0
        """How many places it has replaced so far."""
        self._forms({torch.float32})

    def _examples(self, dtypes: set[torch.dtype]) -> Iterator[Sequence[Any]]:
        if self.example_inputs is not None:
            yield self.example_inputs
            floats = [isinstance(x, torch.Tensor) and x.is_floating_point() for x in self.example_inputs]
            for dtype in (dtype for dtype in dtypes if dtype.is_floating_point):
                yield [x.to(dtype) if cast else x for x, cast in zip(self.example_inputs, floats, strict=True)]
            return
        try:
            parameters = [p for p in inspect.signature(self.pattern).parameters.values() if p.default is p.empty]
        except ValueError:
            raise TypeError(f"{self.pattern!r} has no signature: write it as a lambda") from None
        for dtype in dtypes:
            for rank in (2, 1, 3, 4):
                yield [
                    0.0371 + i / 997 if p.annotation in (float, "float") else torch.empty((4,) * rank, dtype=dtype)
                    for i, p in enumerate(parameters)
                ]

    def _forms(self, dtypes: set[torch.dtype]) -> list[tuple[Sequence[Any], TraceCtx]]:
        """Casts that change nothing leave no op, so the pattern may look different at each dtype."""
        forms: dict[tuple[str, ...], tuple[Sequence[Any], TraceCtx]] = {}
        errors = []
        for examples in self._examples(dtypes | {torch.float32}):
            try:
                form = trace()(self.pattern, *examples)
            except (TransformError, IndexError, ValueError) as error:
                errors.append(error)
                continue
            if not isinstance(form.output, TensorProxy) or form.output not in producers(form):
                raise TypeError("a pattern must compute and return one tensor")
            proxies = iter(form.args)
            parameters = [next(proxies) if isinstance(x, torch.Tensor) else x for x in examples]
            forms.setdefault(tuple(line.sym.name for line in form.bound_symbols), (parameters, form))
        if not forms:
            raise ValueError(f"cannot trace the pattern, which may need `example_inputs`: {errors[0]}") from errors[0]
        return list(forms.values())

    def _matches(self, trace: TraceCtx, line: BoundSymbol, sketch: _Matcher) -> Iterator[tuple[list[Any], list[Any]]]:
        """The operands, and the lines from the last one back."""
        for result in line.flat_proxy_outs:
            for pairs in sketch.values(sketch.result, result, {}):
                operands = [pairs.get(id(x), x) for x in sketch.parameters]
                if any(isinstance(x, TensorProxy) and id(x) not in pairs for x in sketch.parameters):
                    raise TypeError("the result of a pattern must depend on all of its tensors")
                again = from_trace(trace)
                again._origin = line._op
                with contextlib.suppress(TransformError, IndexError, ValueError):
                    with tracectx(again):
                        ours = self.pattern(*operands)
                    exact = _Matcher((), ours, producers(again), sketch.program, is_exact=True)
                    for found in exact.values(ours, result, {}) if ours in exact.pattern else ():
                        inner = [found[id(x)] for x in exact.pattern if id(x) in found and x is not ours]
                        yield operands, [result, *inner]

    def transform_traces_pre_prologue(
        self, prologue_trace: Any, computation_trace: Any, epilogue_trace: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        program, readers = producers(computation_trace), consumers(computation_trace)
        forms = self._forms({x.dtype for x in (*computation_trace.args, *program)})
        sketches = [_Matcher(parameters, form.output, producers(form), program, False) for parameters, form in forms]
        chosen: dict[BoundSymbol, list[Any]] = {}
        dropped: set[BoundSymbol] = set()
        for line in computation_trace.bound_symbols:
            for operands, values in (match for s in sketches for match in self._matches(computation_trace, line, s)):
                lines = {program[value] for value in values}
                inner = [x for each in lines for x in each.flat_proxy_outs if x is not values[0]]
                escaping = [x for x in inner if x in operands or not lines.issuperset(readers.get(x, ()))]
                has_effects = any(each.has_effects for each in lines)
                if lines & chosen.keys() or (escaping and has_effects) or any(program[x] is line for x in escaping):
                    continue
                chosen[line] = [values[0], operands]
                dropped |= set() if escaping else lines - {line}
                break

        def visit(line: BoundSymbol) -> Any:
            if line not in chosen:
                return VISIT_TYPE.REPLACE if line in dropped else None
            result, operands = chosen[line]
            replaced = self.replacement(*operands)
            if not isinstance(replaced, TensorProxy):
                raise TransformError(f"the replacement returned {replaced!r}, and not one tensor")
            return [replaced if x is result else x for x in line.flat_outs] if len(line.flat_outs) > 1 else replaced

        self.count += len(chosen)
        return prologue_trace, visitor_transform(computation_trace, visit), epilogue_trace
