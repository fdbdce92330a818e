"""`prims` in traces: the primitives that every known op decomposes into."""

import enum as _enum
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

import fulmen.torch as _ltorch
from fulmen._ops import primitives as _primitives
from fulmen.core._context import current_trace as _current_trace
from fulmen.core.symbol import BoundSymbol as _BoundSymbol
from fulmen.core.symbol import Symbol as _Symbol
from fulmen.core.symbol import namespaces as _namespaces

_namespaces["prims"] = _sys.modules[__name__]

_NAMES = [name for name in vars(_primitives) if not name.startswith("_")]
_LIBRARY = ("linear", "embedding")  # Primitives in Thunder, and ATen's here.

# No trace has a line of the last three kinds, which Thunder's transforms often skip.
PrimIDs: _Any = _enum.Enum(  # type: ignore[misc]
    "PrimIDs", [*map(str.upper, _NAMES), "RETURN", "DEL", "COMMENT", "UNPACK_TRIVIAL"]
)


class _Return(_Symbol):
    def __call__(self, /, *results: _Any, **named: _Any) -> None:
        _current_trace("python_return").add_bound_symbol(_BoundSymbol(self, results, named, None))


python_return = _Return("python_return", lambda *results: None, module="prims", id=PrimIDs["RETURN"])

if _TYPE_CHECKING:

    def __getattr__(name: str) -> _Symbol:
        raise AttributeError(name)


globals().update(
    {name: _Symbol(name, getattr(_primitives, name), module="prims", id=PrimIDs[name.upper()]) for name in _NAMES}
)
globals().update({name: getattr(_ltorch, name) for name in _LIBRARY}, convert_element_type=globals()["convert"])

# Executors and transforms see the calls beneath a `prims.matmul`, and mean `torch.matmul` by it, as in Thunder.
_ours, _thunders = globals()["matmul"], _ltorch.__getattr__("matmul")
_ours._key, _ours.id = _thunders._key, _thunders.id
