"""What the lines of a trace call, and the lines themselves."""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, ClassVar

import torch

from fulmen._ops import operators
from fulmen._ops.users_code import TraceableCallable
from fulmen._pytorch.trees import leaves, map_leaves
from fulmen.core._context import recording
from fulmen.core.proxies import Editor, TensorProxy, variableify

__all__ = ["BoundSymbol", "Symbol"]

namespaces: dict[str, ModuleType] = {}  # The modules of symbols enter themselves, under their names in traces.


class Symbol(TraceableCallable):
    """An operation. Calling it records a line inside `tracectx`, and otherwise runs it.

    `Symbol(name, meta, id=None, is_prim=False)` declares a new one, for executors to implement.
    """

    executor: Any = None
    _declared: ClassVar[Any]  # The class of those, given by `fulmen.extend`.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        is_declared = cls is Symbol and (args or kwargs) and "module" not in kwargs
        return super().__new__(cls._declared if is_declared else cls)

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *,
        module: str,
        id: object = None,
        is_fusion: bool = False,
        traced_as: str | None = None,
    ) -> None:
        self.name, self.module, self.is_fusion = name, module, is_fusion
        self.is_prim = module == "prims" and not is_fusion
        self._key: object = f"{module}.{traced_as or name}"
        self.id = self._key if id is None else id
        self._function = function

    @property
    def meta(self) -> Callable[..., Any]:
        """Maps proxies to proxies."""
        return self

    def _apply(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def _own_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Those of a line, as this symbol takes them."""
        return args, kwargs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace = recording.get()
        return self._apply(*args, **kwargs) if trace is None else trace._record(self._apply, args, kwargs)

    def bind(self, /, *args: Any, output: Any, subsymbols: object = (), **kwargs: Any) -> "BoundSymbol":
        """A line that calls this symbol, and gives its results the names of the proxies in `output`."""
        return BoundSymbol(self, args, kwargs, output)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<Symbol {self.module}.{self.name}>" if self.module else f"<Symbol {self.name}>"


def _symbol_of(op: Any) -> Symbol:
    if op.is_fusion:
        return Symbol(
            op.name, lambda *args, **kwargs: op.fusion_function()(*args, **kwargs), module="prims", is_fusion=True
        )
    if isinstance(op.callee, Symbol):
        return op.callee
    if op.callee is not None:
        return Symbol(op.name, functools.partial(op.function, op.callee), module=op.module)
    found = getattr(namespaces.get(op.module), op.name, None)
    return found if isinstance(found, Symbol) else Symbol(op.name, op.function, module=op.module)


def _is_tensor(leaf: object) -> bool:
    return isinstance(leaf, TensorProxy | torch.Tensor)


def _same_but_for_tensors(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same_but_for_tensors, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return list(a) == list(b) and all(map(_same_but_for_tensors, a.values(), b.values()))
    return a is b or (_is_tensor(a) and _is_tensor(b))


class BoundSymbol:
    """One line of a trace: `output = sym(*args, **kwargs)`."""

    def __init__(self, sym: Symbol, args: Any, kwargs: Mapping[str, Any], output: Any) -> None:
        self.sym, self.args, self.kwargs, self.output = sym, tuple(args), dict(kwargs), output
        self._op: Any = None  # The op that it was made from, which knows its line and its body.
        self._editor: Any = None
        self._as_made: Any = None
        self.header = ""  # Thunder prints it above the line.

    @staticmethod
    def _of(editor: Editor, op: Any) -> "BoundSymbol":
        args, kwargs = editor.to_proxies(editor.native.arguments(op))
        if op.target and op.module != "ltorch.on_copies":
            args += operators.positional_defaults(op.target)[len(args) :]
        results = editor.to_proxies(op.results)
        output = results[0] if len(results) == 1 else tuple(results) or None
        line = (Fusion if op.is_fusion else BoundSymbol)(_symbol_of(op), args, kwargs, output)
        line._op, line._editor = op, editor
        line._as_made = line.sym, map_leaves(lambda leaf: leaf, (args, kwargs))
        return line

    @property
    def subsymbols(self) -> list["BoundSymbol"]:
        """The ops that it decomposes into, or that a fusion computes."""
        return [BoundSymbol._of(self._editor, op) for op in self._op.body] if self._is_the_same_call() else []

    @property
    def source_filename(self) -> str | None:
        """With `source_line`, where the program made the call."""
        return self._op.line[0] or None if self._op else None

    @property
    def source_line(self) -> int | None:
        return self._op.line[1] or None if self._op else None

    @property
    def has_effects(self) -> bool:
        """Whether it is random, writes, or does anything else that must happen once and in order."""
        return bool(self._op.is_effectful) if self._is_the_same_call() else self.output is None

    @property
    def flat_args(self) -> list[Any]:
        return leaves((self.args, self.kwargs))

    @property
    def flat_outs(self) -> list[Any]:
        return [] if self.output is None else leaves(self.output)

    @property
    def flat_proxy_args(self) -> tuple[TensorProxy, ...]:
        return tuple(leaf for leaf in self.flat_args if isinstance(leaf, TensorProxy))

    @property
    def flat_proxy_outs(self) -> tuple[TensorProxy, ...]:
        return tuple(leaf for leaf in self.flat_outs if isinstance(leaf, TensorProxy))

    @property
    def flat_variableified_proxy_args(self) -> tuple[Any, ...]:
        return tuple(map(variableify, self.flat_proxy_args))

    @property
    def flat_variableified_proxy_outs(self) -> tuple[Any, ...]:
        return tuple(map(variableify, self.flat_proxy_outs))

    def from_bsym(self, **changes: Any) -> "BoundSymbol":
        """A copy with another `sym`, `args`, `kwargs` or `output`. Its subsymbols follow from those."""
        fields = {"sym": self.sym, "args": self.args, "kwargs": self.kwargs, "output": self.output}
        if unknown := changes.keys() - fields.keys() - {"subsymbols", "header"}:
            raise TypeError(f"from_bsym() cannot change {min(unknown)!r}; it takes {', '.join(fields)}")
        fields |= {name: value for name, value in changes.items() if name in fields}
        if not isinstance(fields["sym"], Symbol):
            raise TypeError(f"sym must be a Symbol, such as fulmen.torch.tanh, not {fields['sym']!r}")
        line = (type(self) if fields["sym"] == self.sym else BoundSymbol)(**fields)
        line._op, line._editor, line._as_made = self._op, self._editor, self._as_made
        return line

    def from_bsym_swap_proxies(
        self,
        swap_map: Mapping[Any, Any],
        *,
        skip_inputs: bool = False,
        skip_output: bool = False,
        skip_subsymbols: bool = False,
    ) -> "BoundSymbol":
        """A copy with proxies replaced. The keys are proxies, or `variableify` of them."""

        def swap(leaf: Any) -> Any:
            return swap_map.get(variableify(leaf), swap_map.get(leaf, leaf)) if isinstance(leaf, TensorProxy) else leaf

        args, kwargs = (self.args, self.kwargs) if skip_inputs else map_leaves(swap, (self.args, self.kwargs))
        return self.from_bsym(
            args=args, kwargs=kwargs, output=self.output if skip_output else map_leaves(swap, self.output)
        )

    def _is_the_same_call(self) -> bool:
        made = self._as_made
        return made is not None and self.sym is made[0] and _same_but_for_tensors((self.args, self.kwargs), made[1])

    def _is_untouched(self) -> bool:
        if not self._is_the_same_call():
            return False
        values = Editor.to_values([*filter(_is_tensor, self.flat_args), *self.flat_outs])
        return not any(isinstance(x, torch.Tensor) for x in values) and values == [
            *self._op.operands,
            *self._op.results,
        ]

    def _line(self) -> tuple[Any, ...]:
        """As the extension takes it."""
        operands = list(filter(_is_tensor, self.flat_args)) if self._is_the_same_call() else None
        return self._op, self.sym._apply, *Editor.to_values((operands, self.args, self.kwargs, self.flat_outs))

    def __repr__(self) -> str:
        if self._is_untouched():
            return str(self._op)

        def show(tree: Any) -> str:
            return repr(map_leaves(lambda leaf: _Name(leaf.name) if isinstance(leaf, TensorProxy) else leaf, tree))

        arguments = [*map(show, self.args), *(f"{name}={show(value)}" for name, value in self.kwargs.items())]
        return f"{'' if self.output is None else show(self.output) + ' = '}{self.sym.name}({', '.join(arguments)})"


class _Name(str):
    __repr__ = str.__str__


class Fusion(BoundSymbol):
    """A line that is one generated kernel."""

    @property
    def source(self) -> str:
        """Its C++ or CUDA source."""
        return str(self._op.kernel_source())
