"""Fulmen: a source-to-source compiler for PyTorch."""

from fulmen import _python_version as _python_version  # isort: skip
from fulmen import _pytorch as _pytorch  # Connects the extension to PyTorch.
from fulmen import dev_utils, dynamo, examine, plugins, recipes
from fulmen._api import compile, jit
from fulmen._comparison import compare_plugins
from fulmen._compile_data import (
    cache_option,
    compile_data,
    compile_stats,
    get_auto_registered_torch_op_names,
    last_compile_options,
)
from fulmen._errors import CaptureError, FallbackWarning
from fulmen._execution_file import set_execution_callback_file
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
from fulmen._interpreter_log import last_interpreted_instructions, last_interpreter_log, print_last_interpreter_log
from fulmen._marks import mark_dynamic, mark_static
from fulmen._module import ThunderModule
from fulmen.core.options import DebugOptions
from fulmen.core.recipe import Plugin, PluginPolicy, Recipe
from fulmen.core.transform_common import Transform

__version__ = "0.1.0"

__all__ = [
    "CaptureError",
    "DebugOptions",
    "FallbackWarning",
    "Plugin",
    "PluginPolicy",
    "Recipe",
    "ThunderModule",
    "Transform",
    "cache_hits",
    "cache_misses",
    "cache_option",
    "compare_plugins",
    "compile",
    "compile_data",
    "compile_stats",
    "dev_utils",
    "dynamo",
    "examine",
    "explain",
    "get_auto_registered_torch_op_names",
    "grad",
    "grad_and_value",
    "jit",
    "jvp",
    "last_backward_traces",
    "last_compile_options",
    "last_epilogue_traces",
    "last_interpreted_instructions",
    "last_interpreter_log",
    "last_prologue_traces",
    "last_traces",
    "mark_dynamic",
    "mark_static",
    "plugins",
    "print_last_interpreter_log",
    "recipes",
    "set_execution_callback_file",
    "value_and_grad",
    "vjp",
    "vmap",
]
