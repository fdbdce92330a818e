"""Executors that bring operators of their own."""

import enum
import numbers
from collections.abc import Collection
from typing import Any

import torch

from fulmen._errors import TransformError
from fulmen._ops.users_code import owned
from fulmen._pytorch.private import version_of
from fulmen._pytorch.proxies import active_recording
from fulmen._pytorch.trees import leaves
from fulmen._trace import gradient_rules as rules
from fulmen._trace.hooks import blamed_on
from fulmen.core.proxies import Editor, TensorProxy
from fulmen.core.symbol import Symbol
from fulmen.extend._executor import Callback, Executor, Implementation, as_symbol

_CONSTANTS = numbers.Number | torch.SymInt | torch.SymFloat | str | torch.dtype | None


class OpTags(enum.Enum):
    """An operator with neither is taken to be pure: it is dropped if unused, and merged with an identical call."""

    RANDOM_OP = enum.auto()
    DONT_DCE = enum.auto()


def _any_requires_grad(tree: Any) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves(tree))


def _versions(tree: Any) -> list[int]:
    return [version_of(leaf) for leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_floating(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


class Operator(Symbol):
    """`meta` runs on proxies while tracing, and `fn` on real tensors afterwards."""

    def __init__(
        self, executor: Executor, name: str, fn: Callback, meta: Callback, is_like: bool, tags: Collection[Any]
    ) -> None:
        super().__init__(name, fn, module="", id=name)
        self._key = object()
        self.executor, self.tags = executor, tuple(tags)
        self._meta, self._reference = meta, meta if is_like else None
        self._is_random, self._has_effects = OpTags.RANDOM_OP in tags, OpTags.DONT_DCE in tags
        self._gradient: Implementation | None = None

    @property
    def meta(self) -> Callback:
        return self._meta

    def _apply(self, /, *args: Any, **kwargs: Any) -> Any:
        if mode := active_recording():
            return mode.record_users_operator(self, args, kwargs)
        is_tracked = torch.is_grad_enabled() and _any_requires_grad((args, kwargs))
        if is_tracked and self._reference:
            return self._reference(*args, **kwargs)
        before = _versions((args, kwargs))
        results = owned(self._function(*args, **kwargs), (args, kwargs))
        if _versions((args, kwargs)) != before:
            error = TransformError(f"the operator {self.name!r} wrote to one of its arguments, which it must not")
            vars(error)["_fulmen_raised_by_hook"] = True  # Or the call would start again in eager.
            raise error
        if is_tracked and not _any_requires_grad(results) and any(map(_is_floating, leaves(results))):
            remedy = "`like=`" if self._gradient else "`like=` or a `grad_transform`"
            raise RuntimeError(f"PyTorch cannot differentiate the operator {self.name!r}; give it {remedy}")
        return results

    def _infer(self, native: Any, args: Any, kwargs: Any) -> Any:
        editor = Editor(native)
        args, kwargs = editor.to_proxies((args, kwargs))
        with blamed_on(f"the meta function of {self.name!r}"):
            described = rules.record_call(editor, args, kwargs, lambda: self._meta(*args, **kwargs), None)[1]
            if not all(isinstance(leaf, TensorProxy | _CONSTANTS) for leaf in leaves(described)):
                raise TransformError(f"it must return proxies, numbers, strings or None, not {described!r}")
        return editor.to_values(described)

    def _differentiate(self, *call: Any) -> Any:
        found = self._gradient
        rule = found and (lambda args, kwargs: found.call(found.grad_transform, (), args, kwargs))  # type: ignore[arg-type]
        return rules.differentiate(self.name, rule, self._reference, *call)


class OperatorExecutor(Executor):
    """Runs single ops with your own functions."""

    def __init__(self, name: str, *, version: object = None) -> None:
        super().__init__(name, version=version)
        self.opmap: dict[str, Symbol] = {}

    def register_operator(
        self,
        name: str,
        *,
        like: Callback | None = None,
        meta: Callback | None = None,
        tags: Collection[Any] | None = None,
        module: object = None,
        fn: Callback | None = None,
        replaces: Callback | Collection[Callback] | None = None,
    ) -> Symbol:
        """Define an operator, and return its symbol.

        Args:
            like: a function that computes the same by other ops. It gives the results' types, and the gradient.
            meta: or else a function from proxies to proxies that gives the types.
            fn: what runs, on real tensors. It must not write to them. By default it is `module`'s attribute `name`.
            replaces: one Python function or several, whose calls, in compiled code, become calls of this operator.
        """
        if not isinstance(name, str) or not name:
            raise TypeError(f"the name of an operator must be a string, not {name!r}")
        fn = getattr(module, name, None) if fn is None and module is not None else fn
        describe = meta or like
        if not callable(fn) or not callable(describe) or (meta is not None and like is not None):
            raise TypeError(f"the operator {name!r} needs a function `fn`, and one of `like` and `meta`")
        replaced = replaces if isinstance(replaces, list | tuple | set) else [] if replaces is None else [replaces]
        if not all(map(callable, replaced)):
            raise TypeError(f"replaces must be callable, not {replaces!r}")
        symbol = self.opmap[name] = Operator(self, name, fn, describe, like is not None, tags or ())
        self._lookasides.update(dict.fromkeys(replaced, symbol))
        return symbol

    def register_implementation(
        self,
        sym_or_id: object,
        op: Symbol | None = None,
        *,
        checker: Callback | None = None,
        execution_transform: Callback | None = None,
        grad_transform: Callback | None = None,
    ) -> None:
        """Claim a symbol. Each callback takes its arguments, as proxies.

        Args:
            op: an operator with the same arguments, to run in its place.
            checker: says whether to claim this call.
            execution_transform: computes the results, in place of `op`.
            grad_transform: computes and returns the results, reads `get_grad` of them, and calls `put_grads`.
                Without one, the gradient is that of the original op.
        """
        symbol = as_symbol(sym_or_id)
        if op is None and execution_transform is None and grad_transform is None and not isinstance(symbol, Operator):
            raise TypeError("register_implementation needs an op, an execution_transform or a grad_transform")
        implementation = Implementation(symbol, checker, execution_transform or op, grad_transform)
        self._implement(implementation)
        if isinstance(symbol, Operator) and symbol.executor is self and grad_transform and not checker:
            symbol._gradient = implementation


class TemporaryExecutor(OperatorExecutor):
    """An operator executor that needs no name and no registration."""

    def __init__(self) -> None:
        super().__init__("temporary")
