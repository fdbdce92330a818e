"""Fulmen: a source-to-source compiler for PyTorch."""

from fulmen import _python_version as _python_version  # isort: skip
from fulmen import _pytorch as _pytorch  # Connects the extension to PyTorch.
from fulmen import dynamo, examine, plugins, recipes
from fulmen._api import compile, jit
from fulmen._errors import CaptureError, FallbackWarning
from fulmen._explain import explain
from fulmen._func import grad, grad_and_value, jvp, value_and_grad, vjp, vmap
from fulmen._inspection import (
    cache_hits,
    cache_misses,
    last_backward_traces,
    last_epilogue_traces,
    last_prologue_traces,
    last_traces,
)
from fulmen._marks import mark_dynamic, mark_static
from fulmen._module import ThunderModule
from fulmen.core.recipe import Plugin, PluginPolicy, Recipe
from fulmen.core.transform_common import Transform

__version__ = "0.1.0"

__all__ = [
    "CaptureError",
    "FallbackWarning",
    "Plugin",
    "PluginPolicy",
    "Recipe",
    "ThunderModule",
    "Transform",
    "cache_hits",
    "cache_misses",
    "compile",
    "dynamo",
    "examine",
    "explain",
    "grad",
    "grad_and_value",
    "jit",
    "jvp",
    "last_backward_traces",
    "last_epilogue_traces",
    "last_prologue_traces",
    "last_traces",
    "mark_dynamic",
    "mark_static",
    "plugins",
    "recipes",
    "value_and_grad",
    "vjp",
    "vmap",
]
