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

# Lines of the last five kinds compute nothing, and Thunder's transforms often skip them.
PrimIDs: _Any = _enum.Enum(  # type: ignore[misc]
    "PrimIDs", [*map(str.upper, _NAMES), "RETURN", "DEL", "COMMENT", "UNPACK_TRIVIAL", "UNPACK_SEQUENCE"]
)


class _Statement(_Symbol):
    """Its lines are there for transforms to read, and become no ops."""

    def __init__(self, name: str, kind: str) -> None:
        super().__init__(name, lambda *args: None, module="prims", id=PrimIDs[kind])

    def __call__(self, /, *args: _Any, **kwargs: _Any) -> None:
        _current_trace(self.name).add_bound_symbol(_BoundSymbol(self, args, kwargs, None))


python_return = _Statement("python_return", "RETURN")
python_del = _Statement("python_del", "DEL")  # The runtime frees every tensor after its last use anyway.
comment = _Statement("comment", "COMMENT")
unpack_sequence = _Statement("unpack_sequence", "UNPACK_SEQUENCE")  # Gives the saved tensors of a backward trace.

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
