"""What a compiled module keeps between calls of `generate`."""

from collections.abc import Callable
from typing import Any

from fulmen._function import CompiledFunction, Options
from fulmen._generation.workspace import WorkspacePool


class GenerationState:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.workspaces = WorkspacePool()
        self._compiled: dict[Callable[..., Any], CompiledFunction] = {}
        self._latest: CompiledFunction | None = None

    def compiled(self, fn: Callable[..., Any], is_step: bool = False) -> CompiledFunction:
        """The compiled form of a function that is about to be called. A step works on a padded workspace of its own."""
        if fn not in self._compiled:
            options = self.options._replace(writes_to_scratch=is_step, pads_caches=is_step)
            self._compiled.setdefault(fn, CompiledFunction(fn, options))
        self._latest = compiled = self._compiled[fn]
        return compiled

    def compiled_functions(self) -> list[CompiledFunction]:
        """The one that ran last comes first."""
        return sorted(self._compiled.values(), key=lambda compiled: compiled is not self._latest)
