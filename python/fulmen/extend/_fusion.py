"""Executors that take whole regions of a trace."""

import itertools
from collections.abc import Sequence
from typing import Any

from fulmen._errors import TransformError
from fulmen._trace.hooks import Pass
from fulmen.core._context import current_trace
from fulmen.core.proxies import TensorProxy
from fulmen.core.symbol import BoundSymbol
from fulmen.core.trace import TraceCtx, from_trace
from fulmen.extend._executor import Callback, Executor, Implementation, as_symbol
from fulmen.extend._operators import Operator


class Region(TraceCtx):
    """Consecutive lines of a trace. It takes `inputs`, and by keyword the symbolic sizes that those do not give."""

    @property
    def inputs(self) -> tuple[TensorProxy, ...]:
        return self.args

    @property
    def outputs(self) -> tuple[TensorProxy, ...]:
        return tuple(self.output)


def _cut_out(trace: TraceCtx, lines: list[BoundSymbol], later: set[TensorProxy]) -> tuple[Region, list[BoundSymbol]]:
    """Also gives the views that later lines read. They are taken outside, so that they share memory as they did."""
    wanted, views = set(later), []
    for line in reversed(lines):
        if line._op.is_view and line.output in wanted:
            views.append(line)
            wanted.discard(line.output)
            wanted.update(line.flat_proxy_args)
    region = object.__new__(Region)._start(trace._editor, "region")
    made = [proxy for line in lines for proxy in line.flat_proxy_outs]
    region.bound_symbols, region._output = lines, tuple(proxy for proxy in made if proxy in wanted)
    inside = set(made)
    region.args = tuple(dict.fromkeys(x for line in lines for x in line.flat_proxy_args if x not in inside))
    return region, views[::-1]  # type: ignore[return-value]


class FusionExecutor(Executor):
    """Name the symbols that it supports and override `fuse`, or override `fusion_pass`."""

    _keeps_ops_whole = True

    def register_supported(self, sym_or_id: object, checker: Callback | None = None) -> None:
        """An op of `fulmen.torch` that is named here is not decomposed."""
        self._implement(Implementation(as_symbol(sym_or_id), checker))

    def can_fuse(self, bsym: BoundSymbol) -> bool:
        return self._checked(bsym) is not None

    def fuse(self, region: Region, fusion_counter: int) -> Any:
        """A function from the region's inputs to a tuple of its outputs, or a line that computes them."""
        raise NotImplementedError(f"{type(self).__name__} must override `fuse` or `fusion_pass`")

    def fusion_pass(self, trace: TraceCtx) -> TraceCtx:
        """Gets each forward and backward trace, after autodiff. By default it fuses each run of lines that it can."""

        def is_fusible(line: BoundSymbol) -> bool:
            return line._op is not None and not line.has_effects and not line.sym.is_fusion and self.can_fuse(line)

        runs = [(fusible, list(lines)) for fusible, lines in itertools.groupby(trace.bound_symbols, is_fusible)]
        later: set[TensorProxy] = set()
        pieces: list[tuple[Region | None, Sequence[BoundSymbol]]] = []
        for fusible, lines in reversed(runs):
            pieces.append(_cut_out(trace, lines, later) if fusible else (None, lines))
            later.update(proxy for line in lines for proxy in line.flat_proxy_args)
        fused, counter = from_trace(trace), itertools.count()
        for region, rest in reversed(pieces):
            if region is not None and region.outputs:
                fused.add_bound_symbol(self._fused_line(region, next(counter)))
            fused.bound_symbols.extend(rest)
        return fused

    def _fused_line(self, region: Region, number: int) -> BoundSymbol:
        fused = self.fuse(region, number)
        if isinstance(fused, BoundSymbol):
            return fused
        if not callable(fused):
            raise TransformError(f"`fuse` returned {fused!r}, which is neither a function nor a BoundSymbol")
        outputs = [output._value for output in region.outputs]

        def meta(*args: Any, **sizes: Any) -> Any:
            return current_trace("a region")._editor.to_proxies(tuple(outputs))

        operator = Operator(self, f"{self.name}{number}", fused, meta, False, ())
        sizes = region._editor.native.keyword_symbols(region._current())
        line = operator.bind(*region.inputs, output=region.outputs, **sizes)
        line._op = region.bound_symbols[-1]._op
        return line

    def _parts(self, follows_fusion: bool) -> list[Any]:
        return [
            *super()._parts(follows_fusion),
            Pass.of(f"the executor {self.name!r}", self.fusion_pass, follows_fusion),
        ]
