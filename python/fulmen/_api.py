"""`jit` and `compile`."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fulmen import _executors
from fulmen._function import CompiledFunction, Options
from fulmen._generation import is_from_transformers
from fulmen._module import ThunderModule

_CACHE_OPTIONS = ("constant values", "same input", "symbolic values", "no caching")
_RECIPES = ("auto", "default", "hf-transformers")
_JIT_KEYWORDS = ("fullgraph", "executors", "cache", "recompile_limit", "cuda_graphs")
_PLUGINS = ("reduce-overhead",)


def _check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def jit(
    fn: Callable[..., Any],
    /,
    *,
    fullgraph: bool = False,
    executors: Sequence[str] | None = None,
    cache: str | None = None,
    recompile_limit: int = 128,
    cuda_graphs: bool | None = None,
    **unknown: object,
) -> Any:
    """Compile a function or a module, on its first call and whenever something that it read has changed.

    A module gives a `ThunderModule`, which shares its parameters.

    Args:
        fullgraph: raise `CaptureError` where Fulmen would warn and run the call eagerly.
        executors: names, in order of priority. PyTorch runs whatever they leave.
        cache: "constant values" (the default) makes a size or a number symbolic once it has changed, and
            "same input" is an alias for it. "symbolic values" does so for the arguments from the first call.
            "no caching" compiles every call.
        recompile_limit: how many compilations to keep. Calls that need more run eagerly.
        cuda_graphs: True uses them wherever they can be used, False never, and None where launches dominate.
    """
    if unknown:
        raise TypeError(f"jit() has no argument {next(iter(unknown))!r}; it accepts {', '.join(_JIT_KEYWORDS)}")
    if not callable(fn):
        raise TypeError(f"Fulmen compiles a function or a torch.nn.Module, not {type(fn).__name__}")
    if not isinstance(fullgraph, bool):
        raise TypeError(f"fullgraph must be True or False, not {fullgraph!r}")
    if type(recompile_limit) is not int or not 0 < recompile_limit < 2**31:
        raise ValueError(f"recompile_limit must be a positive integer, not {recompile_limit!r}")
    if cuda_graphs is not None and not isinstance(cuda_graphs, bool):
        raise TypeError(f"cuda_graphs must be True, False or None, not {cuda_graphs!r}")
    if cache is not None:
        _check_choice("cache", cache, _CACHE_OPTIONS)
    options = Options(
        _executors.check_names(executors),
        fullgraph,
        cache != "no caching",
        recompile_limit,
        cache == "symbolic values",
        cuda_graphs,
    )
    return ThunderModule(fn, options) if isinstance(fn, torch.nn.Module) else CompiledFunction(fn, options)


def compile(
    fn: Callable[..., Any],
    recipe: str = "auto",
    plugins: str | Sequence[str] | None = None,
    *,
    fullgraph: bool = False,
    **unknown: object,
) -> Any:
    """Compile a function or a module with the default settings. `jit` has the finer ones.

    The recipe "hf-transformers" compiles a model's `generate` too. "auto" selects it for the models of transformers
    and peft, and "default" for anything else.
    """
    if unknown:
        raise TypeError(f"compile() has no argument {next(iter(unknown))!r}; it accepts recipe, plugins, fullgraph")
    _check_choice("recipe", recipe, _RECIPES)
    names = plugins if isinstance(plugins, list | tuple) else [] if plugins is None else [plugins]
    for name in names:
        _check_choice("each of the plugins", name, _PLUGINS)
    if recipe == "hf-transformers" and not is_from_transformers(fn):
        raise TypeError(f'the recipe "hf-transformers" takes a model of transformers or peft, not {type(fn).__name__}')
    compiled = jit(fn, fullgraph=fullgraph, cuda_graphs=True if "reduce-overhead" in names else None)
    if recipe != "default" and is_from_transformers(fn):
        compiled._compile_generate()
    return compiled
