"""Plugins, which each add one thing to a compilation, and recipes, which set one up for a kind of model."""

import enum
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from fulmen import _executors
from fulmen._jit import jit
from fulmen._registry import Registry
from fulmen.core._lookaside import Lookaside

__all__ = ["Lookaside", "Plugin", "PluginPolicy", "Recipe"]

_INTERPRETERS = ("thunder.jit", "thunder.fx")
_RecipeClass = TypeVar("_RecipeClass", bound="type[Recipe]")


class PluginPolicy(enum.Enum):
    """Whether a plugin's lookasides, transforms and executors come before or after the recipe's."""

    PRE = enum.auto()
    POST = enum.auto()


class _Setup:
    def setup_lookasides(self) -> Sequence[Lookaside] | None:
        return None

    def setup_transforms(self) -> Sequence[Any] | None:
        return None

    def setup_executors(self) -> Sequence[Any] | None:
        return None

    def setup_config(self) -> dict[str, Any] | None:
        """Further keyword arguments of `jit`."""
        return None


class Plugin(_Setup):
    """Override the hooks that you need."""

    policy = PluginPolicy.PRE

    def validate(self, model: Any, plugins: Sequence["Plugin"]) -> None:
        """Raise if it cannot work on this model, or beside the other plugins. The model is still unchanged."""


_plugins: Registry[Callable[[], Plugin]] = Registry("plugin")


def _as_plugin(plugin: object) -> Plugin:
    if isinstance(plugin, type) and issubclass(plugin, Plugin):
        return plugin()
    found = plugin if isinstance(plugin, Plugin) else _plugins.get(plugin)()
    if not isinstance(found, Plugin):
        raise TypeError(f"{plugin!r} names a {type(found).__name__}, which is not a fulmen.Plugin")
    return found


def _gathered(parts: Sequence[_Setup], hook: str) -> list[Any]:
    gathered: list[Any] = []
    for part in parts:
        items = getattr(part, hook)()
        if not isinstance(items, list | tuple | None):
            raise TypeError(f"{type(part).__name__}.{hook} must return a list or None, not {items!r}")
        gathered += items or ()
    return gathered


def _merged_config(recipe: "Recipe") -> dict[str, Any]:
    """A plugin overrides the recipe, but not another plugin."""
    config = dict(recipe.setup_config() or {})
    setters: dict[str, Plugin] = {}
    for plugin in recipe.plugins:
        for key, value in (plugin.setup_config() or {}).items():
            if key in setters and config[key] != value:
                names = f"{type(setters[key]).__name__} and {type(plugin).__name__}"
                raise ValueError(f"the plugins {names} set {key} to {config[key]!r} and to {value!r}")
            config[key], setters[key] = value, plugin
    return config


class Recipe(_Setup):
    """Override the hooks that you need. With no executors of its own, a recipe has the default ones."""

    _by_module: ClassVar[dict[str, "type[Recipe]"]] = {}
    plugins: Sequence[Plugin] = ()
    interpreter = "thunder.jit"
    _given: Mapping[str, Any] = {}  # The options of the call of `compile`.

    def __init__(self, plugins: Any = None, interpreter: str = "thunder.jit") -> None:
        if interpreter not in _INTERPRETERS:
            raise ValueError(f"interpreter must be 'thunder.jit' or 'thunder.fx', not {interpreter!r}")
        self.interpreter = interpreter
        self.add_plugins(plugins)

    def add_plugins(self, plugins: Any) -> None:
        """Takes one plugin or a list of them, as names or instances."""
        given = plugins if isinstance(plugins, list | tuple) else [] if plugins is None else [plugins]
        self.plugins = [*self.plugins, *map(_as_plugin, given)]

    @classmethod
    def validate(cls, model: Any) -> bool | None:
        """Raise, or return False, if the recipe is not for this model."""
        return True

    @classmethod
    def register(cls, module_prefix: str) -> Callable[[_RecipeClass], _RecipeClass]:
        """A class decorator. "auto" then selects the recipe for models whose class comes from that module."""

        def decorate(recipe: _RecipeClass) -> _RecipeClass:
            Recipe._by_module[module_prefix] = recipe
            return recipe

        return decorate

    def apply(self, model: Any) -> Any:
        """Compile the model."""
        if self.validate(model) is False:
            raise TypeError(f"the recipe {type(self).__name__} does not take a {type(model).__name__}")
        for plugin in self.plugins:
            plugin.validate(model, [other for other in self.plugins if other is not plugin])
        before = [plugin for plugin in self.plugins if plugin.policy is not PluginPolicy.POST]
        after = [plugin for plugin in self.plugins if plugin.policy is PluginPolicy.POST]
        own = _executors.checked(self._given["executors"]) if "executors" in self._given else self.setup_executors()
        executors = [*_gathered(before, "setup_executors"), *(_executors.defaults if own is None else own)]
        config = _merged_config(self)
        options: dict[str, Any] = {**config, **self._given}
        if config.get("fullgraph"):  # A plugin that asks for it computes something that eager would not.
            options["fullgraph"] = True
        options["executors"] = executors + _gathered(after, "setup_executors")
        for name in ("transforms", "lookasides"):
            added = [*config.get(name, ()), *self._given.get(name, ())]
            options[name] = [*_gathered([*before, self, *after], f"setup_{name}"), *added]
        if self.interpreter == "thunder.jit":
            return jit(model, **options)
        return importlib.import_module("fulmen.dynamo").thunderfx(model, **options)
