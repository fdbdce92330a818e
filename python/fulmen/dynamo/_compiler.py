"""The back end, and the function that applies it."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fulmen._jit import jit
from fulmen._tools.inspection import last_backward_traces, last_traces
from fulmen._trace.hooks import overrides
from fulmen._wrapping.torch_compile_arguments import settings_of
from fulmen.dynamo._graph import CompiledGraph
from fulmen.dynamo._reproducer import Reproducer


def _jit_options(mode: str | None, options: dict[str, Any] | None) -> dict[str, Any]:
    return settings_of(mode, options, None, jit.__kwdefaults__ or ())


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, mode: str | None = None, options: dict[str, Any] | None = None
) -> CompiledGraph:
    """What `backend="fulmen"` names. The `options` of torch.compile are those of `jit`."""
    return CompiledGraph(module, functools.partial(jit, **_jit_options(mode, options)))


class SubgraphInfo:
    """One graph that Dynamo handed over. `thunder_compiled_fns` holds the result of `jit` for it."""

    def __init__(self, module: fx.GraphModule, compiled: CompiledGraph, options: dict[str, Any]) -> None:
        self.original_graph_module = module
        self.thunder_compiled_fns = [compiled.function]
        self._sizes = compiled.sizes
        self._options = options
        self._reproducer: Reproducer | None = None
        compiled.on_first_call = self._note_call

    def _note_call(self, args: Sequence[Any]) -> None:
        self._reproducer = Reproducer(args)


class ThunderCompiler:
    """A back end for `torch.compile` that takes the options of `jit`, and keeps its graphs in `subgraph_infos`."""

    def __init__(self, **jit_options: Any) -> None:
        jit(backend, **jit_options)  # Refuses wrong options here, and not inside one of Dynamo's errors.
        for transform in jit_options.get("transforms") or ():
            if overrides(transform, "transform_module"):
                raise TypeError(f"{type(transform).__name__} changes a module, and Dynamo hands over only graphs")
        self.thunder_options = jit_options
        self.subgraph_infos: list[SubgraphInfo] = []

    def __call__(
        self,
        module: fx.GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> CompiledGraph:
        chosen = self.thunder_options | _jit_options(mode, options)
        compiled = backend(module, inputs, options=chosen)
        self.subgraph_infos.append(SubgraphInfo(module, compiled, chosen))
        return compiled

    def save_reproducer_to_folder(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write a script for each graph that has run, which compares Fulmen with eager on it. Gives their paths."""
        if not any(info._reproducer for info in self.subgraph_infos):
            raise ValueError("there is nothing to reproduce, since no graph has run yet")
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = []
        for number, info in enumerate(self.subgraph_infos):
            if info._reproducer:
                paths.append(Path(folder, f"graph{number}.py"))
                info._reproducer.save(paths[-1], info.original_graph_module, info._sizes, info._options)
        return paths


class _CompiledByDynamo:
    """The result of `thunderfx`. Its other attributes are those of the result of `torch.compile`."""

    def __init__(self, backend: ThunderCompiler, function: Callable[..., Any]) -> None:
        self._backend = backend
        self._func = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_func":
            raise AttributeError(name)
        return getattr(self._func, name)

    def _final(self, traces_of: Callable[[Any], list[Any]]) -> list[Any]:
        functions = (function for info in self._backend.subgraph_infos for function in info.thunder_compiled_fns)
        return [trace for function in functions if function._last_stages for trace in traces_of(function)[-1:]]

    @property
    def last_traces(self) -> list[Any]:
        """The executed trace of each graph."""
        return self._final(last_traces)

    @property
    def last_backward_traces(self) -> list[Any]:
        """The executed backward trace of each graph that has one."""
        return self._final(last_backward_traces)


def thunderfx(fn: Callable[..., Any], /, *, dynamic: bool | None = None, **jit_options: Any) -> _CompiledByDynamo:
    """`torch.compile` with a new `ThunderCompiler`. `fullgraph=True` forbids graph breaks as well as fallbacks."""
    if not callable(fn):
        raise TypeError(f"Fulmen compiles a function or a torch.nn.Module, not {type(fn).__name__}")
    compiler = ThunderCompiler(**jit_options)
    whole = jit_options.get("fullgraph", False)
    return _CompiledByDynamo(compiler, torch.compile(fn, backend=compiler, dynamic=dynamic, fullgraph=whole))
