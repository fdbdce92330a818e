"""The symbols that users declare with `Symbol(...)`, apart from any executor."""

from collections.abc import Collection
from typing import Any

from fulmen import _executors
from fulmen.core.symbol import Symbol
from fulmen.extend._executor import Callback
from fulmen.extend._operators import Operator, OperatorExecutor

# It joins every compilation once a symbol stands for a Python function.
_owner = OperatorExecutor("declared_symbols")


class DeclaredSymbol(Operator):
    """The `meta` of a primitive only gives types, so an executor must implement it. Any other's is its definition."""

    def __init__(
        self,
        name: str,
        meta: Callback,
        *,
        id: object = None,
        is_prim: bool = False,
        tags: Collection[Any] | None = None,
        executor: Any = None,
    ) -> None:
        if not isinstance(name, str) or not name or not callable(meta):
            raise TypeError(f"a Symbol needs a name and a function `meta`, not {name!r} and {meta!r}")

        def refuse(*args: Any, **kwargs: Any) -> Any:
            raise RuntimeError(f"no executor implements {name!r}: see `OperatorExecutor.register_implementation`")

        super().__init__(executor or _owner, name, refuse if is_prim else meta, meta, not is_prim, tags or ())
        self.id, self.is_prim = name if id is None else id, is_prim

    def _stand_for(self, functions: Collection[Callback]) -> None:
        _owner._lookasides.update(dict.fromkeys(functions, self))
        if functions and _owner not in _executors.always:
            _executors.always = (_owner, *_executors.always)


Symbol._declared = DeclaredSymbol
