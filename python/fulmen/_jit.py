"""`jit`."""

import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fulmen import _executors
from fulmen._budget import checked_budget
from fulmen._function import CompiledFunction, CompiledMethod, Options
from fulmen._generation import checked_speculation
from fulmen._module import ThunderModule, compiled_functions
from fulmen._trace.hooks import changes_results, has_trace_hooks, overrides
from fulmen._wrapping.torch_compile_arguments import TRANSLATED, settings_of
from fulmen._wrapping.transformed_modules import restored_on_error
from fulmen.core._lookaside import Lookaside
from fulmen.core.options import CACHE_OPTIONS, SHARP_EDGES_OPTIONS, DebugOptions
from fulmen.core.transform_common import Transform

# The beginnings of names that are accepted, and have nothing to set.
_THUNDERS_OPTIONS = ("langctx", "disable_torch_autograd", "nv_")


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def _check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def _instances(name: str, items: object, kind: type) -> tuple[Any, ...]:
    if not isinstance(items, list | tuple | None) or not all(isinstance(item, kind) for item in items or ()):
        raise TypeError(f"{name} must be a list of instances of {kind.__name__}, not {items!r}")
    return tuple(items or ())


def _compile_with(fn: Callable[..., Any], options: Options, transforms: object) -> Any:
    added = _instances("transforms", transforms, Transform)
    inner = fn._compiled if isinstance(fn, ThunderModule) else fn
    if isinstance(inner, CompiledFunction) and (inner._options.transforms or inner._options.lookasides):
        fn, own = inner.__wrapped__, inner._options
        options = options._replace(
            transforms=own.transforms + options.transforms, lookasides=options.lookasides + own.lookasides
        )
    every = options.transforms + added
    options = options._replace(transforms=every, fullgraph=options.fullgraph or changes_results(every))
    if any(transform._asks_for_cuda_graphs for transform in every):
        options = options._replace(cuda_graphs=True)
    if not isinstance(fn, torch.nn.Module):
        for transform in added:
            if overrides(transform, "transform_module") and not has_trace_hooks(transform):
                raise TypeError(f"{type(transform).__name__} transforms a torch.nn.Module, not a {type(fn).__name__}")
        return (CompiledMethod if isinstance(fn, types.MethodType) else CompiledFunction)(fn, options)
    module = ThunderModule(fn, options)
    if added:
        with restored_on_error(fn):
            for transform in added:
                transform.transform_module(module)
    return module


def with_transforms(compiled: object, transforms: Sequence[Transform]) -> Any:
    direct = compiled._compiled if isinstance(compiled, ThunderModule) else compiled_functions(compiled)[0]
    return _compile_with(direct.__wrapped__, direct._options, transforms)


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    fullgraph: bool = False,
    executors: Sequence[Any] | None = None,
    transforms: Sequence[Transform] | None = None,
    lookasides: Sequence[Lookaside] | None = None,
    cache: str | None = None,
    recompile_limit: int = 128,
    cuda_graphs: bool | None = None,
    memory_budget: float | None = None,
    speculate: bool | int = False,
    sharp_edges: str | None = None,
    debug_options: DebugOptions | None = None,
    dynamic: bool | None = None,
    disable: bool = False,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    backend: str | None = None,
    **unknown: object,
) -> Any:
    """Compile a function or a module, on its first call and whenever something that it read has changed.

    A module gives a `ThunderModule`, which shares its parameters. Without `fn`, it gives a decorator.

    Args:
        fullgraph: raise `CaptureError` where Fulmen would warn and run the call eagerly.
        executors: names or instances, in order of priority. PyTorch runs whatever they leave.
        transforms: applied in order, to the module at once and to each trace as it is made.
        lookasides: functions for the interpreter to run in place of others.
        cache: "constant values" (the default) makes a size or a number symbolic once it has changed, and
            "same input" is an alias for it. "symbolic values" does so for the arguments from the first call.
            "no caching" compiles every call.
        recompile_limit: how many compilations to keep. Calls that need more run eagerly.
        cuda_graphs: True uses them wherever they can be used, False never, and None where launches dominate.
        memory_budget: how much to keep for backward, which recomputes the rest. From 0 to 1 it is a fraction of
            what is kept by default, and above that a number of bytes.
        speculate: True has `generate` check several drafted tokens in each step, and a number says how many.
        sharp_edges: "error" means `fullgraph=True`. "allow" and "warn" change nothing.
        debug_options: what the interpreter is to record or show.
        dynamic: True means `cache="symbolic values"`, and False that a size which changes compiles again.
        disable: return `fn` as it is.
        mode, options, backend: as for `torch.compile`.
    """
    given = {name: value for name, value in locals().items() if name not in ("fn", "unknown")}
    for name in unknown:
        if not name.startswith(_THUNDERS_OPTIONS):
            raise TypeError(f"there is no option {name!r}; the options are {', '.join(jit.__kwdefaults__ or ())}")
    if fn is None:
        return functools.partial(jit, **given)
    if mode is not None or options is not None or backend is not None:
        defaults = jit.__kwdefaults__ or {}
        chosen = {name: value for name, value in given.items() if value != defaults[name] and name not in TRANSLATED}
        return jit(fn, **{**settings_of(mode, options, backend, given), **chosen})
    if not callable(fn):
        raise TypeError(f"Fulmen compiles a function or a torch.nn.Module, not {type(fn).__name__}")
    _check_flag("fullgraph", fullgraph)
    _check_flag("disable", disable)
    if dynamic is not None:
        _check_flag("dynamic", dynamic)
        if cache == "symbolic values" and not dynamic:
            raise ValueError('dynamic=False contradicts cache="symbolic values"')
        cache = cache or ("symbolic values" if dynamic else None)
    if type(recompile_limit) is not int or not 0 < recompile_limit < 2**31:
        raise ValueError(f"recompile_limit must be a positive integer, not {recompile_limit!r}")
    if cuda_graphs is not None and not isinstance(cuda_graphs, bool):
        raise TypeError(f"cuda_graphs must be True, False or None, not {cuda_graphs!r}")
    if cache is not None:
        _check_choice("cache", cache, list(map(str, CACHE_OPTIONS)))
    if sharp_edges is not None:
        _check_choice("sharp_edges", sharp_edges, list(map(str, SHARP_EDGES_OPTIONS)))
    if not isinstance(debug_options, DebugOptions | None):
        raise TypeError(f"debug_options must be a fulmen.DebugOptions, not {debug_options!r}")
    checked = Options(
        _executors.checked(executors),
        fullgraph or sharp_edges == "error",
        cache != "no caching",
        recompile_limit,
        cache == "symbolic values" or dynamic is True,
        cuda_graphs,
        lookasides=_instances("lookasides", lookasides, Lookaside),
        memory_budget=None if memory_budget is None else checked_budget("memory_budget", memory_budget),
        cache=CACHE_OPTIONS(cache or "constant values"),
        sharp_edges=SHARP_EDGES_OPTIONS(sharp_edges or "allow"),
        debug=dataclasses.replace(debug_options or DebugOptions()),
        sizes_vary=dynamic is not False,
        speculate=speculate if isinstance(speculate, bool) else checked_speculation("speculate", speculate),
    )
    return fn if disable else _compile_with(fn, checked, transforms)
