"""`grad`, `vjp`, `jvp` and `vmap`: those of `torch.func`, compiled."""

import collections
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fulmen._capture import function_transforms
from fulmen._capture.function_transforms import is_interpreted
from fulmen._function import CompiledFunction
from fulmen._jit import jit
from fulmen._module import ThunderModule

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]

function_transforms.jit = jit


def _original(func: Function) -> Function:
    if isinstance(func, ThunderModule):
        func = func._compiled
    return func.__wrapped__ if isinstance(func, CompiledFunction) else func


def _compile_like(func: Function, transformed: Function) -> Any:
    """With the options of `func`, if that is compiled."""
    if isinstance(func, ThunderModule):
        func = func._compiled
    return CompiledFunction(transformed, func._options) if isinstance(func, CompiledFunction) else jit(transformed)


def compile_transformed(transform: Callable[[Function], Function], func: Function) -> Any:
    if not callable(func):
        raise TypeError(f"Fulmen transforms a function or a torch.nn.Module, not {type(func).__name__}")
    transformed = transform(_original(func))
    if is_interpreted():
        return transformed
    compiled = _compile_like(func, transformed)
    compiled._is_transformed = True
    return compiled


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """Compile a function that gives the gradient of `func`, as `torch.func.grad` does."""
    return compile_transformed(lambda original: torch.func.grad(original, argnums, has_aux), func)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """Compile a function that gives `(gradient, value)`, or `(gradient, (value, aux))`."""
    return compile_transformed(lambda original: torch.func.grad_and_value(original, argnums, has_aux), func)


def value_and_grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Any:
    """Compile a function that gives `(value, gradient)`, or `((value, aux), gradient)`."""

    def transform(original: Function) -> Function:
        both = torch.func.grad_and_value(original, argnums, has_aux)

        @functools.wraps(original, updated=())
        def value_first(*args: Any, **kwargs: Any) -> Any:
            return both(*args, **kwargs)[::-1]

        return value_first

    return compile_transformed(transform, func)


def vmap(
    func: Function, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", *, chunk_size: int | None = None
) -> Any:
    """Compile a function that maps `func` over a dimension of its arguments, as `torch.func.vmap` does."""
    return compile_transformed(
        lambda original: torch.vmap(original, in_dims, out_dims, randomness, chunk_size=chunk_size), func
    )


# `vjp` and `jvp` take the function with each call, so their compiled forms are kept here. Options may not be hashable.
_compiled_calls: weakref.WeakKeyDictionary[Any, collections.deque[tuple[Any, Function]]] = weakref.WeakKeyDictionary()
_MOST_FORMS = 8  # Of one function.


def _owner(func: Function) -> Any:
    """What stays the same when a function is made anew for each call, as a lambda or a partial is."""
    func = inspect.unwrap(func)
    if isinstance(func, functools.partial):
        return _owner(func.func)
    return func if isinstance(func, torch.nn.Module) else getattr(func, "__code__", type(func))


def _compiled_call(transform: Function, func: Function) -> Function:
    if is_interpreted():
        return transform
    compiled = func._compiled if isinstance(func, ThunderModule) else func
    key = transform, compiled._options if isinstance(compiled, CompiledFunction) else None
    known = _compiled_calls.setdefault(_owner(compiled), collections.deque(maxlen=_MOST_FORMS))
    for other, form in tuple(known):
        if other == key:
            return form
    call: Function = _compile_like(func, transform)
    known.append((key, call))
    return call


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> Any:
    """Give `(func(*primals), pullback)` from compiled code, as `torch.func.vjp` does. The pullback is compiled too."""
    return _compiled_call(torch.func.vjp, func)(_original(func), *primals, has_aux=has_aux)


def jvp(func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False) -> Any:
    """Give `(func(*primals), its tangent)` from compiled code, as `torch.func.jvp` does."""
    return _compiled_call(torch.func.jvp, func)(_original(func), primals, tangents, strict=strict, has_aux=has_aux)
