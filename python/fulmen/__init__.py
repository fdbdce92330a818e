"""Fulmen: a source-to-source compiler for PyTorch."""

import typing as _typing

from fulmen import _python_version as _python_version  # isort: skip
from fulmen import _bridge as _bridge  # Connects the extension to PyTorch.
from fulmen import clang, devices, dtypes, executors, extend, plugins, recipes
from fulmen import torch as torch  # Not in `__all__`, where it would hide PyTorch.
from fulmen._compile import compile
from fulmen._errors import CaptureError, FallbackWarning, TransformError
from fulmen._executors import cuda_fusion as nvfuser_executor
from fulmen._executors import cudnn as cudnn_executor
from fulmen._executors import pytorch as pytorch_executor
from fulmen._executors import sdpa as sdpa_executor
from fulmen._func import grad, grad_and_value, jvp, value_and_grad, vjp, vmap
from fulmen._jit import jit
from fulmen._lazy import submodule_getter as _submodule_getter
from fulmen._marks import mark_dynamic, mark_static
from fulmen._module import ThunderModule, original
from fulmen._precision import executor as _fp8_executor  # noqa: F401  It registers itself.
from fulmen._tools.comparison import compare_plugins
from fulmen._tools.compile_data import (
    cache_option,
    compile_data,
    compile_stats,
    get_auto_registered_torch_op_names,
    last_compile_options,
)
from fulmen._tools.explain import explain
from fulmen._tools.inspection import (
    cache_hits,
    cache_misses,
    last_backward_traces,
    last_epilogue_traces,
    last_prologue_traces,
    last_traces,
    list_transforms,
)
from fulmen._tools.interpreter_log import (
    last_interpreted_instructions,
    last_interpreter_log,
    print_last_interpreter_log,
)
from fulmen._trace.execution_file import set_execution_callback_file
from fulmen.core import prims
from fulmen.core.options import DebugOptions
from fulmen.core.proxies import TensorProxy
from fulmen.core.recipe import Plugin, PluginPolicy, Recipe
from fulmen.core.trace import TraceCtx, trace
from fulmen.core.transform_common import Transform
from fulmen.dtypes import (
    bfloat16,
    bool8,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from fulmen.extend import (
    add_default_executor,
    get_all_executors,
    get_always_executors,
    get_default_executors,
    get_executor,
)

__version__ = "0.1.0"


if _typing.TYPE_CHECKING:
    from fulmen import dev_utils, dynamo, examine, precision, transforms
    from fulmen import distributed as distributed
else:
    __getattr__ = _submodule_getter(__name__)  # Compiling needs none of those.


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "CaptureError",
    "DebugOptions",
    "FallbackWarning",
    "Plugin",
    "PluginPolicy",
    "Recipe",
    "TensorProxy",
    "ThunderModule",
    "TraceCtx",
    "Transform",
    "TransformError",
    "add_default_executor",
    "bfloat16",
    "bool8",
    "cache_hits",
    "cache_misses",
    "cache_option",
    "clang",
    "compare_plugins",
    "compile",
    "compile_data",
    "compile_stats",
    "complex64",
    "complex128",
    "cudnn_executor",
    "dev_utils",
    "devices",
    "dtypes",
    "dynamo",
    "examine",
    "executors",
    "explain",
    "extend",
    "float16",
    "float32",
    "float64",
    "get_all_executors",
    "get_always_executors",
    "get_auto_registered_torch_op_names",
    "get_default_executors",
    "get_executor",
    "grad",
    "grad_and_value",
    "int8",
    "int16",
    "int32",
    "int64",
    "jit",
    "jvp",
    "last_backward_traces",
    "last_compile_options",
    "last_epilogue_traces",
    "last_interpreted_instructions",
    "last_interpreter_log",
    "last_prologue_traces",
    "last_traces",
    "list_transforms",
    "mark_dynamic",
    "mark_static",
    "nvfuser_executor",
    "original",
    "plugins",
    "precision",
    "prims",
    "print_last_interpreter_log",
    "pytorch_executor",
    "recipes",
    "sdpa_executor",
    "set_execution_callback_file",
    "trace",
    "transforms",
    "uint8",
    "value_and_grad",
    "vjp",
    "vmap",
]
