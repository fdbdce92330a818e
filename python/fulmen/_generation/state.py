"""What a compiled module keeps between calls of `generate`."""

import collections
from collections.abc import Callable
from typing import Any

from fulmen._errors import CaptureError
from fulmen._function import CompiledFunction, Options
from fulmen._generation.workspace import WorkspacePool

# A step works on padded workspaces, which the program must never see.
STEP: dict[str, Any] = {"fullgraph": True, "writes_to_scratch": True, "pads_caches": True}
STEP_ERRORS = (CaptureError, RuntimeError, IndexError, TypeError, ValueError)
# Sizes that grow with every token would each get a graph.
GROWING: dict[str, Any] = {"cuda_graphs": False}


class PromptRead(Exception):
    """Leaves transformers' loop, with the model's output and its arguments."""


class GenerationState:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.workspaces = WorkspacePool()
        # What is known of the model's steps on fixed buffers.
        self.refused_forms: set[Any] = set()
        self.proven_forms: set[Any] = set()
        self.failed_trees: collections.Counter[Any] = collections.Counter()
        self.paces: dict[Any, Any] = {}  # What speculation has cost and gained.
        self._compiled: dict[Callable[..., Any], CompiledFunction] = {}
        self._latest: CompiledFunction | None = None

    def compiled(self, fn: Callable[..., Any], runs_model: bool = True, **changes: Any) -> Callable[..., Any]:
        """The compiled form of a function that is about to be called."""
        if fn not in self._compiled:
            self._compiled.setdefault(fn, CompiledFunction(fn, self.options._replace(**changes)))
        compiled = self._compiled[fn]
        if runs_model:
            self._latest = compiled
        return compiled

    def compiled_functions(self) -> list[CompiledFunction]:
        """The one that ran the model last comes first."""
        return sorted(self._compiled.values(), key=lambda compiled: compiled is not self._latest)
