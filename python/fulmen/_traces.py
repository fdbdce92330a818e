"""Read-only views of what the compiler made."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple


class Symbol(NamedTuple):
    """What an op calls."""

    name: str
    is_prim: bool
    is_fusion: bool


class BoundSymbol:
    """One op of a trace."""

    def __init__(self, op: Any) -> None:
        self._op = op
        self.sym = Symbol(op.name, op.module == "prims" and not op.is_fusion, op.is_fusion)

    @property
    def subsymbols(self) -> list["BoundSymbol"]:
        """The ops that it decomposes into, or that a fusion computes."""
        return [BoundSymbol(op) for op in self._op.body]

    def __repr__(self) -> str:
        return str(self._op)


class Fusion(BoundSymbol):
    """An op that is one generated kernel."""

    @property
    def source(self) -> str:
        """Its C++ or CUDA source."""
        return str(self._op.kernel_source())


class Trace:
    """A call at one stage of compilation. It has a segment for each stretch between reads of a tensor's value."""

    def __init__(self, segments: Sequence[Any], eager_calls: Sequence[str] = ()) -> None:
        self._segments = segments
        self._eager_calls = eager_calls

    def _ops(self) -> Iterator[Any]:
        return (op for segment in self._segments for op in segment.ops)

    @property
    def bound_symbols(self) -> list[BoundSymbol]:
        return [Fusion(op) if op.is_fusion else BoundSymbol(op) for op in self._ops()]

    def python(self) -> str:
        parts = [str(self._segments[0])]
        for index, segment in enumerate(self._segments[1:]):
            call = self._eager_calls[index] if self._eager_calls else ""
            parts.append(f"# PyTorch runs {call!r}, and what follows is guarded on its result.\n" if call else "")
            parts.append(str(segment))
        return "\n".join(filter(None, parts))

    def python_callable(self) -> Callable[..., Any]:
        """Execute the printed source, and return the function that it defines."""
        if len(self._segments) > 1:
            raise ValueError(f"this trace has {len(self._segments)} segments, so it is not one function")
        namespace = {op.name: op.fusion_function() for op in self._ops() if op.is_fusion}
        exec(compile(self.python(), "<fulmen trace>", "exec"), namespace)
        function: Callable[..., Any] = namespace[self._segments[0].name]
        return function

    def __repr__(self) -> str:
        return self.python()


class Listing:
    """A prologue or an epilogue, which run in C++ and print as Python."""

    def __init__(self, text: str) -> None:
        self._text = text

    def python(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return self._text
