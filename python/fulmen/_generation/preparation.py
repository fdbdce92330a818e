"""Runs a model's own `prepare_inputs_for_generation` without the work of the method that it overrides.

Most such methods only hand their arguments on, for most tokens. A step then needs nothing from them.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import transformers


class Deferred(collections.UserDict[str, Any]):
    """What the mixin's method gives, once anything looks."""

    def __init__(self, prepare: Callable[[], Any], given: dict[str, Any]) -> None:
        self._prepare, self._given = prepare, given

    @functools.cached_property
    def data(self) -> Any:  # type: ignore[override]
        return self._prepare()

    def is_untouched_result_for(self, arguments: dict[str, Any]) -> bool:
        def identities(named: dict[str, Any]) -> dict[str, int]:
            return {name: id(value) for name, value in named.items() if value is not None and value is not False}

        return "data" not in vars(self) and identities(self._given) == identities(arguments)


class _Deferring(transformers.GenerationMixin):
    def prepare_inputs_for_generation(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        prepare = functools.partial(super().prepare_inputs_for_generation, input_ids, *args, **kwargs)
        return prepare() if args else Deferred(prepare, kwargs | {"input_ids": input_ids})


@functools.lru_cache(maxsize=64)
def _deferring_class(base: type) -> type:
    """`_Deferring` comes just before the mixin in its order of methods."""
    return type(base.__name__, (base, _Deferring), {"__module__": base.__module__})


def deferring(model: Any) -> Callable[..., Any]:
    """The method of the model's class, bound to an object that has the model's state."""
    twin: Any = object.__new__(_deferring_class(type(model)))  # type: ignore[arg-type]
    object.__setattr__(twin, "__dict__", vars(model))
    return twin.prepare_inputs_for_generation
