"""NumPy inside compiled code. Its functions run for real on every call, and the program holds stand-ins meanwhile."""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fulmen._pytorch.trees import leaves

# These reach outside the process, or call back into the program.
_REFUSED_MODULES = ("numpy.lib._npyio_impl", "numpy.lib.npyio", "numpy.ctypeslib", "numpy.testing")
_REFUSED_NAMES = ("tofile", "dump", "fromfile", "frombuffer", "set_printoptions", "seterr", "seterrcall")

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_READERS = frozenset(
    {"__getitem__", "__len__", "__bool__", "__int__", "__index__", "__float__", "__neg__", "__abs__", "__invert__"}
    | {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"}
    | {f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")}
    | {"astype", "copy", "flatten", "item", "ravel", "reshape", "squeeze", "tolist", "transpose"}
)


class ArrayStandIn:
    """Stands for the object in a slot: most often an array, a scalar or a generator that NumPy made during the call."""

    __slots__ = ("kind", "number", "slot")

    def __init__(self, kind: type, slot: int | None, number: Any = None) -> None:
        self.kind = kind
        self.slot = slot
        self.number = number  # A scalar whose value is symbolic needs no slot until NumPy is given it.


def _numpy() -> Any:
    return sys.modules.get("numpy")


def _is_generator(value: object) -> bool:
    random = sys.modules.get("numpy.random")
    return random is not None and type(value) in (random.RandomState, random.Generator)


def is_array_result(value: Any) -> bool:
    """Whether a result is left open, to be read by later real calls."""
    if type(value) is torch.Generator:
        return True
    if (numpy := _numpy()) is None:
        return False
    if type(value) is numpy.ndarray:
        return not value.dtype.hasobject
    return isinstance(value, numpy.number) or _is_generator(value)


def is_numpy_constant(value: object) -> bool:
    if (numpy := _numpy()) is None:
        return False
    is_scalar_type = isinstance(value, type) and issubclass(value, numpy.generic)
    return is_scalar_type or isinstance(value, numpy.dtype | numpy.bool_ | numpy.ufunc) or _is_generator(value)


def is_numpy_function(function: Any) -> bool:
    if (numpy := _numpy()) is None:
        return False
    if isinstance(function, type):
        return issubclass(function, numpy.generic) or function.__module__.startswith("numpy.random")
    kind = type(function)
    if kind is types.FunctionType and "." in function.__qualname__:
        return False  # A method of a Python class such as `finfo`, which the interpreter can follow.
    # Asking anything else for an attribute could run the program's code.
    if kind.__module__ != "builtins" and not kind.__module__.startswith(("numpy", "_cython")):
        return False
    owner = getattr(function, "__objclass__", None) or (function if hasattr(function, "__module__") else kind)
    if _is_generator(getattr(function, "__self__", None)):
        owner = type(function.__self__)
    module = str(getattr(owner, "__module__", ""))
    is_refused = module in _REFUSED_MODULES or getattr(function, "__name__", "") in _REFUSED_NAMES
    return module.partition(".")[0] == "numpy" and not is_refused


def metadata_of(array: Any) -> dict[str, Any]:
    """Of an array from before the call. A dict, so that sizes which change become symbolic."""
    known = {name: getattr(array, name) for name in ("shape", "ndim", "size", "dtype")}
    return known | {"has objects": array.dtype.hasobject, "is writable": array.flags.writeable}


def selects_number(dtype: Any, rank: int, index: Any) -> bool:
    items = index if type(index) is tuple else (index,)
    return dtype.kind in "fiu" and dtype.itemsize <= 8 and len(items) == rank and all(type(i) is int for i in items)


def copy_element(array: Any, index: Any) -> Any:
    """As an array, whose value the prologue does not guard."""
    return _numpy().array(array[index])


def conversion_of(method: Any, kind: type) -> type | None:
    """The built-in class that does to a scalar's value what its method does to it."""
    own = int if issubclass(kind, _numpy().integer) else float
    name = getattr(method, "__name__", "")
    return {"__float__": float, "__int__": int, "__index__": int, "item": own}.get(name)


def _shared(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _copied(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    converted = torch.as_tensor(tensor, **options)
    return tensor.clone() if converted is tensor else converted


def tensor_form(function: Any, options: dict[str, Any]) -> Callable[..., torch.Tensor] | None:
    """What does to a tensor that shares an array's memory as `function` does to the array."""
    if function is torch.from_numpy:
        return None if options else _shared
    if not options.keys() <= {"dtype", "device"}:
        return None
    return _copied if function is torch.tensor else function if function is torch.as_tensor else None


def is_taken_as_number(kind: type, function: Any) -> bool:
    """The functions that make a tensor of data go by a scalar's dtype."""
    numpy = _numpy()
    is_number = bool(numpy) and issubclass(kind, numpy.integer | numpy.float16 | numpy.float32 | numpy.float64)
    return is_number and not any(function is maker for maker in (torch.tensor, torch.as_tensor, torch.asarray))


def only_reads(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of NumPy is sure to change no array and to draw no number."""
    if isinstance(function, _numpy().ufunc):
        return len(args) == function.nin and "out" not in kwargs
    return getattr(function, "__name__", "") in _READERS


def snapshot_arrays(arguments: Any) -> Callable[[], None]:
    numpy = _numpy()
    copies = [(x, x.copy()) for x in leaves(arguments) if type(x) is numpy.ndarray and x.flags.writeable]

    def restore() -> None:
        for array, copy in copies:
            array[...] = copy

    return restore


def snapshot_numpy_generator(value: Any) -> Callable[[], None] | None:
    if not _is_generator(value):
        return None
    if hasattr(value, "bit_generator"):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return functools.partial(value.set_state, value.get_state(legacy=False))


def _iterate(array: Any) -> Iterator[Any]:
    return (array[index] for index in range(len(array)))


def array_lookasides() -> dict[Any, Callable[..., Any]]:
    return {numpy.ndarray.__iter__: _iterate} if (numpy := _numpy()) else {}
