"""`compile`."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from fulmen import recipes
from fulmen._jit import check_flag
from fulmen.core.recipe import Plugin, Recipe


def compile(
    fn: Callable[..., Any],
    recipe: str | Recipe = "auto",
    plugins: str | Plugin | Sequence[str | Plugin] | None = None,
    *,
    fullgraph: bool = False,
    **unknown: object,
) -> Any:
    """Compile a function or a module by a recipe, with plugins. Both are names or instances. `jit` has finer settings.

    The recipe "hf-transformers" compiles a model's `generate` too. "auto" selects it for the models of transformers
    and peft, and "default" for anything else that no recipe is registered for.
    """
    if unknown:
        raise TypeError(f"compile() has no argument {next(iter(unknown))!r}; it accepts recipe, plugins, fullgraph")
    check_flag("fullgraph", fullgraph)
    chosen = copy.copy(recipes._resolve(recipe, fn))  # The caller's does not keep these plugins.
    chosen.add_plugins(plugins)
    chosen._fullgraph = fullgraph
    return chosen.apply(fn)
