"""Making a model of pydantic. Its validator is compiled code, which runs for real between two segments."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from fulmen._lookasides.intrinsics import untraceable
from fulmen._pytorch.trees import leaves

_FIELDS = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")


@functools.lru_cache
def is_declarative(model: Any) -> bool:
    """Whether validation calls none of the program's code, which would not see the call's side effects."""
    if not model.__pydantic_complete__ or model.__pydantic_post_init__ is not None:
        return False
    functions = [
        leaf for leaf in leaves(model.__pydantic_core_schema__) if callable(leaf) and not isinstance(leaf, type)
    ]
    return all(str(getattr(function, "__module__", "")).startswith("pydantic") for function in functions)


def validate(model: Any, data: dict[str, Any]) -> tuple[Any, ...]:
    made = model.__pydantic_validator__.validate_python(data, self_instance=model.__new__(model))
    return vars(made), sorted(made.__pydantic_fields_set__), made.__pydantic_extra__


def _initialize(self: Any, /, **data: Any) -> None:
    model: Any = type(self)
    if not is_declarative(model):
        untraceable(f"pydantic calls validators of the program's to make a {model.__name__}")
    values, given, extra = validate(model, data)
    for name, value in zip(_FIELDS, (values, set(given), extra, None), strict=True):
        object.__setattr__(self, name, value)


def pydantic_lookasides() -> dict[Any, Callable[..., Any]]:
    module = sys.modules.get("pydantic.main")
    is_second_version = module is not None and hasattr(module.BaseModel, "model_validate")
    return {module.BaseModel.__init__: _initialize} if module and is_second_version else {}
