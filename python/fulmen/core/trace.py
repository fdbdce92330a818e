"""Traces as Python reads, edits and runs them."""

import contextlib
import dataclasses
import enum
import inspect
import keyword
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fulmen import _C
from fulmen._capture.policy import name_of
from fulmen._errors import TransformError
from fulmen._ops.users_code import reject_call
from fulmen._pytorch.trees import leaves, map_leaves
from fulmen.core import prims
from fulmen.core._context import RecordTorchCalls, recording, recording_into
from fulmen.core.codeutils import SigInfo
from fulmen.core.proxies import Editor, TensorProxy
from fulmen.core.symbol import BoundSymbol, _is_tensor, _Name

__all__ = ["TraceCtx", "TraceProvenance", "TraceTag", "from_trace", "get_tracectx", "trace", "tracectx"]


class TraceTag(enum.Enum):
    AUGMENTED_FORWARD = enum.auto()  # It also returns what backward needs.
    BACKWARD = enum.auto()


@dataclasses.dataclass(frozen=True)
class TraceProvenance:
    pss: object

    def __str__(self) -> str:
        return f"# Constructed by {self.pss}"


class _Returned(tuple[Any, ...]):
    """The results in the return line of a trace that a hook gets. Thunder has a dict there, and this has its keys."""

    _entries: dict[str, Any]

    def __new__(cls, results: Sequence[Any], args: Sequence[Any]) -> "_Returned":
        made = super().__new__(cls, results)
        made._entries = {"output": tuple(results), "flat_args": list(args), "flat_output": tuple(results)}
        return made

    def keys(self) -> Any:
        return self._entries.keys()

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key] if isinstance(key, str) else super().__getitem__(key)


class TraceCtx:
    """A straight-line program: `args`, the editable list `bound_symbols`, and `output`."""

    def __init__(self, fn: object = None) -> None:
        self._start(Editor(_C.TraceEditor(_C.Trace())), getattr(fn, "__name__", "computation"))

    def _start(self, editor: Editor, name: str) -> "TraceCtx":
        self._editor, self._name = editor, name
        self._native: Any = None  # What it was made from, if anything.
        self._provenance: TraceProvenance | None = None
        self._lines: list[BoundSymbol] | None = []
        self._scopes: list[list[BoundSymbol]] = []
        self._origin: Any = None  # New lines take this op's source line and gradient mode.
        self._output: Any = ()
        self._saved_count = 0
        self._siginfo: SigInfo | None = None
        self.args: tuple[TensorProxy, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.tags: set[object] = set()
        return self

    @staticmethod
    def _empty(editor: Editor, name: str = "computation") -> "TraceCtx":
        return object.__new__(TraceCtx)._start(editor, name)

    @staticmethod
    def _of(editor: Editor, native: Any, saved_count: int | None = None) -> "TraceCtx":
        made = TraceCtx._empty(editor, native.name)
        made._native, made._lines = native, None
        made._provenance = TraceProvenance(native.provenance) if native.provenance else None
        made.args, made._output = editor.to_proxies((tuple(native.inputs), tuple(native.outputs)))
        if native.name == "backward":
            made.tags.add(TraceTag.BACKWARD)
        elif saved_count is not None:
            made.tags.add(TraceTag.AUGMENTED_FORWARD)
            made._saved_count = saved_count
        return made

    @property
    def bound_symbols(self) -> list[BoundSymbol]:
        if self._lines is None:
            self._lines = [BoundSymbol._of(self._editor, op) for op in self._native.ops]
        return self._lines

    @bound_symbols.setter
    def bound_symbols(self, lines: Sequence[BoundSymbol]) -> None:
        self._lines = lines if isinstance(lines, list) else list(lines)

    @property
    def output(self) -> Any:
        """What its `python_return` line returns. Without one, that of the trace that it was made from."""
        for line in reversed(self._lines or ()):
            if getattr(line, "sym", None) is not prims.python_return:
                continue
            parts = [x["output"] if isinstance(x, dict) and "flat_args" in x else x for x in line.args]
            if TraceTag.AUGMENTED_FORWARD in self.tags:
                return tuple(leaves(parts))
            returned = parts[0] if len(parts) == 1 else tuple(parts)
            return tuple(returned) if isinstance(returned, _Returned) else returned
        return self._output

    def _add_return_line(self) -> None:
        """An augmented forward trace returns its results, and then `(saved tensors, other saved values)`."""
        count = len(self.output) - self._saved_count
        saved = [(self.output[count:], ())] if TraceTag.AUGMENTED_FORWARD in self.tags else []
        self.add_bound_symbol(prims.python_return.bind(_Returned(self.output[:count], self.args), *saved, output=None))

    @property
    def fn(self) -> Any:
        """Thunder's transforms tell a forward trace by this one's name."""
        is_augmented = TraceTag.AUGMENTED_FORWARD in self.tags
        return types.SimpleNamespace(__name__="augmented_forward_fn" if is_augmented else self._name)

    def siginfo(self) -> SigInfo:
        return self._siginfo or SigInfo(self._name, [(x.name, None) for x in self.args])

    def _inputs(self) -> list[Any]:
        if self._siginfo is not None and not self.args:
            by_name = {proxy.name: proxy for proxy in self._editor.proxies.values()}
            return [by_name[name] for name, _ in self._siginfo.args if name in by_name]
        saved = [x for line in self.bound_symbols if line.sym is prims.unpack_sequence for x in line.flat_outs]
        return [*saved, *self.args[len(saved) :]]

    @property
    def names(self) -> set[str]:
        return {proxy.name for line in self.bound_symbols for proxy in line.flat_proxy_outs} | {
            x.name for x in self.args
        }

    @property
    def segments(self) -> list["TraceCtx"]:
        """One trace for each stretch of the call between two reads of a tensor's value."""
        return [self]

    @property
    def _segments(self) -> list[Any]:
        """The extension's traces."""
        return [segment._current() for segment in self.segments]

    def set_provenance(self, provenance: TraceProvenance | str) -> None:
        self._provenance = provenance if isinstance(provenance, TraceProvenance) else TraceProvenance(provenance)

    def get_provenance(self) -> TraceProvenance | None:
        return self._provenance

    def push_scope(self, scope: list[BoundSymbol]) -> None:
        """Record into this list, until `pop_scope`."""
        self._scopes.append(scope)

    def pop_scope(self) -> list[BoundSymbol]:
        return self._scopes.pop()

    def peek_scope(self) -> list[BoundSymbol]:
        return self._scopes[-1] if self._scopes else self.bound_symbols

    def add_bound_symbol(self, bsym: BoundSymbol) -> None:
        self.peek_scope().append(bsym)

    def _record(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        editor = self._editor
        args, kwargs = editor.to_values((args, kwargs))
        recorded = editor.run(editor.native.record, function, args, kwargs, self._origin)
        if recorded is None:
            if any(isinstance(leaf, _C.Value) for leaf in leaves((args, kwargs))):
                name = getattr(getattr(function, "__self__", None), "name", None) or name_of(function)
                editor.run(reject_call, editor.native, name, function, args, kwargs)
            return editor.run(lambda: function(*args, **kwargs))
        ops, result = recorded
        if any(isinstance(leaf, _C.Value) for leaf in leaves(result)) or any(op.is_effectful for op in ops):
            self.peek_scope().extend(BoundSymbol._of(editor, op) for op in ops)
        return editor.to_proxies(result)

    def _is_untouched(self) -> bool:
        if self._native is None or Editor.to_values([*self.args]) != self._native.inputs:
            return False
        if self._lines is None:
            return True
        return [line._op for line in self._lines] == self._native.ops and all(
            map(BoundSymbol._is_untouched, self._lines)
        )

    def _assemble(self, outputs: Any = None) -> Any:
        for line in self.bound_symbols:
            if not isinstance(line, BoundSymbol):
                raise TransformError(f"bound_symbols holds a {type(line).__name__}, which is not a BoundSymbol")
        if not all(isinstance(x, TensorProxy) for x in self._inputs()):
            raise TransformError("the args of a trace must all be proxies")
        lines = [line._line() for line in self.bound_symbols if not isinstance(line.sym, prims._Statement)]
        name = self.siginfo().name
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "computation"
        inputs, outputs = Editor.to_values((self._inputs(), leaves(self.output) if outputs is None else outputs))
        return self._editor.run(self._editor.native.assemble, name, inputs, lines, outputs)

    def _current(self) -> Any:
        native = self._native if self._is_untouched() else self._assemble([*filter(_is_tensor, leaves(self.output))])
        return native.with_provenance(str(self._provenance.pss) if self._provenance else "")

    def _source(self, native: Any) -> str:
        """The extension's traces return a flat tuple of tensors, and this one any nesting, with constants."""
        outputs = iter(native.outputs)

        def spell(leaf: Any) -> Any:
            if _is_tensor(leaf):
                return _Name(next(outputs).name)
            if type(leaf) not in (types.NoneType, bool, int, float, str, torch.dtype):
                raise TransformError(f"a trace returns tensors and constants, not a {type(leaf).__name__}")
            return _Name(f'float("{leaf}")') if isinstance(leaf, float) and not math.isfinite(leaf) else leaf

        return f"{str(native).rpartition('  return (')[0]}  return {map_leaves(spell, self.output)!r}\n"

    def python(self) -> str:
        return self._source(self._current())

    def python_ctx(self) -> dict[str, Any]:
        """The kernels and the users' operators that its source calls, by name."""
        return _callees(self._current())

    def python_callable(self) -> Callable[..., Any]:
        """Execute the printed source, and return the function that it defines."""
        native = self._current()
        namespace = _callees(native)
        exec(compile(self._source(native), "<fulmen trace>", "exec"), namespace)
        function: Callable[..., Any] = namespace[native.name]
        return function

    def __repr__(self) -> str:
        return self.python()


def _callees(native: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    callees: dict[str, Any] = {}
    for op in native.ops:
        if op.is_fusion:
            found[op.name] = op.fusion_function()
        elif op.callee is not None:
            if callees.setdefault(op.name, op.callee) is not op.callee and op.callee != callees[op.name]:
                raise ValueError(f"this trace calls two operators that are both named {op.name}")
            found[op.name] = _on_flat_results(op)
    return found


def _on_flat_results(op: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        results = leaves(op.function(op.callee, *args, **kwargs))
        return results[0] if len(results) == 1 else results

    return call


def from_trace(trace: TraceCtx) -> TraceCtx:
    """A trace with the same signature and no lines."""
    if not isinstance(trace, TraceCtx) or len(trace.segments) > 1:
        raise TypeError("from_trace takes a trace of one segment")
    made = TraceCtx._empty(trace._editor, trace._name)
    made._siginfo = trace._siginfo
    made.args, made._output, made.tags, made._saved_count = trace.args, trace.output, {*trace.tags}, trace._saved_count
    return made


def get_tracectx() -> TraceCtx | None:
    found: TraceCtx | None = recording.get()
    return found


@contextlib.contextmanager
def tracectx(trace: TraceCtx | None) -> Iterator[None]:
    """Record calls of symbols and of PyTorch into `trace`, or with None run them. Real tensors become constants."""
    if not isinstance(trace, TraceCtx | None):
        raise TypeError(f"tracectx takes a trace, not {type(trace).__name__}")
    with recording_into(trace), RecordTorchCalls():
        yield


def _with_autograd(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Recording turns autograd off, and leaving inference mode turns it on again."""

    def detached(leaf: Any) -> Any:
        return leaf.detach() if isinstance(leaf, torch.Tensor) and leaf.requires_grad else leaf

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_leaves(detached, (args, kwargs))
        with torch.inference_mode(False):
            return fn(*args, **kwargs)

    return call


def trace() -> Callable[..., TraceCtx]:
    """`trace()(fn, *args)` gives the trace of a function without running it. Python runs it natively, on proxies."""

    def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TraceCtx:
        made = TraceCtx()

        def to_proxy(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor | TensorProxy):
                return leaf
            made.args += (TensorProxy(like=leaf, requires_grad=leaf.requires_grad),)
            return made.args[-1]

        with recording_into(made):
            args, kwargs = map_leaves(to_proxy, (args, kwargs))
        with tracectx(made):
            original = inspect.unwrap(fn, stop=lambda each: not isinstance(each, _C.CompiledFunction))
            # The transforms of torch.func take no proxies, so such a function is recorded as one call of PyTorch.
            if getattr(fn, "_is_transformed", False):
                prims.python_return(made._record(_with_autograd(original), args, kwargs))
            else:
                prims.python_return(original(*args, **kwargs))
        return made

    return record
