"""The base of all executors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import fulmen.torch
from fulmen._pytorch.trees import leaves
from fulmen._registry import Registry
from fulmen._trace import gradient_rules as rules
from fulmen._trace.hooks import blamed_on
from fulmen.core import prims
from fulmen.core.proxies import Editor
from fulmen.core.symbol import BoundSymbol, Symbol

Callback = Callable[..., Any]

registered: Registry["Executor"] = Registry("executor")


@dataclasses.dataclass(frozen=True)
class Implementation:
    symbol: Symbol
    checker: Callback | None = None
    execution_transform: Callback | None = None
    grad_transform: Callback | None = None

    def call(self, callback: Callback, defaults: tuple[Any, ...], args: tuple[Any, ...], kwargs: Any) -> Any:
        """`defaults` are those that the op's arguments leave out."""
        full = (*args, *defaults)
        own, kwargs = self.symbol._own_arguments(full, kwargs)
        return rules.call_with_what_it_takes(callback, own, kwargs, len(args if own is full else own))


class _Claim:
    """Stands for a claimed op in traces. It runs as the original does, and has the executor's gradient."""

    def __init__(self, name: str, original: Callback, rule: Callback | None) -> None:
        self.name, self._apply, self._rule = name, original, rule

    def _differentiate(self, *call: Any) -> Any:
        return rules.differentiate(self.name, self._rule, Symbol(self.name, self._apply, module=""), *call)


def as_symbol(sym_or_id: object) -> Symbol:
    found = sym_or_id
    if isinstance(sym_or_id, prims.PrimIDs):
        found = getattr(prims, sym_or_id.name.lower(), None)
    elif isinstance(sym_or_id, str):
        found = getattr(fulmen.torch, sym_or_id.rpartition(".")[2], None)
    if not isinstance(found, Symbol):
        raise TypeError(f"expected a symbol such as fulmen.torch.silu, or its id, not {sym_or_id!r}")
    return found


class Executor:
    """Something that runs ops. Earlier executors in a list win, and PyTorch runs what none of them claims."""

    _keeps_ops_whole = False

    def __init__(self, name: str, *, version: object = None) -> None:
        if not isinstance(name, str) or not name:
            raise TypeError(f"the name of an executor must be a string, not {name!r}")
        self.name: str = name
        self.version = version
        self.implmap: dict[Symbol, Implementation] = {}
        self._claimable: set[object] = set()  # How the extension spells the keys of `implmap`.
        self._lookasides: dict[Any, Callback] = {}

    def _implement(self, implementation: Implementation) -> None:
        for role in ("checker", "execution_transform", "grad_transform"):
            callback = getattr(implementation, role)
            if callback is not None and not callable(callback):
                raise TypeError(f"{role} must be callable, not {callback!r}")
        key = implementation.symbol._key
        self.implmap[implementation.symbol] = implementation
        self._claimable.add(key if isinstance(key, str) else ".call")

    def _parts(self, follows_fusion: bool) -> list[Any]:
        """What the extension gets for it."""
        return [self] if self.implmap else []

    def _checked(self, bsym: BoundSymbol) -> Implementation | None:
        found = self.implmap.get(bsym.sym)
        if found is None or found.checker is None:
            return found
        return found if found.call(found.checker, *_split_defaults(bsym), bsym.kwargs) else None

    def _claim(self, native: Any, op: Any, is_tracked: bool) -> Any:
        """None to pass, True to keep the op whole, or a trace that implements it with the holder of its gradient."""
        editor = Editor(native)
        bsym = BoundSymbol._of(editor, op)
        with blamed_on(f"the executor {self.name!r}"):
            found = rules.record_call(editor, (), {}, lambda: self._checked(bsym), op)[1]
            if found is None or self._keeps_ops_whole:
                return found and True
            defaults, args = _split_defaults(bsym)
            rule = found.grad_transform and functools.partial(found.call, found.grad_transform, defaults)
            if is_tracked and rule:
                trace, returned, gradients = rules.run_rule(
                    editor, args, bsym.kwargs, lambda: rule(args, bsym.kwargs), op
                )
                # A rule may return only the results that have gradients. Its own operator then stays, and uses it.
                if getattr(bsym.sym, "_gradient", None) is found and len(leaves(returned)) < len(op.results):
                    return None
                rules.forward_part(trace, gradients)
            elif found.execution_transform and not (is_tracked and op.is_effectful):
                execute = functools.partial(found.call, found.execution_transform, defaults, args, bsym.kwargs)
                trace, returned = rules.record_call(editor, args, bsym.kwargs, execute, op)
            else:
                return None
            original = bsym.sym._apply if op.callee is not None else op.function
            return trace._assemble(rules.results_for(op, returned)), _Claim(f"{self.name}_{op.name}", original, rule)

    def __deepcopy__(self, memo: object) -> "Executor":
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return (_named, (self.name,)) if registered.entries.get(self.name) is self else super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"


def _split_defaults(bsym: BoundSymbol) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    count = bsym._op.argument_count
    return bsym.args[count:], bsym.args[:count]


def _named(name: str) -> Executor:
    return registered.get(name)
