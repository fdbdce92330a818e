"""Turns a backend's name into the callable that is timed. Some peers change process-wide settings."""

import re
from typing import Any

import torch

from benchmarks.workloads.cases import Case, Generation

TORCH_COMPILE_MODES = {
    "default": "default",
    "graphs": "reduce-overhead",
    "tuned": "reduce-overhead",
    "causal": "default",
    "dynamic": "default",
    "flex": "default",
}


class UnavailableError(Exception):
    """This build of Fulmen lacks the backend's plugin, or does not compile the workload."""


def is_fulmen(backend: str) -> bool:
    return backend.startswith("fulmen")


def plugin_of(backend: str) -> str | None:
    return backend.partition("+")[2] or None


def prepare(backend: str, case: Case) -> Any:
    if backend == "eager":
        return case.model
    if is_fulmen(backend):
        return with_fulmen(case, backend)
    return with_torch_compile(case, backend)


def with_fulmen(case: Case, backend: str) -> Any:
    import fulmen

    if backend == "fulmen-symbolic":
        return fulmen.jit(case.subject, cache="symbolic values")
    if (plugin := plugin_of(backend)) is None:
        return fulmen.compile(case.subject)
    try:
        return fulmen.compile(case.subject, plugins=plugin)
    except ValueError as error:
        raise UnavailableError(str(error)) from error


def require_compiled(compiled: Any) -> None:
    """A wrapper that passed `generate` on to the original model would agree with eager, and be timed as Fulmen."""
    import fulmen

    if fulmen.cache_misses(compiled) == 0:
        raise UnavailableError("this call runs eagerly, without reaching Fulmen")


def fallback_reason(compiled: Any) -> str | None:
    import fulmen

    return next((fallback.reason for fallback in fulmen.explain(compiled).fallbacks), None)


def require_symbolic(compiled: Any) -> None:
    """With every size pinned, the row would time static code."""
    import fulmen

    if not re.search(r"\[s\d+, ", str(fulmen.last_traces(compiled)[-1])):
        raise AssertionError("the batch size is not symbolic in the compiled code")


def with_torch_compile(case: Case, backend: str) -> Any:
    if backend == "tuned":
        from torch._inductor import config

        config.coordinate_descent_tuning = True
    if backend == "causal":
        # Under torch.compile, transformers builds a dense mask, which rules out the fast causal attention.
        from transformers.models.llama import modeling_llama

        modeling_llama.create_causal_mask = lambda *args, **kwargs: None
    if backend == "flex":
        case.model.set_attn_implementation("flex_attention")
    mode = TORCH_COMPILE_MODES[backend]
    if not isinstance(case, Generation):
        return torch.compile(case.model, mode=mode, dynamic=backend == "dynamic" or None)

    # transformers' own route: it compiles the decoding step and leaves the prompt to eager.
    from transformers import CompileConfig

    compile_config = CompileConfig(mode=mode)
    compile_config._compile_all_devices = True
    case.inputs.update(cache_implementation="static", disable_compile=False, compile_config=compile_config)
    return case.model
