"""Launches of Triton kernels inside compiled code. Each is made for real, between two segments.

The interpreter runs the program's grid function beforehand, once for each configuration that could be chosen.
"""

import sys
from collections.abc import Callable
from typing import Any


def is_triton_constant(leaf: object) -> bool:
    """A kernel, or an argument such as `tl.float32`."""
    return type(leaf).__module__.startswith(("triton.runtime.", "triton.language."))


def launch(kernel: Any, grids: list[tuple[dict[str, Any], Any]], args: Any, kwargs: Any) -> None:
    def grid(meta: dict[str, Any]) -> Any:
        return next(found for choice, found in grids if all(meta[name] == value for name, value in choice.items()))

    kernel.run(*args, grid=grids[0][1] if len(grids) == 1 else grid, warmup=False, **kwargs)


def _choices(kernel: Any, meta: dict[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any]]]:
    """What the autotuners around a kernel may choose, each with the arguments that the grid function then sees."""
    kind = type(kernel).__name__
    if kind == "Autotuner":
        return [
            (config.kwargs | inner, full)
            for config in kernel.configs
            for inner, full in _choices(kernel.fn, meta | config.kwargs)
        ]
    if kind == "Heuristics":
        for name, heuristic in kernel.values.items():
            meta = meta | {name: heuristic(meta)}
        return _choices(kernel.fn, meta)
    names, defaults = kernel.arg_names, kernel.fn.__defaults__ or ()
    return [({}, dict(zip(names[len(names) - len(defaults) :], defaults, strict=True)) | meta)]


def _launcher(kernel: Any, grid: Any) -> Callable[..., None]:
    def call(*args: Any, **kwargs: Any) -> None:
        grids: list[tuple[dict[str, Any], Any]] = [({}, grid)]
        if callable(grid):
            given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
            grids = [(choice, grid(meta)) for choice, meta in _choices(kernel, given)]
        launch(kernel, grids, args, kwargs)

    return call


def triton_lookasides() -> dict[Any, Callable[..., Any]]:
    runtime = sys.modules.get("triton.runtime.jit")
    return {runtime.KernelInterface.__getitem__: _launcher} if runtime else {}
