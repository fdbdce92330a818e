"""The built-in recipes, and the registry of names for `fulmen.compile(recipe=...)`."""

from collections.abc import Callable as _Callable

from fulmen._registry import Registry as _Registry
from fulmen.core.recipe import Recipe as _Recipe
from fulmen.recipes._built_in import BaseRecipe, HFTransformers

__all__ = ["BaseRecipe", "HFTransformers", "get_recipe_class", "get_recipes", "register_recipe"]

_recipes: _Registry[_Callable[[], _Recipe]] = _Registry("recipe")


def register_recipe(name: str, cls: _Callable[[], _Recipe]) -> None:
    """Make `name` stand for `cls()`."""
    if not callable(cls) or name == "auto":
        raise TypeError(f"a recipe is registered by its class, under a name other than 'auto', not {name!r}: {cls!r}")
    _recipes.add(name, cls)


def get_recipe_class(name: str) -> _Callable[[], _Recipe] | None:
    return _recipes.find(name)


def get_recipes() -> list[str]:
    return _recipes.names()


def _automatic(model: object) -> _Recipe:
    """The most derived class decides, and then the longest prefix."""
    for kind in model.__class__.__mro__:  # A compiled module shows its original's.
        path = f"{kind.__module__}.{kind.__qualname__}."
        if prefixes := [prefix for prefix in _Recipe._by_module if path.startswith(prefix.rstrip(".") + ".")]:
            recipe = _Recipe._by_module[max(prefixes, key=len)]
            if recipe is not HFTransformers or HFTransformers._takes(model):
                return recipe()
    return BaseRecipe()


def _resolve(recipe: object, model: object) -> _Recipe:
    if isinstance(recipe, _Recipe):
        return recipe
    if recipe == "auto":
        return _automatic(model)
    make = _recipes.find(recipe) if isinstance(recipe, str) else None
    if make is None:
        names = ", ".join(map(repr, ["auto", *get_recipes()]))
        raise ValueError(f"recipe must be a fulmen.Recipe or one of {names}, not {recipe!r}")
    return make()


register_recipe("default", BaseRecipe)
register_recipe("hf-transformers", HFTransformers)
