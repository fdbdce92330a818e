"""`compile`."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from fulmen import recipes
from fulmen._jit import jit
from fulmen.core.recipe import Plugin, Recipe


def compile(
    fn: Callable[..., Any] | None = None,
    recipe: str | Recipe = "auto",
    plugins: str | Plugin | Sequence[str | Plugin] | None = None,
    **options: Any,
) -> Any:
    """Compile a function or a module by a recipe, with plugins. Both are names or instances.

    It takes the options of `jit`, and with them those of `torch.compile`. Without `fn`, it gives a decorator.

    "auto" selects the recipe "hf-transformers" for the models of transformers and peft, and "default" for anything
    else that no recipe is registered for.
    """
    # Refuses wrong options before a plugin has changed the model.
    jit(_nothing, **{name: value for name, value in options.items() if name != "transforms"})
    if fn is None:
        return functools.partial(compile, recipe=recipe, plugins=plugins, **options)
    if options.get("disable"):
        return fn
    chosen = copy.copy(recipes._resolve(recipe, fn))  # The caller's does not keep these plugins.
    chosen.add_plugins(plugins)
    chosen._given = {name: value for name, value in options.items() if value is not None}
    return chosen.apply(fn)


def _nothing() -> None:
    pass
