"""Making a model of pydantic. Its validator is compiled code, which runs for real between two segments."""

import sys
from collections.abc import Callable
from typing import Any

from fulmen._lookasides.intrinsics import untraceable
from fulmen._pytorch.trees import leaves

_FIELDS = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


def is_declarative(model: Any) -> bool:
    """Whether validation calls none of the program's code, which would not see the call's side effects."""
    is_harmless = lambda leaf: not callable(leaf) or isinstance(leaf, type) or _is_own(leaf)  # noqa: E731
    return model.__pydantic_post_init__ is None and all(map(is_harmless, leaves(model.__pydantic_core_schema__)))


def _is_own(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("pydantic")


def is_model(kind: object) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__pydantic_validator__")


def validate(model: Any, data: dict[str, Any]) -> tuple[Any, ...]:
    made = model.__pydantic_validator__.validate_python(data, self_instance=model.__new__(model))
    return vars(made), sorted(made.__pydantic_fields_set__), made.__pydantic_extra__


def _initialize(self: Any, /, **data: Any) -> None:
    if not is_declarative(type(self)):
        untraceable(f"pydantic calls validators of the program's to make a {type(self).__name__}")
    values, given, extra = validate(type(self), data)
    for name, value in zip(_FIELDS, (values, set(given), extra, None), strict=True):
        object.__setattr__(self, name, value)


def pydantic_lookasides() -> dict[Any, Callable[..., Any]]:
    module = sys.modules.get("pydantic.main")
    is_second_version = module is not None and hasattr(module.BaseModel, "model_validate")
    return {module.BaseModel.__init__: _initialize} if module and is_second_version else {}
